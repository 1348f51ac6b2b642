"""Files as people save them give the same data as a clean one, and what cannot be read gets a clear message."""

import bz2
import gzip
import hashlib
import lzma
import threading
import tracemalloc
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pandas as pd
import pooch
import pyarrow as pa
import pytest
from scipy import sparse

import noverec_nb as nr
from noverec_nb.data import files, known
from noverec_nb.data.values import parse_time

HEADER = "user_id,item_id,rating,timestamp\n"
BODY = "ann,crème,4.5,1705312800\nbob,007,3.0,1708428600\nbob,NA,1500.5,1711366200\n"
CLEAN = HEADER + BODY
ROWS = [["ann", "crème", 4.5, 1705312800], ["bob", "007", 3.0, 1708428600], ["bob", "NA", 1500.5, 1711366200]]
FRAME = pd.DataFrame(ROWS, columns=HEADER.strip().split(","))


def rows(source, **options):
    return nr.read(source, **options).to_frame().to_numpy().tolist()


def dated(pattern, zone="UTC"):
    times = pd.to_datetime(FRAME["timestamp"], unit="s", utc=True).dt.tz_convert(zone)
    return FRAME.assign(timestamp=times.dt.strftime(pattern)).to_csv(index=False)


SAME = {
    **{
        f"{code} separated by {s!r}": CLEAN.replace(",", s).encode(code)
        for s in [";", "\t", " ", "|", "::"]
        for code in ["utf-16", "latin-1"]
    },
    **{f"no header, {separator!r}": BODY.replace(",", separator) for separator in [",", ";", "\t", " ", "|", "::"]},
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "title": "Ratings by user and item, March\n\n" + CLEAN,
    "padded title": "Export;;;\nUser:;admin;;\n;;;\n" + CLEAN.replace(",", ";"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": "\n" + CLEAN.replace("\nbob", "\n\n  \n,,,\nbob") + "\n\n",
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1500", "1.500"),
    "decimal commas, no header": BODY.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace("1500.5", '"1,500.5"'),
    "quotes and spaces": FRAME.to_csv(index=False, quoting=1).replace(",", ", "),
    "aligned": FRAME.to_string(index=False),
    "trailing separator": HEADER + BODY.replace("\n", ",\n"),
    "other names and order": FRAME.set_axis(["Customer ID", "STOCKCODE", "weight", "datetime"], axis=1)
    .iloc[:, ::-1]
    .assign(id=1)
    .to_csv(),
    "RecBole": "user_id:token,item_id:token,rating:float,timestamp:float\n" + BODY,
    "joined files": CLEAN.replace("bob,NA", HEADER + "bob,NA"),
    "totals": CLEAN + "Total,,1508,\n",
    "guest": CLEAN + ",x,1,1\n",
    "repeat": CLEAN + "ann,crème,4.5,1800000000\n",
    **{
        pattern: dated(pattern)
        for pattern in [
            "%Y-%m-%dT%H:%M:%SZ",
            "%d/%m/%Y %H:%M",
            "%m/%d/%y %I:%M %p",
            "%d.%m.%y %H:%M",
            "%b %d, %Y %H:%M",
        ]
    },
    "weekday and time first": dated("%a %H:%M %d/%m/%Y"),
    "date and time apart": dated("%Y-%m-%d@%H:%M").replace("@", ",").replace("timestamp", "Date,Time"),
    "title, no header": "Export of 2024\n" + BODY,
    "offsets": dated("%Y-%m-%d %H:%M%z", "America/New_York"),
}


@pytest.mark.parametrize("kind", SAME)
def test_a_file_as_people_save_it_gives_the_same_rows(save, kind):
    assert rows(save(SAME[kind])) == ROWS


def test_archives_workbooks_and_frames_give_the_same_rows(save, tmp_path):
    sources = [
        save(pack.compress(CLEAN.encode()), f"log.csv.{end}")
        for pack, end in [(gzip, "gz"), (bz2, "bz2"), (lzma, "xz")]
    ]
    times = FRAME.assign(timestamp=pd.to_datetime(FRAME["timestamp"], unit="s"))
    FRAME.to_csv(tmp_path / "log.csv.zip", index=False)
    times.to_parquet(tmp_path / "log.parquet")
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        pd.DataFrame({"About": ["An export"]}).to_excel(book, sheet_name="Notes")
        times.to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)
    sources += [tmp_path / name for name in ["log.csv.zip", "log.parquet", "log.xlsx"]]
    assert {nr.load(source).name for source in sources} == {"log"}
    sources += [times, pa.table(times), FRAME.set_index(["user_id", "item_id"]), FRAME.set_axis(range(4), axis=1)]
    sources += [FRAME.astype(object), FRAME.astype("category"), FRAME.convert_dtypes(dtype_backend="pyarrow")]
    for source in sources:
        assert rows(source) == ROWS
    assert FRAME.to_numpy().tolist() == ROWS


def test_a_sparse_matrix_is_users_by_items():
    matrix = sparse.coo_array(([2.0, 0.0, 5.0], ([0, 0, 2], [1, 2, 0])), shape=(3, 4))
    data = nr.read(matrix, items=np.eye(4)[:, :2])
    assert data.to_frame().to_numpy().tolist() == [[0, 1, 2], [2, 0, 5]]
    assert data.catalogue.sum() == 4 and data.features.shape == (4, 2) and matrix.nnz == 3


@pytest.mark.parametrize(
    "ids", ["007 8.0 NA null", "1e5 +3 0x10 -0", "−1 crème", "<script> $x^$ [red] =1+1", "a::b 1", "9" * 25 + " 1"]
)
def test_ids_stay_as_typed(save, ids):
    ids = ids.split()
    data = nr.read(save("user_id,item_id\n" + "".join(f"u,{item}\n" for item in ids)))
    assert sorted(data.item_ids) == sorted(ids)


@pytest.mark.parametrize("time", ["1704067200", "2024-01-01"])
def test_a_third_column_of_times_is_no_rating(save, time):
    data = nr.read(save(f"ann,a,{time}\n"))
    assert data.ratings is None and data.timestamps.tolist() == [1704067200]


def test_an_item_named_like_a_column_is_not_a_header(save):
    assert rows(save("1,book,5\n2,song,4\n")) == [[1, "book", 5], [2, "song", 4]]


def test_a_bare_quote_between_tabs_swallows_no_rows(save):
    data = nr.read(FRAME, save('id\tname\n007\t"Weird\ncrème\t12" single\nNA\tx\n', "items.tsv"))
    assert data.titles.tolist() == ['"Weird', "x", '12" single']


def test_notes_say_how_columns_were_read_and_count_each_lost_row(save):
    notes = nr.read(save("CustomerID,StockCode,Country\n1,a,FR\n,b,FR\n1,a,FR\n")).notes
    assert notes == (
        "log.csv: read user_id from 'CustomerID', item_id from 'StockCode'; did not use 'Country'.",
        "log.csv: left out 1 row without a user or an item; the first is line 3.",
        "log: merged 1 repeated row into the first of the same user and item.",
    )


def test_columns_settles_unusual_names_and_positions(save):
    assert rows(save("Titel\nwas;wer\nx;ann\n"), columns="user=wer,item=was") == [["ann", "x"]]
    assert rows(save("x,ann,17\n"), columns={"user": 2, "item": 1, "timestamp": 3}) == [["ann", "x", 17]]
    assert rows(save("user,item,rating\nann,x,good\n"), columns="rating=") == [["ann", "x"]]


@pytest.mark.parametrize(
    "dates, day", [("day-first", "2024-02-01"), ("month-first", "2024-01-02"), ("%m/%d/%Y", "2024-01-02")]
)
def test_dates_settles_the_order_of_day_and_month(save, dates, day):
    assert rows(save("user,item,date\nu,a,01/02/2024\n"), dates=dates) == [["u", "a", pd.Timestamp(day).timestamp()]]


@pytest.mark.parametrize(
    "content, options, message",
    [
        ("", {}, "log.csv is empty"),
        (HEADER, {}, "log.csv has no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", {}, "log.csv is not text"),
        ("wer,was\n1,2\n", {}, "no user_id column: its columns are 'wer', 'was'.*--columns"),
        ("id,user,artikel\n1,2,3\n", {}, "no item_id column"),
        ("user,item,item\n1,2,3\n", {}, "several columns named 'item'"),
        (CLEAN, {"columns": "timestamp=Datum"}, "names 'Datum', which is not in log.csv"),
        (CLEAN, {"columns": "wer=user"}, "no role 'wer'"),
        (CLEAN, {"columns": "user"}, "Write role=column"),
        (CLEAN, {"dates": "sideways"}, "day-first, month-first"),
        ("Title\n\n" + CLEAN + "\ncy,a,good,1\n", {}, "log.csv, line 8, column 'rating': 'good' is not a number"),
        ('user,item,memo,rating\nu,a,"two\nlines",1\nu,b,,inf\n', {}, "line 4, column 'rating': 'inf' is not a finite"),
        (CLEAN + "cy,a,1,1,1\n", {}, "line 5 has 5 cells"),
        (CLEAN + "cy,a", {}, "line 5, column 'rating': an empty cell"),
        (HEADER + 'u,"a,1,1\nu,b,1,1\n', {}, "line 2 has a misplaced quote"),
        ('user,item,plays\nu,a,"1,234"\n', {}, "line 2, column 'plays'.*decimal comma or a thousands comma"),
        ("user;item;rating\nu;a;4,5\nu;b;4.5\n", {}, "line 3, column 'rating'.*one style"),
        (CLEAN + "cy,a,1,1711366200000\n", {}, "line 5, column 'timestamp'.*milliseconds"),
        (
            "user,item,date\nu,a,01/01/2024\nu,b,01/02/2024\n",
            {},
            "line 3, column 'date'.*day or the month first.*--dates",
        ),
        ("user,item,date\nu,a,Mon 01/02/2024\n", {}, "day or the month first"),
        ("user,item,date\nu,a,24/01/31\n", {}, "day or the month first"),
        ("user,item,date\nu,a,13/01/2024\nu,b,01/13/2024\n", {}, "line 2, column 'date'.*not a date"),
        ("user,item,date\nu,a,13/01/2024\n", {"dates": "month-first"}, "not a date .month-first"),
        ("user,item,date\nu,a,2024-02-30\n", {}, "not a date"),
        ("user,item,time\nu,a,10:30\n", {}, "not a date"),
        ("user,item,date\nu,a,2024-02-01\nu,b,now\n", {}, "line 3, column 'date': 'now' is not a date"),
    ],
)
def test_bad_input_names_the_file_the_place_and_the_cause(save, content, options, message):
    with pytest.raises(nr.InputError, match=message):
        nr.read(save(content), **options)


@pytest.mark.parametrize(
    "name", ["log.csv.gz", "log.csv.xz", "log.bz2", "log.zip", "log.xlsx", "log.parquet", "log.json"]
)
def test_a_damaged_or_foreign_file_is_refused(save, name):
    with pytest.raises(nr.InputError, match=name):
        nr.load(save(gzip.compress(CLEAN.encode())[:-12], name))


def test_floats_that_have_lost_digits_are_no_ids():
    with pytest.raises(nr.InputError, match="row 1, column 'user_id'.*no exact id"):
        nr.read(pd.DataFrame({"user_id": [2.0**53], "item_id": 1}))
    assert rows(pa.table({"user_id": [2**53 + 1, None], "item_id": [1, 2]})) == [[2**53 + 1, 1]]


def test_input_past_the_size_limit_is_refused_before_it_is_held(save, tmp_path, monkeypatch):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(nr.InputError, match="huge.csv is over the size limit of 1.5 GB"):
        nr.read(tmp_path / "huge.csv")
    monkeypatch.setattr(files, "MAX_BYTES", 30_000_000)
    packed = save(gzip.compress(b"1,2\n" * 8_000_000, 1), "packed.csv.gz")
    tracemalloc.start()
    with pytest.raises(nr.InputError, match="size limit"):
        nr.read(packed)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3_000_000
    monkeypatch.setattr(files, "MAX_ROWS", 2)
    FRAME.to_parquet(tmp_path / "log.parquet")
    for source in [save(CLEAN), tmp_path / "log.parquet", FRAME]:
        with pytest.raises(nr.InputError, match="size limit of 2 rows"):
            nr.read(source)


LOG = pd.DataFrame({"user_id": "u", "item_id": [1, 2, 3]})
FLAGS = [[1, 1], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    "items",
    [
        "movieId,title,genres\n1,x,A|B\n2,y,B\n3,z,(no genres listed)\n",
        "1::Heat, The: II::A|B\n2::y::B\n3::z::\n",
        "1,A|B\n2,B\n3,\n",
        "1|Heat|1995||1|1\n2|Up|2009||0|1\n3|It|2017||0|0\n",
        'item_id,embedding\n1,"[1.0, 1.0]"\n2,[ 0.  1.]\n3,"[0, 0]"\n',
        'item_id,tags\n1,"A, B"\n2,B\n3\n',
        "item_id,genres\n1,\"['A', 'B']\"\n2,['B']\n3,[]\n",
        "userId,movieId,tag\n7,1,A\n8,1,A\n7,1,B\n7,2,B\n",
        "item_id,genre\n1,A\n1,B\n2,B\n",
        "item_id,year,A,B\n1,1999,1,1\n2,2001,0,1\n3,2002,0,0\n",
        "Vectors\nitem_id,price,dim_1,dim_2\n1,9.5,1.0,1.0\n2,8,0,1.0\n3,7,0,0\n",
        "1 1.0 1.0\n2 0.0 1.0\n3 0.0 0.0\n",
        pd.DataFrame({"item_id": [1, 2, 3], "genres": [["A", "B"], ["B"], []]}),
        pa.table({"item_id": [1, 2, 3], "vector": np.array(FLAGS, float).tolist()}),
        pd.DataFrame(FLAGS, index=[1, 2, 3], dtype=float),
    ],
)
def test_each_form_of_features_gives_the_same_matrix(save, items):
    data = nr.read(LOG, save(items, "items.csv") if isinstance(items, str) else items)
    assert data.features.toarray().tolist() == FLAGS and data.catalogue.all()


def test_an_items_table_is_the_catalogue(save):
    data = nr.read(LOG, save("item_id,year,price\n1,1999,2.5\n4,2001,3.5\n", "items.csv"))
    assert data.features is None and data.catalogue.tolist() == [True, False, False, True]
    assert "the items table lacks 2 logged items" in data.notes[-1]
    with pytest.raises(nr.InputError, match="No item of data is in the items table"):
        nr.read(LOG, save("item_id,genres\nx,A\n", "items.csv"))
    with pytest.raises(nr.InputError, match="not clear which columns are features"):
        nr.read(LOG, save("1,1999,2.5\n2,2001,3.5\n", "items.csv"))
    with pytest.raises(nr.InputError, match="items.csv, line 2, column 'e1'"):
        nr.read(LOG, save("item_id,e0,e1\n1,0.5,\n2,0.5,0.5\n", "items.csv"))


@pytest.mark.parametrize("unit", [1, 1000, 10**9])
def test_a_cut_may_be_a_date_whatever_the_unit(unit):
    data = nr.read(FRAME.assign(timestamp=FRAME["timestamp"] * unit))
    assert parse_time("2024-02-01", data) == parse_time("1 Feb 2024", data) == 1706745600 * unit
    assert parse_time("1706745600", data) == parse_time(1706745600, data) == 1706745600
    for text in ["01/02/2024", "soon", "nan"]:
        with pytest.raises(nr.InputError, match="year first"):
            parse_time(text, data)


@pytest.mark.parametrize(
    "name, counts",
    [
        ("ml-100k", (100_000, 943, 1_682, 1_682)),
        ("ml-latest-small-2016", (100_004, 671, 9_066, 9_125)),
        ("ml-latest-small-2018", (100_836, 610, 9_724, 9_742)),
        ("ml-1m-first2999", (487_650, 2_999, 3_615, 3_883)),
        ("lastfm-2k", (92_834, 1_892, 17_632, 17_632)),
        ("movietweetings-100k", (100_000, 16_554, 10_506, 10_506)),
    ],
)
def test_real_folders_have_their_published_counts(real_data, name, counts):
    data = nr.load(real_data(name))
    assert (len(data), data.n_users, np.count_nonzero(data.popularity), data.catalogue.sum()) == counts
    assert data.name == name and data.notes == () and all(data.titles) and data.features.nnz > data.n_items
    if name == "ml-100k":
        assert len(data.feature_names) == 19 and data.features.sum(axis=1).min() == 1
        in_file_order = data.to_frame().iloc[data.rows.argsort()]
        assert np.array_equal(in_file_order, np.loadtxt(real_data(name) / "u.data"))


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A loopback server that offers `ml-1m.zip`, and an empty cache."""
    with zipfile.ZipFile(tmp_path / "ml-1m.zip", "w") as archive:
        archive.writestr("ml-1m/ratings.dat", "1::10::5::100\r\n2::10::3::200\r\n")
        archive.writestr("ml-1m/movies.dat", "10::Crème (1999)::Drama\r\n".encode("latin-1"))
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    url, sha256 = (
        f"http://127.0.0.1:{server.server_port}/ml-1m.zip",
        hashlib.sha256((tmp_path / "ml-1m.zip").read_bytes()),
    )
    monkeypatch.setattr(known, "KNOWN", {"ml-1m": {url: sha256.hexdigest()}})
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.delenv("NOVEREC_DATA", raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield tmp_path / "ml-1m.zip"
    server.shutdown()
    server.server_close()


def test_a_known_data_set_is_downloaded_once(publisher):
    assert nr.load("ml-1m").titles.tolist() == ["Crème (1999)"]
    publisher.unlink()
    assert len(nr.load("ml-1m")) == 2


def test_a_failed_download_says_which_file_to_put_where(publisher, tmp_path, monkeypatch):
    copy = publisher.rename(tmp_path / "copy")
    with pytest.raises(nr.InputError, match=r"Fetch http.*ml-1m\.zip yourself, into .*cache"):
        nr.load("ml-1m")
    publisher.write_bytes(b"something else")
    with pytest.raises(nr.InputError, match="checksum"):
        nr.load("ml-1m")
    copy.replace(publisher)
    monkeypatch.setenv("NOVEREC_DATA", str(tmp_path))
    assert nr.load("ml-1m").name == "ml-1m" and not list((tmp_path / "cache").rglob("*.zip"))


def test_an_unknown_name_or_folder_is_refused(tmp_path):
    with pytest.raises(nr.InputError, match="ml-100 does not exist.*ml-100k"):
        nr.load("ml-100")
    with pytest.raises(nr.InputError, match="has no ratings.csv"):
        nr.load(tmp_path)

"""A column that could change the reading is used or refused, and a few bad rows do not stop a job."""

import json
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import noverec_nb as nr
from noverec_nb.data import jsonl

frame = pd.DataFrame
START = 1_700_000_000
WANTS_12 = frame({"user_id": [1], "item_id": [12]})


def value(metric, *tables, **options):
    return nr.evaluate(*tables, metrics=metric, **options).iloc[0, 0]


def by_time(source, **options):
    return nr.read(source, **options).to_frame().sort_values("timestamp")["item_id"].tolist()


# Lists


@pytest.mark.parametrize(
    "first, second",
    [("rating", "als"), ("relevance", "predicted_rating_confidence"), ("score", "rerank_score"), ("score", "y_pred")],
)
def test_a_second_score_must_be_settled(first, second, tmp_path):
    lists = frame({"user_id": 1, "item_id": [11, 12], first: [0, 1], second: [0.9, 0.1]})
    lists.to_parquet(tmp_path / "0.parquet")
    for source in [lists, tmp_path]:
        with pytest.raises(nr.InputError, match=f"score={first} or score={second}"):
            value("MRR", source, WANTS_12)
        assert [value("MRR", source, WANTS_12, columns=f"score={name}") for name in [first, second]] == [1, 0.5]


@pytest.mark.parametrize(
    "columns",
    [
        {"y_pred": [0.9, 0.1], "rating": [0, 1]},
        {"score": [0.9, 0.1], "label": [0, 1], "price": [1.5, 2.5]},
        {"rating": [0.9, 0.1], "title": ["x", "y"]},
        {"rank": [1, 2], "score": [0.9, 0.1], "old_score": [0, 1]},
    ],
)
def test_other_columns_that_leave_no_doubt_are_passed(columns):
    assert value("MRR", frame({"user_id": 1, "item_id": [11, 12], **columns}), WANTS_12) == 0.5


@pytest.mark.parametrize(
    "name, columns",
    [
        ("impression_id", {"item_id": [11, 12, 13, 14], "score": [0.9, 0.8, 0.7, 0.6]}),
        ("SessionId", {"item_id": [11, 12, 13, 14], "score": [0.9, 0.8, 0.7, 0.6]}),
        ("date", {"item_id": [11, 12, 13, 14], "score": [0.9, 0.8, 0.7, 0.6]}),
        ("fold", {"item_id": [11, 12, 13, 14], "rank": [1, 2, 1, 2]}),
        ("day", {"item_id": [11, 14, 11, 14], "score": [0.9, 0.8, 0.7, 0.6]}),
    ],
)
def test_a_column_that_parts_a_users_lists_must_be_settled(name, columns):
    lists = frame({name: [7, 7, 8, 8], "user_id": 1, **columns})
    test = frame({name: [7, 8], "user_id": 1, "item_id": [11, 14]})
    with pytest.raises(nr.InputError, match=f"several lists for one user.*user={name}"):
        value("MRR", lists, test)
    assert value("MRR", lists, test, columns=f"user={name}") == 0.75
    assert value("MRR", lists, test, columns="visit=") == 1


@pytest.mark.parametrize(
    "cell",
    ["[np.int64(11), np.int64(12)]", "[np.str_('11'), np.str_('12')]", "[tensor(11), tensor(12)]", "[b'11', b'12']"],
)
def test_ids_that_were_printed_with_their_type(cell):
    assert value("MRR", frame({"user_id": [1], "item_id": [cell]}), WANTS_12) == 0.5


@pytest.mark.parametrize(
    "cell",
    [
        "[[11, 0.9], [12, 0.8]]",
        "[(11, 0.9), (12, 0.8)]",
        "{11: 0.9, 12: 0.8}",
        '{"11":0.9,"12":0.8}',
        '[{"id": 11}, {"id": 12}]',
        [(11, 0.9), (12, 0.8)],
        [{"id": 11}, {"id": 12}],
        {11: 0.9, 12: 0.8},
    ],
)
def test_scores_among_the_ids_of_a_cell_are_refused(cell):
    with pytest.raises(nr.InputError, match="more than ids|several values"):
        value("MRR", frame({"user_id": [1], "item_id": [cell]}), WANTS_12)


# Logs


@pytest.mark.parametrize("name, cells", [("product_qty", [2, -1]), ("Units", [1, -1]), ("amount", ["€3,50", "-€2"])])
def test_negative_amounts_must_be_settled(name, cells):
    log = frame({"user_id": 5, "item_id": [11, 12], name: cells})
    with pytest.raises(nr.InputError, match=f"negative values in '{name}', first on row 2.*quantity={name}"):
        nr.read(log)
    assert len(nr.read(log, columns="quantity=")) == len(nr.read(log[:1])) + 1 == 2
    assert nr.read(log, columns=f"quantity={name}").to_frame()["item_id"].tolist() == [11]


@pytest.mark.parametrize("name, cells", [("is_returned", [False, True]), ("order_status", ["paid", "Cancelled"])])
def test_rows_that_are_marked_as_undone_must_be_settled(name, cells):
    log = frame({"user_id": 5, "item_id": [11, 12], name: cells})
    with pytest.raises(nr.InputError, match=f"undone in '{name}'"):
        nr.read(log)
    assert len(nr.read(log, columns="quantity=")) == len(nr.read(log[:1])) + 1 == 2


@pytest.mark.parametrize(
    "columns, hours",
    [
        ({"year": 2024, "month": [10, 2], "day": [1, 3]}, 241 * 24),
        ({"Order Year": 2024, "Order Month": ["Mar", "Feb"], "Order Day": [1, 29]}, 24),
        ({"yr": [0, 99], "mo": [1, 12], "dy": [1, 31]}, 24),
        ({"yr": 24, "mo": 1, "dy": [3, 2]}, 24),
        ({"year": [2024, 2023], "month": [1, 12]}, 31 * 24),
        ({"year": 2024, "month": 3, "day": 1, "hour": [10, 9], "minute": [0, 30]}, 0.5),
        ({"year": 2024, "month": 3, "day": 1, "time": ["10:00", "9:30"]}, 0.5),
        ({"date": "2024-03-01", "hour": [10, 9]}, 1),
        ({"date": 20240301, "time": ["10:00:00", "08:00:00"]}, 2),
        ({"OrderDate": "2024-03-01", "OrderTime": ["1:00 PM", "11:00 AM"]}, 2),
        ({"time": ["2024-03-02 10:00:00 +0000 UTC", "2024-03-02 10:00:00.000 +0100 CET m=+0.01"]}, 1),
        ({"time": ["2024-03-02T10:00:00+00:00[UTC]", "2024-03-02T10:00:00+01:00[Europe/Paris]"]}, 1),
    ],
)
def test_a_time_in_parts_is_joined(columns, hours):
    data = nr.read(frame({"user_id": 1, "item_id": ["b", "a"], **columns}))
    assert data.to_frame()["item_id"].tolist() == ["a", "b"] and np.diff(data.timestamps) == hours * 3600


def test_folders_of_years_months_and_days_give_the_time_but_a_release_does_not(tmp_path):
    log = frame({"user_id": 1, "item_id": list("bac"), "year": 2024, "month": [2, 1, 10], "day": [3, 20, 1]})
    log.to_parquet(tmp_path / "events", partition_cols=["year", "month", "day"])
    assert by_time(tmp_path / "events") == list("abc")
    assert nr.read(log.rename(columns=lambda name: name if "_" in name else f"release_{name}")).timestamps is None
    assert nr.read(log, columns="timestamp=").timestamps is None
    with pytest.raises(nr.InputError, match="'month' and 'day', which make no whole date"):
        nr.read(log.drop(columns="year"))


@pytest.mark.parametrize("mark", ["_delta_log/0.json", ".hoodie/hoodie.properties", "metadata/v1.metadata.json"])
def test_a_lake_table_is_refused_and_so_is_any_folder_of_it(save, mark):
    part = save("", "table/data/day=1/part-0.parquet")
    frame({"user_id": [1], "item_id": [12], "rank": [1]}).to_parquet(part)
    save("{}", f"table/{mark}")
    for folder in part.parents[:3]:
        for call in [nr.read, lambda folder: nr.evaluate(folder, WANTS_12)]:
            with pytest.raises(nr.InputError, match="lake table"):
                call(folder)


@pytest.mark.parametrize("word", ["undefined", "(not set)", "Guest", "anonymous", "null", str(uuid.UUID(int=0))])
@pytest.mark.parametrize("users", [["1", "2"], ["u1", "u2"]])
def test_a_trackers_word_for_nobody_is_no_user(word, users):
    data = nr.read(frame({"user_id": [*users, word, word], "item_id": list("abbc")}))
    assert data.user_ids.astype(str).tolist() == users and "left out 2 rows" in data.notes[0]


def test_a_row_without_a_user_belongs_to_its_visit(save):
    content = "session_id;user_id;item_id\n1;NA;a\n1;NA;b\n2;1;a\n3;;c\n3;2;d\n;;e\n"
    data = nr.read(save(content))
    pairs = data.to_frame().groupby("user_id")["item_id"].agg(lambda items: "".join(sorted(items))).to_dict()
    assert pairs == {"1": "a", "2": "d", "visit:1": "ab", "visit:3": "c"}
    assert "3 rows without a user went to 2 visits" in data.notes[-1] and "left out 1 row" in data.notes[-2]
    assert len(nr.read(save(content), columns="visit=")) == 2
    assert nr.read(frame({"session_id": [7, 8], "item_id": "a"}), columns="user=session_id").n_users == 2


def test_diginetica_keeps_every_row(real_data):
    file = real_data("diginetica-sample") / "train-item-views.csv"
    rows = pd.read_csv(file, sep=";")
    data = nr.read(file)
    assert len(data.events) == len(rows) == 12_391
    assert data.n_users == rows["user_id"].nunique() + rows["session_id"][rows["user_id"].isna()].nunique()


def test_a_user_and_their_items_on_each_line_are_not_read_as_ratings(save):
    for lines in [["0 5 6 7 8 9", "1 3 4 9 11 12"], [f"{user} 5 6 7" for user in range(30)]]:
        with pytest.raises(nr.InputError, match="a user and several items"):
            nr.read(save("\n".join(lines), "train.txt"))


def test_a_title_line_is_never_quoted(save):
    assert "Ann" not in " ".join(nr.read(save("Exported by Ann Lee\n\nuser_id,item_id\n1,2\n")).notes)


# JSON Lines and Parquet


def test_json_lines_keep_ids_as_typed_across_blocks(save, monkeypatch):
    rows = [{"user_id": 41, "item_id": "2024-01-05"}, {"user_id": "41", "item_id": 2**63 + 1}, {"item_id": 5}]
    rows += [{"user_id": 2**53 + 1, "item_id": 7.0}]
    for size in [1, 10**6]:
        monkeypatch.setattr(jsonl, "_BLOCK", size)
        data = nr.read(save("\n".join(map(json.dumps, rows)), "log.jsonl"))
        assert data.user_ids.tolist() == ["41", str(2**53 + 1)]
        assert set(data.item_ids) == {"2024-01-05", str(2**63 + 1), "7"}
        with pytest.raises(nr.InputError, match="line 3 is not valid JSON"):
            nr.read(save('{"user_id": 1, "item_id": 1}\n\n{"user_id": 1, "item_id": }\n', "log.jsonl"))


def test_uuids_and_decimals_in_parquet(tmp_path):
    keys = [uuid.UUID("9f1c2d3e-0000-4000-8000-0000000000a1"), uuid.UUID("c4b5a697-0000-4000-8000-0000000000b2")]
    users = pa.array([key.bytes for key in keys], pa.binary(16))
    pq.write_table(
        pa.table({"user_id": users, "item_id": pa.array([1, 2], pa.decimal128(38))}), tmp_path / "log.parquet"
    )
    assert nr.read(tmp_path / "log.parquet").to_frame().to_numpy().tolist() == [[str(keys[0]), 1], [str(keys[1]), 2]]


# A few bad rows

MONTH = frame({"user_id": np.arange(1000) % 50, "item_id": range(1000), "rating": 4, "event": "view"})
MONTH["timestamp"] = START + 2600 * MONTH.index
DATED = MONTH.assign(timestamp=pd.to_datetime(MONTH["timestamp"], unit="s").astype(str))
IN_DIGITS = DATED.assign(timestamp=DATED["timestamp"].str[:10].str.replace("-", ""))
DAY_FIRST = DATED.assign(timestamp=pd.to_datetime(DATED["timestamp"]).dt.strftime("%d%m%Y"))
IN_PARTS = MONTH.drop(columns="timestamp").assign(year=2024, month=3, day=MONTH.index % 28 + 1)
BAD = [
    (DATED, "timestamp", ["", "soon", "0000-00-00", "1970-01-01", "1900-01-01", "2099-12-31", "9999-12-31"]),
    (MONTH, "timestamp", ["", "0", "-1", "4102444800", str(START * 1000), str(START // 1000), "n/a"]),
    (IN_DIGITS, "timestamp", ["19700101", "99991231", "0", "20231199"]),
    (DAY_FIRST, "timestamp", ["0", "99999999"]),
    (IN_PARTS, "year", ["", "1970"]),
    (MONTH, "item_id", ["9.78292E+12", "5\0"]),
    (MONTH, "rating", ["", "good"]),
    (MONTH, "event", [""]),
]


@pytest.mark.parametrize("log, column, cell", [(log, column, cell) for log, column, cells in BAD for cell in cells])
def test_a_few_bad_rows_are_left_out_and_many_stop_the_job(save, log, column, cell):
    def spoilt(rows):
        cells = log[column].astype(str).mask(log.index.isin(rows), cell.replace("\0", "@"))
        return save(log.assign(**{column: cells}).to_csv(index=False).replace("@", "\0"))

    few = range(5, 1000, 100)
    data = nr.read(spoilt(few))
    assert data.events.equals(nr.read(save(log.drop(few).to_csv(index=False))).events)
    assert (
        f"left out 10 rows whose {column!r} cannot be read or is far from the rest; the first is line 7"
        in data.notes[-1]
    )
    with pytest.raises(nr.InputError, match=f"line 7, column {column!r}.*not 50 of 1,000"):
        nr.read(spoilt(range(5, 1000, 20)))


def test_a_stray_late_row_is_left_out_but_a_second_period_is_not():
    later = MONTH.assign(timestamp=MONTH["timestamp"] + 365 * 86_400, item_id=MONTH["item_id"] + 1000)
    assert [len(nr.read(pd.concat([MONTH, later[:rows]]))) for rows in [10, 11]] == [1000, 1011]
    assert len(nr.read(pd.concat([MONTH[:3], later]))) == 1003


@pytest.mark.parametrize("units", [[10**6, 10**3, 10**6], [10**6, 10**3], [1, 10**9, 1], [10**3, 1, 10**3]])
def test_two_units_in_one_column_are_refused(units):
    times = [(START + step) * unit for step, unit in enumerate(units)]
    with pytest.raises(nr.InputError, match="another unit"):
        nr.read(frame({"user_id": 1, "item_id": range(len(times)), "timestamp": times}))


def test_a_far_time_changes_no_served_list(shop):
    log, items = shop
    log = log.assign(timestamp=START + 3600 * log["timestamp"])
    model = nr.run(log, items).recommender()
    lists = model.recommend()
    far = log[:1].assign(timestamp=4_070_908_800, item_id=399)
    assert model.refit(pd.concat([log, far])).recommend().equals(lists)
    for call in [model.observe, model.refit]:
        with pytest.raises(nr.InputError, match="after 2060"):
            call(far)
    assert model.recommend().equals(lists)


# Items


def distance(items):
    return value("ILD", frame({"user_id": 1, "item_id": [1, 2], "rank": [1, 2]}), items=items)


@pytest.mark.parametrize(
    "items, expected",
    [
        ({"item_id": [1, 2, 3], "genres": ["A, B", "B, C", "X|Y"]}, 0.5),
        ({"item_id": [1, 2, 3], "genres": ["A, a|B", "B|C", "X, Y"]}, 0.5),
        ({"item_id": [0, 1, 2], "embedding": [None, [1.0, 0.0], [0.6, 0.8]]}, 0.4),
        ({"item_id": [1, 0, 2], "embedding": ["[1.0, 0.0]", "", "[0.6, 0.8]"]}, 0.4),
        ({"item_id": [1, 2, 0], "embedding": [[1.0, 0.0], [0.6, 0.8], []]}, 0.4),
        ({"movieId": [1, 1, 2, 2], "tagId": [1, 2, 1, 2], "relevance": [1.0, 0.0, 0.6, 0.8]}, 0.4),
        ({"item_id": [1, 1, 2, 2], "genre": list("ABAB"), "weight": [5, 0, 3, 4]}, 0.4),
        ({"item_id": [1, 2], "toy": [1, 0], "book": [0, 1], "in_stock": 1, "is_active": 1}, 1),
    ],
)
def test_features_as_they_are_exported(items, expected):
    assert distance(frame(items)) == pytest.approx(expected)


def test_parquet_that_an_arrow_backed_frame_wrote(tmp_path):
    items = pa.table({"item_id": [1, 2], "embedding": [[1.0, 0.0], [0.6, 0.8]]}).to_pandas(types_mapper=pd.ArrowDtype)
    items.to_parquet(tmp_path / "items.parquet")
    assert distance(tmp_path / "items.parquet") == pytest.approx(0.4)


@pytest.mark.parametrize("flags", [{"in_stock": [1, 0], "is_active": 1}, {"taxable": 1, "ships": 1}])
def test_flags_of_state_are_no_features(flags):
    with pytest.raises(nr.InputError, match="needs item features"):
        distance(frame({"item_id": [1, 2], **flags}))

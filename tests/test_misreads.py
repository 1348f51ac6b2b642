"""Ordinary input that is easy to misread gives the right value, or a message that names the cause."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from openpyxl import Workbook
from openpyxl.styles import Font
from scipy import sparse

import noverec_nb as nr
from noverec_nb.data import files, text

frame = pd.DataFrame


def pairs(source, **options):
    return sorted(map(list, nr.load(source, **options).to_frame()[["user_id", "item_id"]].astype(str).to_numpy()))


def value(metric, *tables, **options):
    return nr.evaluate(*tables, metrics=metric, **options).iloc[0, 0]


# Rows

THREE = [["1", "7"], ["2", "8"], ["3", "9"]]


@pytest.mark.parametrize(
    "content",
    [
        'user\titem\tname\n1\t7\t"Open\n2\t8\tx\n3\t9\tDisc 7"\n',
        'user|name|item\n1|"Open|7\n2|Disc 7"|8\n3|x|9\n',
        'user,item,name\n1,7,Disc 7"\n2,8,a "b" c\n3,9,x\n',
        'user,item,name\n1,7,"say \\"a, b\\""\n2,8,x\n3,9,"y"\n',
        'user,item,path\n1,7,"C:\\"\n2,8,x\n3,9,"y"\n',
        'user,item,review\n1,7,"Good.\nWell, quite, good"\n2,8\n\n3,9,x,\n',
        'user\titem\treview\n1\t7\t"two\nlines"\n2\t8\tx\n3\t9\ty\n',
        'user,item,review\n1,7,"' + "and, " * 100_000 + '"\n2,8,x\n3,9,y\n',
        "user,item\n1,7\n\\N,7\n2,8\n4,NULL\n5,#N/A\n6,NA\nNone,8\n3,9",
        "user,item\n1,7e+00\n2,8.000e+00\n3,9\n",
        'user,item\n1,"[7]"\n2,"[8]"\n3,"[9]"\n4,[]\n',
        '{"user": 1, "item": 7}\n{"item": 8, "user": 2, "more": {"a": 1}}\n\n{"user": 3, "item": 9}\n{"user": 4}',
    ],
    ids=range(12),
)
def test_no_row_is_lost_or_made_up(save, content):
    assert pairs(save(content)) == THREE


@pytest.mark.parametrize(
    "content, message",
    [
        ('user,item,name\n1,7,"Open\n2,8,x\n3,9,Disc 7"\n', "line 2 has a misplaced quote"),
        ('user,item,memo,rating\n1,7,"a\nb",1\n2,8\n', "line 4, column 'rating'"),
        ("user,isbn\n1,5\n1,9.78014E+12\n", "line 3, column 'isbn'.*lost digits"),
        ("user;isbn\n1;9,78E+12\n", "lost digits"),
        ("1,2014-04-07T10:51:09Z,214,0\n", "no header, and column 2.*--columns"),
        ("1,1400000000,55\n", "no header, and column 2"),
        ("1,7 Apr 2014 10:00,55\n", "no header, and column 2"),
        ("1,22,5,0,1511544070\n", "no header, and column 5"),
        ("user,item\n1,1|2|3\n2,2|3\n", "several items"),
        ("1,214,1400000000,5\n", "no header, and column 3"),
        ("user,item\n1,[1 2 ... 9]\n", "cut short"),
        ("user,item,time\n1,a,Mar 1 2024 10:00:00 CST\n", "time zone"),
        ("user,item,date\n1,a,01022020\n", "day or the month first"),
        ("user,item,date\n1,a,24.01.31\n1,b,24.02.01\n1,c,23.12.15\n", "day or the month first"),
        ("user,item,paid,sent\n1,a,2020-01-01,2020-01-02\n", "'paid' and in 'sent'.*timestamp="),
    ],
)
def test_a_doubtful_reading_is_refused(save, content, message):
    with pytest.raises(nr.InputError, match=message):
        nr.read(save(content))


@pytest.mark.parametrize("row", ["u{0}\ti{0}\tmovie", "ann\tHeat {0}\tmovie", "u{0}\tbook\tscore"])
def test_a_row_with_the_name_of_a_role_is_no_header(save, row):
    content = "\n".join(row.format(number) for number in range(3))
    assert len(nr.read(save(content), columns="user=1,item=2,rating=")) == 3


def test_lines_above_the_table_are_counted(save):
    assert "left out 2 lines above the table" in nr.read(save("Sales\nMarch\n\nuser_id,item_id\n1,2\n")).notes[0]


def test_limits_name_their_cause(save, monkeypatch):
    with pytest.raises(nr.InputError, match="line 2 is over 8 MB long"):
        nr.read(save("user,item\n" + "1," * text.MAX_LINE))
    monkeypatch.setattr(files, "MAX_ROWS", 2)
    with pytest.raises(nr.InputError, match="size limit of 2 rows"):
        nr.read(save("user,item\r" + "1,x\r" * 5))


@pytest.mark.parametrize(
    "names", ["ratings.{}.csv", "ratings_{}.tsv", "ratings/part-0000{}-ab{}f.csv", "day={}/data.csv", "00{}.txt"]
)
def test_every_shard_is_read(save, tmp_path, names):
    for number, row in enumerate(THREE):
        save("user,item\n" + ",".join(row), "shop/" + names.format(number, number))
    save("", "shop/_SUCCESS")
    assert pairs(tmp_path / "shop") == THREE


def test_parts_take_columns_from_their_folders_and_must_be_one_table(save, tmp_path):
    for user, item in THREE:
        save(f"item\n{item}\n", f"keyed/user_id={user}/part-0.csv")
    assert pairs(tmp_path / "keyed") == THREE
    for name in ["split/train.csv", "split/test.csv", "twice/ratings.csv", "twice/ratings.tsv", "odd/part-0.csv"]:
        save("user,item\n1,2\n", name)
    save("user,item,rating\n1,2,3\n", "odd/part-1.csv")
    for read, name, message in [
        (nr.read, "split", "parts of one table"),
        (nr.load, "twice", "ratings.csv and ratings.tsv"),
        (nr.read, "odd", "part-1.csv has other columns"),
    ]:
        with pytest.raises(nr.InputError, match=message):
            read(tmp_path / name)


def workbook(path, **sheets):
    book = Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        sheet["XFD1"].font = Font(bold=True)
        if rows[-1][0] is None:
            sheet.merge_cells(f"A{len(rows) - 1}:A{len(rows)}")
    book.save(path)
    return path


def test_workbooks(tmp_path):
    head, path = ["user", "item"], tmp_path / "shop.xlsx"
    genres = [["item", "genres"], [7, "A"], [8, "B"], [9, "B"]]
    workbook(path, items=genres, y2023=[head, [1, 7], [2, 8]], y2024=[head, [3, 9]])
    assert pairs(path) == THREE and nr.read(path, path).feature_names == ("A", "B")
    assert pairs(workbook(path, merged=[head, [1, 7], [None, 8]])) == [["1", "7"], ["1", "8"]]
    with pytest.raises(nr.InputError, match="several sheets.*'sales', 'returns'"):
        nr.read(workbook(path, sales=[head, [1, 7]], returns=[head, [1, 7]]))
    with pytest.raises(nr.InputError, match="lost digits"):
        nr.read(workbook(path, sales=[head, [1, 12345678901234567890]]))


def test_lists_in_any_shape_are_the_same_lists(save, tmp_path):
    rows = frame({"user_id": [1, 1, 2, 2], "item_id": [12, 11, 12, 13], "score": [0.9, 0.1, 0.8, 0.7]})
    nested = rows.groupby("user_id").agg(list).reset_index()
    unsorted = rows.iloc[::-1].groupby("user_id").agg(list).reset_index()
    rows.to_feather(tmp_path / "lists.feather")
    for user, part in rows.groupby("user_id"):
        save(part.to_csv(index=False), f"parts/part-{user}.csv")
    shapes = [unsorted, nested.drop(columns="score"), pa.table(nested), tmp_path / "parts", tmp_path / "lists.feather"]
    shapes += [save(nested.to_csv(index=False)), save(rows.to_json(orient="records", lines=True), "lists.jsonl")]
    shapes += [rows.assign(distance=1 - rows["score"]).drop(columns="score")]
    assert [value("MRR", shape, frame({"user_id": [1, 2], "item_id": [12, 13]})) for shape in shapes] == [0.75] * 8


def test_an_empty_column_of_a_matrix_is_in_the_catalogue():
    lists = frame({"user_id": [0, 1], "item_id": [2, 7], "rank": 1})
    assert value("Coverage", lists, train=sparse.eye_array(2, 8)) == 2 / 8


# Times


@pytest.mark.parametrize(
    "name, early, late, dates, hours",
    [
        (
            "time",
            "Fri Mar 01 2024 10:00:00 GMT+0900 (Japan Standard Time)",
            "Fri Mar 01 2024 08:00:00 GMT-0500",
            None,
            12,
        ),
        ("time", "2024-03-01 10:00 UTC+9", "2024-03-01 08:00 UTC-5:30", None, 12.5),
        ("date", "31012020", "01022020", None, 24),
        ("date", "1312020", "2012020", "month-first", 24),
        ("date", "310120", "010220", "day-first", 24),
        ("date", "31012020", "01022020", "%d%m%Y", 24),
        ("time", "20200131230000", "20200201010000", None, 2),
        ("when", "2 Jan 2020", "3 Jan 2020", None, 24),
        ("t_dat", "2019-01-02", "2019-01-03", None, 24),
        ("listened_at", "1700000000", "1700003600", None, 1),
    ],
)
def test_times_lie_as_far_apart_as_they_say(save, name, early, late, dates, hours):
    data = nr.read(save(f"user,item,{name}\n1,b,{late}\n1,a,{early}\n"), dates=dates)
    assert data.to_frame()["item_id"].tolist() == ["a", "b"] and np.diff(data.timestamps) == hours * 3600


def test_a_date_of_the_item_is_no_time_of_the_row():
    log = frame({"user_id": [1, 1, 2], "item_id": list("aba"), "premiere": ["2001-01-01", "2002-01-01", "2001-01-01"]})
    assert nr.read(log).timestamps is None


# Scores

SCORES = frame({"user_id": 1, "item_id": range(6), "score": [0.95, 0.8, 0.75, 0.3, 0.25, 0.1]})
GENRES = frame({"item_id": range(7), "genres": list("AAABCDA")})


@pytest.mark.parametrize("item, score", [(-1, -3.4028235e38), (6, -3.4028235e38), (6, -np.inf), (-1, 0)])
def test_padding_is_no_candidate(save, item, score):
    padded = pd.concat([SCORES, frame({"user_id": [1], "item_id": item, "score": score})])
    for source in [padded, save(padded.to_csv(index=False))]:
        assert nr.rerank(source, GENRES, k=7).equals(nr.rerank(SCORES, GENRES, k=7))


@pytest.mark.parametrize("extremes", [[-1e9], [-999], [-1e9, -1e9 + 0.2], [1e9], [1e6, -1e9]])
@pytest.mark.parametrize("scale, shift", [(1, 0), (1e-3, -5)])
def test_an_extreme_score_does_not_flatten_the_rest(extremes, scale, shift):
    added = frame({"user_id": 1, "item_id": 6 + np.arange(len(extremes)), "score": extremes})
    wild = pd.concat([SCORES, added]).eval(f"score = score * {scale} + {shift}")
    opposed = SCORES.assign(score=-SCORES["score"])
    for lists in [nr.blend([wild, opposed], [0.9, 0.1]), nr.rerank(wild, GENRES, diversity=0.01)]:
        assert [item for item in lists["item_id"] if item < 6] == list(range(6))


# Item features


def distance(items, **options):
    return value("ILD", frame({"user_id": 1, "item_id": [1, 2], "rank": [1, 2]}), items=items, **options)


@pytest.mark.parametrize(
    "name, cells",
    [
        ("genre", ["X, Y", "Y, Z"]),
        ("category", ["X;Y", "Y;Z"]),
        ("genre", ['["X","Y, y"]', '["Y, y","Z"]']),
        ("genre", ["['X x' 'Y']", "['Y' 'Z x']"]),
        ("genres", ["X/Y", "Y/Z"]),
        ("genres", ["('X', 'Y')", "['Y', 'Z']"]),
        ("categories", ["[['X', 'Y']]", "[['Y'], ['Z']]"]),
        ("genres", ["{X,Y}", "{Y,Z}"]),
        ("genres", ["[Sci Fi, Y]", "[Y, Hi Fi]"]),
        ("genres", ["[{'id': 1, 'name': 'X'}, {'id': 2, 'name': 'Y'}]", "[{'id': 2, 'name': 'Y'}, {'id': 3}]"]),
        ("genre_ids", ["[27, 9]", "[9, 8]"]),
        ("class:token_seq", ["X Y", "Y Z"]),
        ("genres", pd.array([["X", "Y"], ["Y", "Z"]], pd.ArrowDtype(pa.list_(pa.string())))),
        ("embedding", ["[1,1,0]", "[0,2,2]"]),
        ("pose:float_seq", ["3 3 0", "0 2 2"]),
    ],
)
def test_items_that_share_one_of_two_features_are_half_apart(name, cells):
    assert distance(frame({"item_id": [1, 2], name: cells})) == pytest.approx(0.5)


@pytest.mark.parametrize(
    "features, values, expected",
    [(["kids", "new"], [1, 0, 0, 1], 1), (["f0", "f1"], [1, 0, 0.6, 0.8], 0.4), (["voice", "text"], list("abba"), 1)],
)
def test_features_in_long_form(features, values, expected):
    assert distance(frame({"id": [1, 1, 2, 2], "feature": features * 2, "value": values})) == pytest.approx(expected)


def test_codes_are_no_vector_unless_they_are_said_to_be():
    items = frame({"item_id": [1, 2], "level1": [3, 4], "level2": [4, 3]})
    with pytest.raises(nr.InputError, match="codes or a vector.*level1:category,level2:category, or level:vector"):
        distance(items)
    assert distance(items, features="level1:category,level2:category") == 1
    assert distance(items, features="level:vector") == pytest.approx(1 / 25)

"""Ids take one way in, whatever holds them and whichever call gets them. What must match, matches."""

import uuid
import zipfile
from collections import deque
from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import noverec_nb as nr
from noverec_nb.api.cli import app
from noverec_nb.serve.parts import rerank_parts

frame = pd.DataFrame
START = 1_700_000_000
ITEMS = frame({"item_id": range(101, 131), "genres": list("ABCDE") * 6, "kind": ["Wine", "Tea", "Jam"] * 10})
LOG = frame(
    [
        (user, int(item), START + day * 86_400 + user * 60)
        for user in range(1, 41)
        for day, item in enumerate(np.random.default_rng(user).permutation(30)[:8] + 101)
    ],
    columns=["user_id", "item_id", "timestamp"],
)


def days(*wanted):
    return LOG[((LOG["timestamp"] - START) // 86_400).isin(wanted)]


TRAIN = days(*range(6))
OFFERS = frame({"user_id": range(1, 41)}).merge(ITEMS[["item_id"]], how="cross").merge(TRAIN, how="left")
OFFERS = OFFERS[OFFERS["timestamp"].isna()].drop(columns="timestamp")
OFFERS["score"] = np.random.default_rng(0).random(len(OFFERS))


@cache
def tuning():
    return nr.tune(OFFERS, days(6, 7), TRAIN, ITEMS, k=3, rules=nr.Rules(at_most={"kind=Wine": 1}))


@cache
def reranker():
    return tuning().reranker({"novelty": 0.2, "diversity": 0.3})


@cache
def run():
    return nr.run(LOG, ITEMS, k=3, refresh="live")


@cache
def recommender():
    return run().recommender("accurate")


def listed(lists):
    """The ids of a table of lists or of one list, as numbers."""
    return [int(item) for item in (lists["item_id"] if isinstance(lists, pd.DataFrame) else lists)]


# The same request in every form

ID_TYPES = [int, str, float, np.int32, np.str_, Decimal, lambda id_: b"%d" % id_, lambda id_: f" 0{id_}"]
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "deque": deque,
    "iterator": iter,
    "keys": lambda ids: dict.fromkeys(ids).keys(),
    "array": np.array,
    "objects": lambda ids: np.array(ids, object),
    "one row": lambda ids: np.array([ids]),
    "one column": lambda ids: np.array([ids]).T,
    "series": lambda ids: pd.Series(ids, index=range(5, 5 + len(ids))),
    "index": pd.Index,
    "categorical": pd.Categorical,
    "arrow": pa.array,
    "chunked": lambda ids: pa.chunked_array([pa.array(ids)]),
    "polars": lambda ids: pl.Series(pa.array(ids)),
    "frame": lambda ids: frame({"id": ids}),
    "arrow table": lambda ids: pa.table({"id": ids}),
    "polars frame": lambda ids: pl.from_arrow(pa.table({"id": ids})),
}
UNITS = [
    lambda times: times,
    lambda times: times * 1000,
    lambda times: times * 10**6,
    lambda times: times * 10**9,
    lambda times: times.astype(float),
    lambda times: pd.to_datetime(times, unit="s"),
    lambda times: pd.to_datetime(times, unit="s", utc=True).dt.tz_convert("Asia/Tokyo").astype(str),
]
FRAMES = [
    lambda rows: rows,
    lambda rows: rows.astype(object),
    lambda rows: rows.set_index("user_id"),
    lambda rows: pa.table(rows),
    lambda rows: pl.from_arrow(pa.table(rows)),
]
id_types = st.sampled_from(ID_TYPES)
forms = st.tuples(st.sampled_from(list(CONTAINERS)), id_types)
table_forms = st.tuples(st.sampled_from(FRAMES), id_types, st.sampled_from(UNITS))
some_items = st.lists(st.integers(101, 130), min_size=6, max_size=12, unique=True)


def held(ids, form):
    return CONTAINERS[form[0]]([form[1](id_) for id_ in ids])


def recast(rows, form):
    make, id_type, unit = form
    rows = rows.assign(**{role: [id_type(id_) for id_ in rows[role].tolist()] for role in ["user_id", "item_id"]})
    return make(rows.assign(timestamp=unit(rows["timestamp"])) if "timestamp" in rows else rows)


@settings(max_examples=120)
@given(some_items, forms, forms, id_types, st.sampled_from([list, np.array, pa.array, pd.Series, iter]))
def test_one_request_in_any_container(items, of_items, of_exclusions, id_type, of_scores):
    scores = np.random.default_rng(items).random(len(items)).tolist()
    gone = items[:2]
    expected = reranker().apply_one(items, scores, user=1, exclude=gone)
    assert len(expected) > 1 and not set(expected) & set(gone)
    got = reranker().apply_one(
        held(items, of_items), of_scores(scores), user=id_type(1), exclude=held(gone, of_exclusions)
    )
    assert listed(got) == expected


@settings(max_examples=60)
@given(some_items, forms, forms, forms)
def test_users_histories_and_exclusions_in_any_container(items, of_users, of_history, of_exclusions):
    model = recommender()
    gone = listed(model.recommend([3, 2]))[:2]
    got = model.recommend(held([3, 2], of_users), exclude=held(gone, of_exclusions))
    assert got.equals(model.recommend([3, 2], exclude=gone)) and not set(listed(got)) & set(gone)
    assert model.recommend(history=held(items, of_history)).equals(model.recommend(history=items))
    assert model.similar(of_users[1](items[0])).equals(model.similar(items[0]))
    ruled = nr.rerank(OFFERS[:24], ITEMS, k=30, rules=nr.Rules(exclude=held(items, of_exclusions)))
    assert set(listed(ruled)) == set(OFFERS["item_id"][:24]) - set(items)


ASKED = days(6)[["user_id", "timestamp"]].merge(OFFERS)


@cache
def observed(form=(FRAMES[0], int, UNITS[0])):
    model = run().recommender("accurate")
    model.observe(recast(days(7).assign(timestamp=START + 9 * 86_400, user_id=days(7)["user_id"] % 40 + 1), form))
    return listed(model.recommend())


@settings(max_examples=25)
@given(table_forms, table_forms, table_forms)
def test_tables_in_any_frame_id_type_and_unit_of_time(of_lists, of_test, of_train):
    metrics = "NDCG,Unexpectedness,NoveltyPop"
    expected = nr.evaluate(ASKED, days(6), LOG, ITEMS, metrics=metrics)
    got = nr.evaluate(recast(ASKED, of_lists), recast(days(6), of_test), recast(LOG, of_train), ITEMS, metrics=metrics)
    assert (expected.to_numpy() > 0).all() and np.allclose(got, expected)
    assert listed(reranker().apply(recast(ASKED, of_lists))) == listed(reranker().apply(ASKED))
    assert listed(nr.read(recast(LOG, of_train)).to_frame()) == listed(nr.read(LOG).to_frame())
    assert observed(of_test) == observed() != listed(recommender().recommend())


def test_uuids_as_text_objects_and_bytes_are_the_same_ids():
    keys = [uuid.UUID(f"9f1c2d3e-0000-4000-8000-00000000000{n}") for n in range(3)]
    lists = frame({"user_id": 1, "item_id": [key.bytes for key in keys], "rank": [1, 2, 3]})
    for wanted in [keys[1], str(keys[1]), keys[1].bytes]:
        assert nr.evaluate(lists, frame({"user_id": [1], "item_id": [wanted]}), metrics="MRR").iloc[0, 0] == 0.5
        assert len(nr.rerank(lists, diversity=0, train=lists, rules=nr.Rules(exclude=[wanted]))) == 2


# One request


def test_scores_may_come_with_the_ids():
    scores = {101: 0.1, 102: 0.2, 103: 0.3, 104: 0.9}
    rows = frame({"item_id": list(scores), "score": list(scores.values())})
    expected = reranker().apply_one(list(scores), list(scores.values()))
    assert expected[0] == 104
    by_id = rows.set_index("item_id")["score"]
    shapes = [[scores], [rows], [pa.table(rows)], [rows.assign(user_id=7)], [by_id], [set(scores), scores]]
    shapes += [[list(scores), by_id[::-1]], [rows[["item_id"]].assign(distance=1 - rows["score"])]]
    for arguments in shapes:
        assert reranker().apply_one(*arguments) == expected


@pytest.mark.parametrize("padding", [-1, "-1", 2**64 - 1, None, np.nan, "", pd.NA])
def test_padding_is_never_listed(padding):
    assert sorted(reranker().apply_one([padding, 101, 102, padding])) == [101, 102]
    assert sorted(reranker().apply_one([101, 102, padding], [0.5, 0.5, np.nan])) == [101, 102]
    assert reranker().apply_one([padding]) == reranker().apply_one([]) == []


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([[(101, 0.9), (102, 0.1)]], "tuple is no id"),
        ([[[101, 102]]], "list is no id"),
        ([[{"id": 101}]], "dict is no id"),
        ([np.arange(101, 107).reshape(2, 3)], "shape .2, 3"),
        ([{101, 102}], "no order"),
        (["101,102"], "one string"),
        ([pd.Series([0.9, 0.1], [101, 102])], "no exact id"),
        ([[True, False]], "bool is no id"),
        ([[object()]], "object is no id"),
        ([{101: 1}, [1]], "only one"),
        ([[101, 102], {101: 1}], "for each candidate"),
        ([OFFERS], "several lists"),
        ([["SKU-101", "SKU-102"]], "No candidate is a known item.*'SKU-101', not like '101'"),
    ],
)
def test_a_shape_that_is_not_known_is_refused(arguments, message):
    with pytest.raises(nr.InputError, match=message):
        reranker().apply_one(*arguments)


def test_a_batch_of_unknown_candidates_is_refused():
    with pytest.raises(nr.InputError, match="No candidate is a known item"):
        reranker().apply(OFFERS.assign(item_id="SKU-" + OFFERS["item_id"].astype(str)))


def test_a_history_as_a_table_is_in_the_order_of_its_times():
    rows = frame({"item_id": [105, 101, 120], "timestamp": [3, 1, 2]})
    assert recommender().recommend(history=rows).equals(recommender().recommend(history=[101, 120, 105]))
    for history in [LOG, rows.assign(rating=1), {101: 5}, {101, 102}, [[101, 102, 103]]]:
        with pytest.raises(nr.InputError, match="history"):
            recommender().recommend(history=history)


# Exclusions


@pytest.fixture
def doors(tmp_path):
    """By name: each call that takes exclusions, as a function from them to the ids that it lists."""
    (tmp_path / "parts").mkdir()
    offers = OFFERS.query("item_id < 105")
    offers.to_parquet(tmp_path / "parts/0.parquet")
    return {
        "apply": lambda gone: reranker().apply(offers, gone),
        "apply_one": lambda gone: reranker().apply_one([101, 102], exclude=gone),
        "parts": lambda gone: rerank_parts(reranker(), tmp_path / "parts", exclude=gone),
        "recommend": lambda gone: recommender().recommend(k=30, exclude=gone),
        "similar": lambda gone: recommender().similar(106, 30, exclude=gone),
        "rules": lambda gone: nr.rerank(offers, ITEMS, rules=nr.Rules(exclude=gone)),
    }


def test_an_exclusion_in_any_form_holds_at_every_door(doors, save, tmp_path):
    with zipfile.ZipFile(tmp_path / "gone.zip", "w") as archive:
        archive.writestr("gone.csv", "101\n")
    frame({"sku": [101]}).to_feather(tmp_path / "gone.feather")
    files = [save("item_id\n101\n", "sold_out/part-0.csv").parent, save("101\n", "no_suffix")]
    files += [tmp_path / "gone.zip", tmp_path / "gone.feather"]
    for name, door in doors.items():
        assert 101 in listed(door(None)), name
        for gone in [101, "101", b"101", {b"101"}, [101, "a new product", None], *files, *map(str, files)]:
            assert 101 not in listed(door(gone)), (name, gone)


@pytest.mark.parametrize(
    "gone, message",
    [
        ("101,102", "neither a file nor an item"),
        ("101 102", "neither a file nor an item"),
        (["101;102"], "neither a file nor an item"),
        (b"[101, 102]", "neither a file nor an item"),
        ("sold_uot", "neither a file nor an item"),
        ("", "neither a file nor an item"),
        (["sold_out.csv"], "neither a file nor an item"),
        ("sold_uot.csv", "does not exist"),
        ({101: True, 102: False}, "keys or its values"),
        (pd.Series([True, False], [101, 102]), "bool is no id"),
        ([[101, 102]], "list is no id"),
        (pl.LazyFrame({"item_id": [101]}), "LazyFrame is no id"),
        (frame(index=[101]), "rows but no column"),
        (frame({"title": ["x"]}, [101]), "none is named item_id"),
        (frame({"user_id": [1], "item_id": [101]}), "exclusions hold for all"),
        (frame({"item_id": [101, 102], "in_stock": [0, 1]}), "marks only some rows"),
        (frame({"item_id": ["9.78014E+12", *map(str, range(200))]}), "lost digits"),
    ],
)
def test_an_exclusion_that_would_miss_is_refused_at_every_door(doors, gone, message):
    for door in doors.values():
        with pytest.raises(nr.InputError, match=message):
            door(gone)


def test_one_string_may_be_a_candidate_that_is_new():
    assert reranker().apply_one([101, "new"], exclude="new") == [101]
    offers = frame({"user_id": 1, "item_id": [101, "new"], "rank": [1, 2]})
    assert listed(reranker().apply(offers, "new")) == [101]


def test_the_command_line_and_a_config_take_the_same_door(tmp_path, save):
    def noverec(*words):
        return CliRunner().invoke(app, list(map(str, words)))

    offers = save(OFFERS.query("item_id < 105").to_csv(index=False), "offers.csv")
    items = save(ITEMS.to_csv(index=False), "items.csv")
    folder = save("item_id\n101\n", "sold_out/part-0.csv").parent
    config = save('[rules]\nexclude = "sold_out"', "rules.toml")
    commands = [
        ["recommend", run().save(tmp_path / "run"), "-k", 30],
        ["rerank", offers, "--run", tuning().save(tmp_path / "tuned")],
        ["rerank", offers, "--items", items],
    ]
    for command in commands:
        assert ",101," in noverec(*command).stdout
        done = noverec(*command, "--exclude", folder)
        assert done.exit_code == 0 and ",101," not in done.stdout
        refused = noverec(*command, "--exclude", "101,102")
        assert refused.exit_code == 2 and "neither a file nor an item" in refused.stderr
    done = noverec(*commands[-1], "--config", config)
    assert done.exit_code == 0 and ",101," not in done.stdout


# Rules


def under(cells, **rules):
    """The first three of the candidates 1 to 5 that the rules allow, if the column `tag` holds these cells."""
    items = frame({"item_id": range(1, 6), "genres": "A", "tag": cells})
    offers = frame({"user_id": 1, "item_id": range(1, 6), "rank": range(1, 6)})
    return listed(nr.rerank(offers, items, diversity=0, k=3, rules=nr.Rules(**rules)))


@pytest.mark.parametrize("yes, no", [(True, False), (1, 0), (1.0, np.nan), ("Yes", "no"), ("TRUE", ""), ("t", "f")])
@pytest.mark.parametrize("name", ["tag", "tag=1", "tag=True", "TAG=yes", "tag=1.0"])
def test_flags_compare_as_flags(yes, no, name):
    assert under([yes, yes, no, no, no], at_most={name: 1}) == [1, 3, 4]
    assert under([yes, no, no, no, no], at_most={name: 0}) == [2, 3, 4]
    assert under([no, no, no, no, yes], at_least={name: 1}) == [1, 2, 5]


@pytest.mark.parametrize(
    "cell", ["Tea, Wine", "Tea;Wine", "Tea|Wine", "Drink > Wine", "Tea/Wine", "WINE ", '["Tea", "Wine"]']
)
def test_a_ban_finds_its_value_however_a_cell_holds_it(cell):
    others = ['["Tea"]', '["Wine gums"]'] if "[" in cell else ["Tea", "Wine gums"]
    assert under([cell, *others, *others], at_most={"tag=wine": 0}) == [2, 3, 4]


def test_two_letters_that_could_each_mean_yes_are_no_flags():
    assert under(list("XXYYX"), at_most={"tag": 1}) == [1, 3]


def test_a_comma_parts_values_only_if_a_piece_is_a_value_elsewhere():
    assert under(["Tea, Wine", "Wine", "Jam", "Oil", "Tea"], at_most={"tag": 1}) == [1, 3, 4]
    assert under(["Acme, Inc.", "Bolt, Inc.", "Cog", "Cog", "Dye"], at_most={"tag": 1}) == [1, 2, 3]


@pytest.mark.parametrize("rules", [{"at_most": {"kind=Beer": 0}}, {"at_least": {"kind=Beer": 1}}, {"pin": {999: 1}}])
def test_a_rule_that_matches_nothing_is_refused(rules):
    calls = [
        lambda: nr.rerank(OFFERS, ITEMS, rules=rules),
        lambda: nr.tune(OFFERS, days(6, 7), TRAIN, ITEMS, rules=rules),
        lambda: nr.run(LOG, ITEMS, rules=rules),
    ]
    for call in calls:
        with pytest.raises(nr.InputError, match="holds '(Wine|Tea|Jam)'|999 is in no table"):
            call()


def test_a_newer_table_may_drop_a_limits_items_but_not_rename_its_value():
    with pytest.raises(nr.InputError, match="No item has a value for the rule on 'kind=Wine'"):
        reranker().refit(items=ITEMS.replace("Wine", "Wines"))
    assert len(reranker().refit(items=ITEMS[ITEMS["kind"] != "Wine"]).apply_one([102, 103])) == 2


# Tables that do not belong together


def test_a_test_must_be_later_than_its_validation():
    def tuned(validation, test):
        return nr.tune(OFFERS, validation, TRAIN, ITEMS, test=test, test_candidates=OFFERS, k=3)

    in_milliseconds = days(6).assign(timestamp=days(6)["timestamp"] * 1000)
    for validation, test in [(days(7), days(6)), (days(7), in_milliseconds), (days(7), days(6, 7))]:
        with pytest.raises(nr.InputError, match="no later period"):
            tuned(validation, test)
    assert "later period" in str(tuned(in_milliseconds, days(7)))
    assert any("not checked" in text for text in tuned(days(6), days(7).drop(columns="timestamp")).notes)


def test_systems_share_a_user_and_held_out_rows_an_item():
    halves = {"a": OFFERS.query("user_id <= 20"), "b": OFFERS.query("user_id > 20")}
    for call in [lambda: nr.evaluate(halves, days(6)), lambda: nr.blend(halves)]:
        with pytest.raises(nr.InputError, match="a and b share no user"):
            call()
    with pytest.raises(nr.InputError, match="No item of test is in recs or in the catalogue"):
        nr.evaluate(OFFERS, days(6, 7).assign(item_id=days(6, 7)["item_id"] + 100), TRAIN)
    with pytest.raises(nr.InputError, match="not of the same kind"):
        nr.evaluate(ASKED, days(6), TRAIN.assign(timestamp=range(len(TRAIN))))


def test_a_source_of_weight_zero_has_no_say():
    first = frame({"user_id": 1, "item_id": [8, 9], "score": [0.9, 0.89]})
    assert listed(nr.blend([first, frame({"user_id": 1, "item_id": [1, 2], "score": [2, 1]})], [1, 0])) == [8, 9]

"""Small inputs on which evaluation commonly goes wrong, each with an answer that can be worked out by hand."""

import json
import os
import subprocess
import sys
import warnings
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import noverec_nb as nr
from noverec_nb.api.cli import app
from noverec_nb.core.messages import collect_notes
from noverec_nb.data.splits import split_last, split_time
from noverec_nb.scorers.recommend import Popularity, recommend

LOG, LISTS = "user_id,item_id,rating,timestamp", "user_id,item_id,score,rank"


@pytest.fixture
def write(tmp_path):
    """`write("test", "u1,a,5,10 u1,b,5,11")` saves test.csv, with one row for each word."""

    def write(name, rows):
        header = {"test": LOG, "train": LOG, "ratings": LOG, "items": "item_id,genres"}.get(name, LISTS)
        (tmp_path / f"{name}.csv").write_text("\n".join([header, *rows.split()]) + "\n", encoding="utf-8")
        return tmp_path / f"{name}.csv"

    return write


def noverec(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def check(table, **expected):
    values = {label.partition("@")[0]: value for label, value in table.iloc[0].items()}
    assert {name: values[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def told(notes, *phrases):
    return all(any(phrase in note for note in notes) for phrase in phrases)


def pairs(data):
    return sorted(zip(*data.to_frame()[["user_id", "item_id"]].to_numpy().T, strict=True))


def test_the_list_and_the_ideal_list_are_both_cut_at_k(write):
    test = write("test", "u1,a,5,10 u1,b,5,11 u1,c,5,12 u1,d,5,13")
    recs = write("recs", "u1,d,0.9,1 u1,b,0.8,2 u1,x,0.7,3 u1,a,0.6,4")
    check(nr.evaluate(recs, test=test, k=2), NDCG=1, Precision=1, Recall=0.5)
    check(nr.evaluate(recs, test=test, k=3), NDCG=0.765361, Precision=0.666667, Recall=0.5)


def test_a_repeated_item_counts_once(write):
    table = nr.evaluate(write("recs", "u1,x,0.9,1 u1,a,0.8,2 u1,a,0.7,3"), test=write("test", "u1,a,5,10"), k=3)
    check(table, NDCG=0.63093, Precision=0.333333, Recall=1, MRR=0.5, HitRate=1)
    assert told(table.notes, "1 repeated item")


def test_one_user_has_no_list_and_another_no_truth(write):
    recs = write("recs", "u1,a,0.9,1 u1,c,0.8,2 u3,b,0.9,1 u3,c,0.8,2")
    table = nr.evaluate(recs, test=write("test", "u1,a,5,10 u2,b,5,11"), k=2)
    check(table, NDCG=0.5, Precision=0.25, Recall=0.5, MRR=0.5, HitRate=0.5)
    assert told(table.notes, "1 user without a list scored 0", "1 user without held-out items left out")


def test_k_is_larger_than_the_list(write):
    recs, test = write("recs", "u1,a,0.9,1 u1,b,0.8,2"), write("test", "u1,a,5,10 u1,b,5,11")
    check(nr.evaluate(recs, test=test, k=5), NDCG=1, Precision=0.4, Recall=1, MRR=1, HitRate=1)
    check(nr.evaluate(recs, test=test, k=50), NDCG=1, Precision=0.04)
    for k in [0, -1]:
        with pytest.raises(nr.InputError, match="`k`"):
            nr.evaluate(recs, test=test, k=k)


def test_items_outside_the_catalogue_do_not_lift_coverage(write):
    train = write("train", "u8,a,5,1 u8,b,5,2 u9,c,5,3 u9,d,5,4")
    recs = write("recs", "u1,a,0.9,1 u1,b,0.8,2 u1,x,0.7,3 u2,c,0.9,1 u2,y,0.8,2 u2,z,0.7,3")
    table = nr.evaluate(recs, train=train, k=3)
    check(table, Coverage=0.75)
    assert told(table.notes, "3 listed items outside the catalogue")
    check(nr.evaluate(recs, train=train, k=1), Coverage=0.5)


def test_novelty_of_an_item_that_train_has_never_seen(write):
    train = write("train", "u2,a,5,1 u3,a,5,2 u4,a,5,3 u5,a,5,4 u2,b,5,5")
    check(nr.evaluate(write("recs", "u1,a,0.9,1 u1,b,0.8,2 u1,z,0.7,3"), train=train, k=3), NoveltyPop=0.583333)
    users = nr.evaluate(write("recs", "u1,b,1,1 u9,z,1,1"), train=train, metrics="EFD,EIP").per_user
    b, z = users.iloc[:, 2:].to_numpy()
    assert np.isfinite(z).all() and (z >= b).all()


def test_diversity_of_a_one_item_list_and_of_an_item_without_genres(write):
    recs, items = write("recs", "u1,a,0.9,1 u2,a,0.9,1 u2,b,0.8,2 u2,c,0.7,3"), write("items", "a,A|B b,A c,")
    check(nr.evaluate(recs, items=items, k=2), ILD=0.292893)
    table = nr.evaluate(recs, items=items, k=3)
    check(table, ILD=0.292893)
    assert told(table.notes, "1 user with no pair", "1 listed item without features")
    done = noverec("evaluate", recs, "--items", items, "--k", 1, "--json")
    assert json.loads(done.stdout) == {"recs": {"ILD@1": None, "Coverage@1": 1 / 3}}
    assert "ILD@1 is undefined" in done.stderr and "no pair" in done.stderr


def test_ids_that_differ_only_by_type_match(write):
    test = write("test", "7,10,5,10 8,30,5,11")
    recs = write("recs", "7.0,10.0,0.9,1 7.0,20.0,0.8,2 8.0,20.0,0.9,1 8.0,30.0,0.8,2")
    floats = pd.read_csv(recs)
    text = floats.astype({"user_id": int, "item_id": int}).astype({"user_id": str, "item_id": str})
    for lists, truth in [(recs, test), (text, pd.read_csv(test)), (floats, test)]:
        check(nr.evaluate(lists, test=truth, k=2), NDCG=0.815465, Precision=0.5, Recall=1, MRR=0.75, HitRate=1)


@pytest.mark.parametrize(
    "held, first, second, ndcg, mrr",
    [
        ("007", "7", "8", 1, 1),
        ("007", "7", "007", 0.63093, 0.5),
        ("9007199254740993", "9007199254740992", "9007199254740993", 0.63093, 0.5),
    ],
)
def test_leading_zeros_and_very_long_ids_survive(write, held, first, second, ndcg, mrr):
    recs = write("recs", f"u1,{first},0.9,1 u1,{second},0.8,2")
    table = nr.evaluate(recs, test=write("test", f"u1,{held},5,10"), k=2)
    check(table, NDCG=ndcg, MRR=mrr)
    assert not told(table.notes, "repeated")
    done = noverec("rerank", recs, "--items", write("items", f"{held},A"), "--diversity", 0)
    assert [line.split(",")[1] for line in done.stdout.splitlines()[1:]] == [first, second]


TEST = f"{LOG}\nu1,crème,5,10\n"


@pytest.mark.parametrize(
    "content",
    [
        TEST.replace("\n", "\r\n").encode("utf-8-sig"),
        TEST.encode("latin-1"),
        *(TEST.replace(",", separator).encode() for separator in [";", "\t", "::"]),
        TEST.partition("\n")[2].encode(),
    ],
)
def test_encodings_separators_and_headers(write, tmp_path, content):
    (tmp_path / "test.csv").write_bytes(content)
    recs = write("recs", "u1,pain,0.9,1 u1,crème,0.8,2")
    check(nr.evaluate(recs, test=tmp_path / "test.csv", k=2), NDCG=0.63093, MRR=0.5)


def test_timestamps_seconds_apart_keep_their_order(write):
    data = nr.read(write("ratings", "u1,a,5,1700000050 u1,b,5,1700000010 u1,c,5,1700000030"))
    split = split_last(data, validation=False)
    assert split.test.to_frame().to_numpy().tolist() == [["u1", "a", 5, 1700000050]]
    assert split.train.to_frame()[["item_id", "timestamp"]].to_csv(index=False, header=False).split() == [
        "b,1700000010",
        "c,1700000030",
    ]


def test_tied_timestamps_are_not_broken_by_item_id(write):
    def held(rows, **options):
        return split_last(nr.read(write("ratings", " ".join(rows))), **options).test.to_frame()["item_id"].item()

    rows = "u1,5,5,100 u1,9,5,200 u1,1,5,200 u1,4,5,200".split()
    assert len({held(order) for order in permutations(rows)}) == 1
    assert {held(rows, seed=seed) for seed in range(15)} == {9, 1, 4}
    assert held(rows, ties="file") == 4


def test_users_with_one_or_two_interactions(write):
    ratings = write("ratings", "u1,a,4,1 u2,a,3,2 u2,b,5,3 u3,a,2,4 u3,b,4,5 u3,c,1,6")
    with collect_notes() as notes:
        split = split_last(nr.read(ratings), validation=False)
    assert pairs(split.test) == [("u2", "b"), ("u3", "c")] and told(notes, "1 user with a single interaction")
    together = pd.concat([split.train.to_frame(), split.test.to_frame()]).sort_values("timestamp")
    assert together.to_numpy().tolist() == pd.read_csv(ratings).to_numpy().tolist()


def test_a_split_by_date_does_not_leak_and_serves_cold_users(write):
    data = nr.read(write("ratings", "u1,a,5,10 u2,a,5,15 u1,b,5,20 u2,c,5,50 u3,z,5,60 u4,z,5,70 u1,z,5,80"))
    split = split_time(data, cut=50, validation=False)
    assert sorted(split.train.timestamps) == [10, 15, 20] and sorted(split.test.timestamps) == [50, 60, 70, 80]
    assert dict(zip(data.item_ids, split.train.popularity, strict=True)) == {"a": 2, "b": 1, "c": 0, "z": 0}
    with collect_notes() as notes:
        lists = recommend(Popularity().fit(split.train), split.train)
    assert lists.to_frame().groupby("user_id")["item_id"].sum().to_dict() == {"u2": "b", "u3": "ab", "u4": "ab"}
    assert told(notes, "2 users without a history")
    table = nr.evaluate(lists, test=split.test, train=split.train)
    check(table, NoveltyPop=(0.5 + 0.25 + 0.25) / 3)
    assert table.per_user["NDCG@10"].tolist() == [0] * 4


def test_seen_items_stay_out_even_when_the_list_runs_short(write):
    train = nr.read(write("train", "u1,a,5,1 u1,b,5,2 u2,a,5,3 u2,b,5,4 u2,c,5,5"))
    with collect_notes() as notes:
        lists = recommend(Popularity().fit(train), train, k=3).to_frame()
    assert lists.to_numpy().tolist() == [["u1", "c", 0.5, 1]] and told(notes, "2 short lists")
    assert told(nr.evaluate(write("recs", "u1,c,3,1 u1,a,2,2 u2,b,1,1"), train=train).notes, "2 seen items")


def test_reranking_ignores_the_scale_and_sign_of_scores(write):
    recs = pd.read_csv(write("recs", "u1,a,0.9,1 u1,b,0.8,2 u1,c,0.6,3 u1,d,0.1,4"))
    items, train = write("items", "a,A b,A c,B d,C"), write("train", "u2,a,5,1")

    def orders(scales, **options):
        return {"".join(nr.rerank(recs.assign(score=s), items, train, k=3, **options)["item_id"]) for s in scales}

    scales = [recs["score"], recs["score"] * 1000, recs["score"] * 0.001, recs["score"] - 5]
    assert orders(scales, diversity=0.3) == {"acb"} and orders(scales, diversity=0) == {"abc"}
    for method in ["mmr", "xquad", "dpp"]:
        assert len(orders(scales, method=method)) == 1
        equal = nr.rerank(recs.assign(score=1.0), items, train, method=method, k=3)
        assert equal["item_id"].nunique() == 3 and equal["score"].notna().all()


@pytest.mark.parametrize("score", ["NaN", ""])
@pytest.mark.parametrize("job", ["evaluate", "rerank", "blend"])
def test_a_nan_score_is_an_error_that_names_the_row(write, tmp_path, score, job):
    recs, out = write("recs", f"u1,a,0.9,1 u1,b,{score},2 u1,c,0.4,3"), tmp_path / "out.csv"
    options = {
        "evaluate": ["--test", write("test", "u1,a,5,1"), "--per-user", out],
        "rerank": ["--items", write("items", "a,A b,B"), "--out", out],
        "blend": [write("second", "u1,a,1,1"), "--out", out],
    }
    done = noverec(job, recs, *options[job])
    assert done.exit_code == 2 and not done.stdout and not out.exists()
    assert "recs.csv, line 3 (user u1, item b), column 'score'" in done.stderr


def test_dpp_fills_the_list_when_its_kernel_is_singular(write):
    recs = write("recs", "u1,a,0.9,1 u1,b,0.8,2 u1,c,0.7,3 u1,d,0.6,4 u1,e,0.5,5")
    items = write("items", "a,A b,A c,B d,B e,A")
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert "".join(nr.rerank(recs, items, method="dpp", k=4)["item_id"]) == "acbd"
        assert "".join(nr.rerank(recs, items, method="dpp", k=9)["item_id"]) == "acbde"


def test_a_blend_of_lists_with_different_scales_items_and_users(write):
    first = write("first", "u1,a,900,1 u1,b,700,2 u1,c,100,3 u2,c,40,1 u2,a,30,2")
    second = write("second", "u1,b,0.9,1 u1,d,0.6,2 u1,a,0.1,3")
    expected = "u1,b,0.875,1 u1,a,0.5,2 u1,d,0.3125,3 u1,c,0.0,4 u2,c,0.5,1 u2,a,0.0,2"
    assert noverec("blend", first, second).stdout.split() == [LISTS, *expected.split()]


MANY_USERS = """
import resource, sys
import numpy as np, pandas as pd, noverec_nb as nr
users, places = np.repeat(np.arange(100_000), 10), np.tile(np.arange(10), 100_000)
recs = pd.DataFrame({"user_id": users, "item_id": 10 * (users % 2000) + places, "rank": places + 1})
recs["score"] = 11 - recs["rank"]
test = recs.loc[places == users % 10, ["user_id", "item_id"]]
items = pd.DataFrame({"item_id": range(20_000), "genres": [f"G{item % 5}" for item in range(20_000)]})
metrics = "NDCG,Precision,Recall,MRR,HitRate,Coverage,ILD,InterUserDiversity"
print(nr.evaluate(recs, test=test, items=items, metrics=metrics).to_json())
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


@pytest.mark.skipif(os.name == "nt", reason="measures memory with the resource module")
def test_many_users_do_not_need_a_users_by_users_table():
    table, peak = subprocess.check_output([sys.executable, "-c", MANY_USERS], text=True).splitlines()
    table = pd.DataFrame(json.loads(table))
    check(table, NDCG=0.454356, Precision=0.1, Recall=1, MRR=0.292897, HitRate=1, Coverage=1, ILD=0.888889)
    check(table, InterUserDiversity=0.99951)
    assert int(peak) < 2e9


SEEDED = """
import pandas as pd, noverec_nb as nr
from noverec_nb.data.splits import split_random
from noverec_nb.scorers.recommend import Popularity, recommend
# A set's order depends on PYTHONHASHSEED, and so does the order of these rows.
rows = {(f"user {user}", f"item {(6 * user + at) % 12}") for user in range(30) for at in range(6)}
items = pd.DataFrame({"item_id": [f"item {item}" for item in range(12)], "genres": list("ABC") * 4})
data = nr.read(pd.DataFrame(list(rows), columns=["user_id", "item_id"]), items)
split = split_random(data, seed=1)
assert not split.test.to_frame().equals(split_random(data, seed=2).test.to_frame())
candidates = recommend(Popularity().fit(split.train), split.train, k=8)
lists = nr.rerank(candidates, train=split.train, k=3)
scores = nr.evaluate(lists, test=split.test, train=split.train, k=3)
tuning = nr.tune(candidates, validation=split.validation, train=split.train, k=3, seed=1)
parts = [part.to_frame() for part in [split.train, split.validation, split.test]]
for table in [*parts, lists, scores, tuning.lists, tuning.metrics, tuning.trials]:
    print(table.to_csv())
print(tuning.chosen)
"""


def test_the_same_seed_gives_the_same_files():
    first, second = (
        subprocess.check_output([sys.executable, "-c", SEEDED], env={**os.environ, "PYTHONHASHSEED": hashes})
        for hashes in ["1", "2"]
    )
    assert first == second and b"NDCG@3" in first and b"'diversity'" in first

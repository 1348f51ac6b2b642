"""Rules hold under every re-ranker that takes them, in a run, in tuning and in serving."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import noverec_nb as nr
from noverec_nb.core.messages import collect_notes
from noverec_nb.rerank.names import RERANKERS

REFUSING = {
    *("bayes", "bounded", "swap", "threshold", "cover-tree", "trust-region"),
    *("ranking-threshold", "max-flow", "random-replacement"),
}


def shelf(seed, n_users=30, n_items=40):
    """Candidates of many lengths, a training log, and items with brands, two-valued genres and flags."""
    rng = np.random.default_rng(seed)
    items = pd.DataFrame(
        {
            "item_id": range(n_items),
            "genres": ["|".join(rng.choice(list("ABCDEF"), 2)) for _ in range(n_items)],
            "brand": rng.choice(["w", "x", "y", "z", None], n_items, p=[0.4, 0.3, 0.15, 0.1, 0.05]),
            "is_new": rng.random(n_items) < 0.25,
        }
    )
    offered, seen = [], []
    for user in range(n_users):
        order = rng.permutation(n_items)
        offered += [(user, item, rng.random()) for item in order[: rng.integers(1, 16)]]
        seen += [(user, item, rng.integers(1, 6)) for item in order[-8:]]
    train = pd.DataFrame(seen, columns=["user_id", "item_id", "rating"])
    return pd.DataFrame(offered, columns=["user_id", "item_id", "score"]), items, train


def assert_kept(lists, items, rules, by=("user_id",)):
    rows, by = lists.merge(items, on="item_id", how="left"), list(by)
    assert len(rows) and not rows["item_id"].isin(rules.exclude).any()
    assert not rows.duplicated([*by, "item_id"]).any()
    for column, most in rules.at_most.items():
        values = rows.assign(value=rows[column].str.split("|").map(set, na_action="ignore")).explode("value")
        assert values.groupby([*by, "value"]).size().max() <= most
    for item, rank in rules.pin.items():
        lengths = rows.groupby(by)["rank"].transform("size")
        assert (rows["rank"] == np.minimum(rank, lengths))[rows["item_id"] == item].all()


@pytest.mark.parametrize("method", sorted(RERANKERS.keys() - REFUSING))
def test_no_list_breaks_a_limit_or_an_exclusion(method):
    for seed in range(3):
        candidates, items, train = shelf(seed)
        rules = nr.Rules(range(0, 40, 7), {"brand": 1 + seed, "genres": 3}, {"is_new": seed}, {1: 1 + 2 * seed})
        lists = nr.rerank(candidates, items, train, method=method, diversity=0.7, k=6, rules=rules)
        assert_kept(lists, items, rules)
        has_it = set(train["user_id"][train["item_id"] == 1])
        assert set(lists["user_id"][lists["item_id"] == 1]) == set(range(30)) - has_it


@pytest.mark.parametrize("method", sorted(REFUSING))
def test_the_others_refuse_limits_by_name_and_keep_exclusions(method):
    candidates, items, train = shelf(0)
    with pytest.raises(nr.InputError, match=f"{RERANKERS[method].__name__} cannot keep the rules"):
        nr.rerank(candidates, items, train, method=method, rules=nr.Rules(at_most={"brand": 2}))
    excluded = nr.rerank(candidates, items, train, method=method, rules=nr.Rules(exclude=[3, 4]))
    assert excluded.equals(nr.rerank(candidates[~candidates["item_id"].isin([3, 4])], items, train, method=method))


def test_a_wrapped_method_that_cannot_keep_limits_is_named():
    candidates, items, train = shelf(0)
    with pytest.raises(nr.InputError, match="Swap cannot keep"):
        nr.rerank(candidates, items, train, method="personal:method=swap", rules=nr.Rules(pin={1: 1}))


@given(st.integers(0, 1000), st.integers(1, 2), st.integers(1, 3), st.sampled_from([0, 0.5, 1]))
def test_one_quota_is_met_as_far_as_any_list_could(seed, most, least, diversity):
    """Against a search of all the subsets of each user's flagged candidates."""
    candidates, items, _ = shelf(seed, n_users=8)
    rules = nr.Rules(at_most={"brand": most}, at_least={"is_new": least})
    lists = nr.rerank(candidates, items, diversity=diversity, k=4, rules=rules).merge(items)
    for user, own in candidates.merge(items).groupby("user_id"):
        brands = own["brand"][own["is_new"]].tolist()
        fitting = [
            size
            for size in range(least + 1)
            for chosen in combinations(brands, size)
            if all(chosen.count(brand) <= most for brand in chosen if isinstance(brand, str))
        ]
        assert min(lists["is_new"][lists["user_id"] == user].sum(), least) == max(fitting)


@pytest.mark.parametrize("method", ["mmr", "dpp", "xquad"])
def test_rules_that_bind_nowhere_change_nothing(method):
    candidates, items, train = shelf(1)
    loose = nr.rerank(candidates, items, train, method=method, rules=nr.Rules(at_most={"brand": 10}))
    assert loose.equals(nr.rerank(candidates, items, train, method=method))


def test_what_cannot_be_met_is_counted():
    candidates = pd.DataFrame({"user_id": [1, 1, 1, 2, 2], "item_id": list("abcab"), "score": [3, 2, 1, 2, 1]})
    items = pd.DataFrame({"item_id": list("abcd"), "brand": list("XXYX"), "new": [0, 0, 1, 0], "genres": "G"})
    rules = nr.Rules(at_most={"brand": 1}, at_least={"new": 1}, pin={"a": 1, "d": 2})
    with collect_notes() as notes:
        assert "".join(nr.rerank(candidates, items, k=3, rules=rules)["item_id"]) == "ac" + "a"
    for words in ["2 short lists", "1 list could not meet `at_least`", "Pinning 'd' would go over"]:
        assert any(words in text for text in notes), notes


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"at_most": {"colour": 1}}, "'colour', which the items table lacks. The items have: genres, brand, is_new"),
        ({"at_most": {"brand": 1.5}}, "whole number"),
        ({"at_most": 2}, "Pass a mapping"),
        ({"at_least": {"brand": 1}}, "needs flags"),
        ({"at_least": {"is_new": 11}}, "a list has 10 items"),
        ({"pin": {1: 0}}, "1 or more"),
        ({"pin": {1: 1, 2: 1}}, "same rank"),
        ({"atmost": {}}, "Choose one of: exclude, at_most"),
        ({"exclude": "missing.csv"}, "does not exist"),
    ],
)
def test_bad_rules_are_named(rules, words):
    candidates, items, _ = shelf(0)
    with pytest.raises(nr.InputError, match=words):
        nr.rerank(candidates, items, rules=rules)


@pytest.fixture(scope="module")
def ruled(shop):
    log, items = shop
    items = items.assign(brand=(items["item_id"] // 10).astype("str"), is_new=items["item_id"] % 40 == 7)
    rules = nr.Rules(range(20, 400, 9), {"brand": 2}, {"is_new": 1}, {3: 2})
    return nr.run(log, items, rules=rules), items, rules


def test_every_system_of_a_run_keeps_the_rules(ruled):
    result, items, rules = ruled
    by = ["system", "user_id", "timestamp"]
    assert_kept(result.lists, items, rules, by)
    per_list = result.lists.merge(items).groupby(by)["is_new"].agg(["any", "size"])
    assert per_list["any"].all() and (per_list["size"] == 10).all()


def test_the_cost_of_the_rules_is_that_against_a_run_without_them(ruled, shop):
    _, items, rules = ruled
    options = {"model": "itemknn", "split": "last"}
    result, free = nr.run(shop[0], items, rules=rules, **options), nr.run(shop[0], items, **options)
    ndcg = [each.metrics.set_index(["system", "split"]).at[("accurate", "test"), "NDCG@10"] for each in [free, result]]
    assert result.rules_cost.loc["NDCG@10", ["without", "with"]].tolist() == pytest.approx(ndcg) and ndcg[1] < ndcg[0]
    shown = [f"{value:.4f}" if value < 0.1 else f"{value:.3f}" for value in ndcg[:2]]
    assert f"from {shown[0]} to {shown[1]}" in result.summary and free.rules_cost is None


def test_the_rules_hold_in_serving_after_saving(ruled, tmp_path):
    result, items, rules = ruled
    assert "What the rules cost" in result.save(tmp_path / "run").read_text()
    recommender = nr.Result.load(tmp_path / "run").recommender("rung-5")
    recommender = nr.Recommender.load(recommender.save(tmp_path / "model"))
    for lists in [recommender.recommend(), recommender.recommend(["u1", "nobody"]), recommender.recommend(history=[9])]:
        assert_kept(lists.drop(columns="title"), items, rules)
        assert (lists.groupby("user_id").size() == 10).all()
        assert lists.merge(items, on="item_id").groupby("user_id")["is_new"].any().all()
        assert (lists["item_id"] == 3).any()

    sold_out = recommender.recommend("u1")["item_id"].astype("str").tolist()
    assert 3 in recommender.recommend("u1")["item_id"].tolist()
    assert not recommender.recommend("u1", exclude=sold_out)["item_id"].astype("str").isin(sold_out).any()
    why = recommender.recommend("u1", explain=True)
    assert why["reason"][1] == "Pinned."
    np.testing.assert_allclose(why.filter(like="share_").sum(axis=1), why["score"])

    alike = recommender.similar(100, exclude=[101]).assign(user_id=0).drop(columns="title")
    assert_kept(alike, items, nr.Rules([*rules.exclude, 100, 101], rules.at_most))

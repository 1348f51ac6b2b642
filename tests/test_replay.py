"""The replay: nothing looks ahead, and its tables follow from the log by pandas alone."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import noverec_nb as nr
from noverec_nb.core.requests import requests_of
from noverec_nb.data.replay import Replay
from noverec_nb.metrics.names import METRICS, get_metrics
from noverec_nb.pipeline.sources import Signals
from noverec_nb.scorers.recommend import Popularity, recommend
from noverec_nb.scorers.trending import Trending

START = 1_700_000_000
REQUEST = ["user_id", "timestamp"]


@pytest.fixture(scope="module")
def visits():
    """Users join over time and come back for visits with baskets and repeats. New items keep appearing."""
    rng, rows = np.random.default_rng(0), []
    for user in range(160):
        time, taste = START + int(rng.integers(40 * 86_400)), rng.integers(6)
        for _ in range(rng.integers(1, 14)):
            time += int(rng.choice([40, 900, 2 * 86_400]))
            ages = 60 + 3 * (time - START) // 86_400 - np.arange(260)
            chances = (ages >= 0) / (np.abs(ages) + 8) * np.where(np.arange(260) % 6 == taste, 6, 1)
            rows += [
                (f"u{user}", item, time) for item in rng.choice(260, rng.integers(1, 4), p=chances / chances.sum())
            ]
    items = pd.DataFrame({"item_id": range(260), "genres": [f"G{item % 6}|H{item % 5}" for item in range(260)]})
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"]), items


@pytest.fixture(scope="module")
def replayed(visits):
    return nr.run(*visits, budget=0.3, refresh="live")


def edges(log):
    times = np.sort(log["timestamp"])
    return times[[len(times) * tenth // 10 for tenth in range(4, 10)]]


def on_test(result):
    return result.metrics.query("split == 'test'").set_index("system").drop(columns="split")


def ndcg_by_request(result):
    targets = result.heldout.query("split == 'test'")
    ideal = targets.groupby(REQUEST).size().map(lambda n: (1 / np.log2(np.arange(min(n, 10)) + 2)).sum())
    hits = result.lists.merge(targets).assign(gain=lambda rows: 1 / np.log2(rows["rank"] + 1))
    found = hits.pivot_table(index=REQUEST, columns="system", values="gain", aggfunc="sum")
    return found.reindex(ideal.index).fillna(0).div(ideal, axis=0)


@pytest.mark.parametrize("refresh", ["live", "1d"])
@pytest.mark.parametrize("with_items, share", [(True, 0.65), (False, 0.85)])
def test_changing_later_items_changes_no_earlier_list(visits, replayed, with_items, share, refresh):
    log, items = visits[0], visits[1] if with_items else None
    moment = np.sort(log["timestamp"])[int(share * len(log))]
    later = log["timestamp"] >= moment
    other = log.assign(item_id=log["item_id"].mask(later, np.random.default_rng(1).integers(300, size=len(log))))
    first = replayed if with_items and refresh == "live" else nr.run(log, items, budget=0.3, refresh=refresh)
    second = nr.run(other, items, budget=0.3, refresh=refresh)

    def before(result):
        lists = result.lists.query("system != 'discovery' and timestamp < @moment", local_dict={"moment": moment})
        return lists.reset_index(drop=True)

    assert len(before(first)) > 1000 and not first.lists.equals(second.lists)
    pd.testing.assert_frame_equal(before(first), before(second), rtol=1e-5)
    pd.testing.assert_frame_equal(first.trials, second.trials, atol=1e-6)  # Sums in float32 over other catalogues
    assert first.info["ladder"]["rungs"] == second.info["ladder"]["rungs"]


def test_a_rung_makes_the_same_earlier_lists_too(visits):
    """With all of the accuracy to spend, both climbs end on the top rung."""
    log, moment = visits[0], edges(visits[0])[3] + 3600
    other = log.assign(item_id=log["item_id"].where(log["timestamp"] < moment, 259 - log["item_id"]))
    first, second = (nr.run(each, budget=1, requests=60) for each in [log, other])
    assert first.chosen == second.chosen and first.chosen["diversity"] > 0
    early = [each.lists[each.lists["timestamp"] < moment].reset_index(drop=True) for each in [first, second]]
    pd.testing.assert_frame_equal(*early, rtol=1e-5)


def test_the_targets_are_the_first_rows_of_requests_with_a_history(visits, replayed):
    log, starts = visits[0], edges(visits[0])
    firsts = log.sort_values("timestamp").drop_duplicates(["user_id", "item_id"])
    returning = firsts[firsts["timestamp"] > firsts.groupby("user_id")["timestamp"].transform("min")]
    expected = returning[returning["timestamp"] >= starts[0]]
    expected = expected.assign(split=np.where(expected["timestamp"] < starts[2], "validation", "test"))
    assert len(firsts) < len(log) == len(replayed.data.events)
    assert {*replayed.heldout.itertuples(index=False, name=None)} == {
        *expected[list(replayed.heldout)].itertuples(index=False, name=None)
    }


def test_a_list_holds_only_unseen_items_that_have_an_earlier_row(visits, replayed):
    log, lists = visits[0], replayed.lists
    debuts = log.groupby("item_id")["timestamp"].min()
    assert (lists["item_id"].map(debuts) < lists["timestamp"]).all()
    own = lists.merge(log, on=["user_id", "item_id"], suffixes=("", "_taken"))
    assert len(own) and (own["timestamp_taken"] >= own["timestamp"]).all()
    starts = edges(log)
    window_start = starts[np.searchsorted(starts, lists["timestamp"], side="right") - 1]
    newer_than_the_fit = lists[lists["item_id"].map(debuts) >= window_start]
    assert {"accurate", "trending"} <= set(newer_than_the_fit["system"])


@pytest.mark.parametrize("system", ["popular", "trending"])
def test_the_counters_follow_the_log(visits, replayed, system):
    log = visits[0].sort_values("timestamp")
    log["clock"] = np.searchsorted(log["timestamp"], log["timestamp"])
    firsts = log.drop_duplicates(["user_id", "item_id"])
    share = {"popularity": np.inf, "trend": 0.005, "slow-trend": 0.05}[
        replayed.info["systems"][system]["source"]["signal"]
    ]
    for (user, time), listed in list(replayed.lists[replayed.lists["system"] == system].groupby(REQUEST))[::25]:
        earlier = firsts[firsts["timestamp"] < time]
        counts = np.exp2((earlier["clock"] - len(log)) / (share * len(log))).groupby(earlier["item_id"]).sum()
        unseen = (counts / counts.max()).drop(earlier["item_id"][earlier["user_id"] == user])
        np.testing.assert_allclose(listed["score"], unseen.nlargest(10), rtol=1e-5)
        np.testing.assert_allclose(listed["score"], unseen[listed["item_id"]], rtol=1e-5)


def test_accuracy_is_a_mean_over_users_of_means_over_requests(replayed):
    by_user = ndcg_by_request(replayed).groupby("user_id").mean()
    pd.testing.assert_series_equal(by_user.mean(), on_test(replayed)["NDCG@10"].sort_index(), check_names=False)
    row = replayed.comparisons.query("system == 'accurate' and reference == 'trending'").iloc[0]
    expected = stats.ttest_rel(by_user["accurate"], by_user["trending"]).confidence_interval()
    assert [row["low"], row["high"]] == pytest.approx(list(expected))
    validation = replayed.metrics.query("split == 'validation'").set_index("system")["NDCG@10"]
    assert replayed.roles.baseline == validation[["popular", "trending", "also-chosen", "itemknn"]].idxmax()


def test_results_by_window_and_situation(visits, replayed):
    log, ndcg = visits[0], ndcg_by_request(replayed)["accurate"]
    requests = log[REQUEST].drop_duplicates().sort_values("timestamp")
    pauses = requests.groupby("user_id")["timestamp"].diff().set_axis(pd.MultiIndex.from_frame(requests))
    windows = np.searchsorted(edges(log), ndcg.index.get_level_values("timestamp"), side="right")
    groups = replayed.groups.query("system == 'accurate'").set_index("group")
    for labels in [np.where(pauses[ndcg.index] > 1800, "new visit", "same visit"), [f"window {n}" for n in windows]]:
        for label, values in ndcg.groupby(np.asarray(labels)):
            expected = [values.groupby("user_id").mean().mean(), len(values)]
            assert groups.loc[label, ["NDCG@10", "requests"]].tolist() == pytest.approx(expected)
    strangers = replayed.groups.query("group == 'no history'")
    assert strangers["NDCG@10"].nunique() == 1 and strangers["NDCG@10"].iloc[0] > 0
    assert (strangers["requests"] == (pauses.isna() & (requests["timestamp"].to_numpy() >= edges(log)[2])).sum()).all()


def test_novelty_counts_to_the_end_of_the_window_and_coverage_pools_the_split(visits, replayed):
    firsts = visits[0].sort_values("timestamp").drop_duplicates(["user_id", "item_id"])
    lists, ends = replayed.lists.query("system == 'accurate'"), np.append(edges(visits[0]), np.inf)
    novelty = []
    for end, rows in lists.groupby(ends[np.searchsorted(ends, lists["timestamp"], side="right")]):
        counts = firsts["item_id"][firsts["timestamp"] < end].value_counts()
        novelty.append(rows.assign(novelty=1 - rows["item_id"].map(counts) / counts.max()))
    expected = pd.concat(novelty).groupby(REQUEST)["novelty"].mean().groupby("user_id").mean().mean()
    found = on_test(replayed).loc["accurate", ["NoveltyPop@10", "Coverage@10"]]
    assert found.tolist() == pytest.approx([expected, lists["item_id"].nunique() / 260])


def test_a_runs_own_lists_give_its_accuracy_in_evaluate(replayed):
    table = nr.evaluate(replayed.lists, replayed.heldout.query("split == 'test'"), metrics="NDCG,MRR,Recall")
    pd.testing.assert_frame_equal(pd.DataFrame(table), on_test(replayed).loc[table.index, table.columns])


def test_rerank_and_blend_keep_requests_apart(visits, replayed):
    first, second = (replayed.lists.query(f"system == '{name}'") for name in ["accurate", "itemknn"])
    as_users = [rows.assign(user_id=rows["user_id"] + "@" + rows["timestamp"].astype(str)) for rows in [first, second]]
    as_users = [rows.drop(columns="timestamp") for rows in as_users]
    for timed, plain in [
        (nr.rerank(first, visits[1], diversity=0.6, k=4), nr.rerank(as_users[0], visits[1], diversity=0.6, k=4)),
        (nr.blend([first, second], k=4), nr.blend(as_users, k=4)),
    ]:
        lists = timed.groupby(timed["user_id"] + "@" + timed["timestamp"].astype(str))["item_id"].agg(list)
        assert lists.to_dict() == plain.groupby("user_id")["item_id"].agg(list).to_dict()


def test_times_on_lists_that_match_no_target():
    test = pd.DataFrame({"user_id": [1, 1], "item_id": ["a", "b"], "timestamp": [50, 60]})
    made_at = pd.DataFrame({"user_id": 1, "item_id": ["a", "x"], "rank": [1, 2], "timestamp": 7})
    assert nr.evaluate(made_at, test, metrics="Recall").iloc[0, 0] == 0.5
    with pytest.raises(nr.InputError, match="several timestamps"):
        nr.evaluate(made_at.assign(timestamp=[7, 8]), test)


def test_tune_keeps_a_users_requests_in_one_half(visits, replayed):
    train = visits[0][visits[0]["timestamp"] < edges(visits[0])[2]]
    candidates, targets = replayed.lists.query("system == 'accurate'"), replayed.heldout.query("split == 'test'")
    tuning = nr.tune(candidates, targets, train, visits[1], k=3, budget=0.5)
    assert (tuning.heldout.groupby("user_id")["split"].nunique() == 1).all() and len(tuning.heldout) == len(targets)
    assert (tuning.lists.groupby(REQUEST).size() == 3).all()
    assert len(tuning.lists.merge(candidates, on=[*REQUEST, "item_id"])) == 3 * len(candidates) / 10


def test_a_window_serves_few_requests_of_one_user_and_few_in_all():
    times = np.arange(6000)
    data = nr.read(pd.DataFrame({"user_id": np.where(times % 2, 0, times % 100), "item_id": times, "timestamp": times}))
    assert Replay(data).requests.groupby(["window", "user"]).size().max() == 16
    drawn, other_seed = Replay(data, most=40).requests, Replay(data, most=40, seed=1).requests
    assert drawn.groupby("window").size().tolist() == [40] * 6 and set(drawn["time"]) != set(other_seed["time"])


def test_a_cut_leaves_a_third_of_the_earlier_rows_to_validation():
    data = nr.read(pd.DataFrame({"user_id": 1, "item_id": range(100), "timestamp": range(100)}))
    assert Replay(data, cut=60).starts.tolist() == [40, 50, 60, 70, 80, 90]
    assert Replay(data, cut=35.5).starts.tolist() == [24, 30, 36, 52, 68, 84]


@pytest.mark.parametrize(
    "times, expected",
    [
        *((lambda t, unit=unit: t * unit, {"new visit", "same visit"}) for unit in [1, 10**3, 10**6, 10**9]),
        (lambda t: pd.to_datetime(t, unit="s").dt.strftime("%Y%m%d").astype(int), {"new visit"}),
        (lambda t: t.rank(method="dense"), {""}),
    ],
    ids=["s", "ms", "us", "ns", "yyyymmdd", "steps"],
)
def test_visits_need_a_known_unit(visits, times, expected):
    def counted(log):
        return Counter(
            name for fold in Replay(nr.read(log)).folds("test") for name in fold.asked.situations(fold.users)
        )

    found = counted(visits[0].assign(timestamp=times(visits[0]["timestamp"])))
    assert set(found) == expected and (len(expected) == 1 or found == counted(visits[0]))


@pytest.mark.parametrize("flaw", ["no times", "two times", "nobody returns"])
def test_a_log_that_cannot_be_replayed_is_split_at_random(visits, flaw):
    log = visits[0]
    flawed = {
        "no times": log.drop(columns="timestamp"),
        "two times": log.assign(timestamp=np.arange(len(log)) % 2),
        "nobody returns": log.assign(timestamp=log.groupby("user_id")["timestamp"].transform("min")),
    }[flaw]
    result = nr.run(flawed)
    assert "Split at random: 10%" in result.info["data"]["protocol"] and any(
        "at random" in note for note in result.notes
    )
    with pytest.raises(nr.InputError, match="random"):
        nr.run(flawed, split="replay")


def test_a_log_of_nothing_but_repeats_is_named():
    step = np.arange(600)
    with pytest.raises(nr.InputError, match="new to them"):
        nr.run(pd.DataFrame({"user_id": step % 30, "item_id": step % 90, "timestamp": step}))


def test_minimum_counts_are_said_to_look_ahead(visits, replayed):
    assert "look ahead" in nr.run(*visits, min_item=3, requests=40).summary and "look ahead" not in replayed.summary


def test_a_model_is_fitted_before_each_window_and_scores_each_request_once(visits, monkeypatch):
    fits, scored, pooled = [], [], []

    class Spy(Popularity):
        def fit(self, data):
            fits.append(len(data.events))
            self.known = data.activity > 0
            return super().fit(data)

        def score(self, histories):
            assert self.known[histories.users[histories.users >= 0]].all()
            scored.extend(histories.users)
            return super().score(histories)

    pool = Signals.pool
    monkeypatch.setattr(Signals, "pool", lambda self, block: pooled.extend(block.users) or pool(self, block))
    result = nr.run(*visits, signals={"spy": Spy()}, refresh="live")
    assert fits == [(visits[0]["timestamp"] < edge).sum() for edge in edges(visits[0])]
    requests = len(result.heldout[REQUEST].drop_duplicates())
    examples = 3  # The report's, which are scored again to be explained
    assert len(scored) == requests + examples and len(pooled) == 2 * requests + examples and -1 in scored


def test_serving_knows_the_situation(replayed, visits):
    recommender = replayed.recommender("accurate")
    new, same = (recommender.recommend(visit=visit) for visit in ["new", "same"])
    assert not new["item_id"].equals(same["item_id"])
    last_rows = visits[0].groupby("user_id")["timestamp"].max()
    still_here = new["user_id"].map(last_rows > last_rows.max() - 1800).astype(bool)
    assert still_here.any() and not still_here.all()
    assert recommender.recommend()["item_id"].equals(same["item_id"].where(still_here, new["item_id"]))
    with pytest.raises(nr.InputError, match="new, same"):
        recommender.recommend(visit="old")


# Two need providers, one needs repeats, and the groups of GroupGap are fifths of whoever asks.
@pytest.mark.parametrize("name", sorted(set(METRICS) - {"ProviderDisparity", "ProviderGini", "RepeatNDCG", "GroupGap"}))
def test_a_request_is_measured_as_the_user_whose_history_it_has(shop, name):
    log, items = shop
    data = nr.read(log, items.assign(price=items.index % 7, maker=items.index // 3), value="price", providers="maker")
    train, test = data.take(data.timestamps < 1500), data.take(data.timestamps >= 1500)
    users = np.array([7, 7, 7, 120, 3, 3])
    lists, asked = recommend(Trending().fit(train), train, users=users), requests_of(train, users)
    of_requests, targets = recommend(Trending().fit(train), asked), requests_of(test, users).past
    (metric,) = get_metrics([name])
    if hasattr(metric, "earlier"):
        metric = replace(metric, earlier=[recommend(Popularity().fit(train), train)])
    expected = metric(lists, train, test)
    assert not np.isnan(expected).all()
    np.testing.assert_allclose(metric(of_requests, asked, targets), expected)

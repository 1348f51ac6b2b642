"""The main run: its figures, its honesty, and the ways to use its result."""

import inspect
from dataclasses import replace

import numba
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import noverec_nb as nr
from noverec_nb.core.interfaces import Metric
from noverec_nb.data import folds
from noverec_nb.data.splits import split_last
from noverec_nb.experiment.options import Options
from noverec_nb.experiment.statistics import verdict
from noverec_nb.pipeline.components import Components
from noverec_nb.rerank.mmr import MMR
from noverec_nb.rerank.names import RERANKERS
from noverec_nb.scorers.neighbours import ItemKNN
from noverec_nb.scorers.recommend import Popularity, recommend
from noverec_nb.serve.recommender import Recommender
from noverec_nb.store.runs import write_run

PAPER = ["NDCG@10", "Precision@10", "Recall@10", "NoveltyPop@10", "ILD@10", "Coverage@10"]


def on(result, split):
    return result.metrics[result.metrics["split"] == split].set_index("system").drop(columns="split")


def test_the_paper_preset_gives_the_published_figures(real_data):
    result = nr.run(real_data("ml-100k"), preset="paper")
    validation, test = on(result, "validation"), on(result, "test")
    assert validation.loc["itemknn", PAPER].round(4).tolist() == [0.0712, 0.0142, 0.1421, 0.4682, 0.7313, 0.1397]
    assert test.loc["mmr-balanced", PAPER].round(4).tolist() == [0.0547, 0.0106, 0.1060, 0.4685, 0.7464, 0.1385]
    assert round(test.loc["itemknn", "NDCG@10"], 4) == 0.0535
    gain = validation.loc["hybrid-after"] - validation.loc["hybrid-standard"]
    assert abs(gain["NDCG@10"]) <= 0.002 and gain["NoveltyPop@10"] > 0 and gain["Coverage@10"] > 0


@pytest.fixture(scope="module")
def last_run(shop):
    return nr.run(*shop, split="last")


def choices(result):
    """All that was settled before the test."""
    systems = {name: saved for name, saved in result.info["systems"].items() if name != result.roles.chosen}
    return systems, result.info["ladder"]["rungs"], result.roles, result.info["fallback"]


@pytest.mark.parametrize("with_items", [True, False])
def test_the_test_split_only_climbs_the_ladder(shop, with_items):
    log, items = shop[0].copy(), shop[1] if with_items else None
    last = log.groupby("user_id").tail(1).index
    log.loc[last, "timestamp"] += 10_000
    other = log.copy()
    unseen = log.groupby("user_id")["item_id"].agg(lambda seen: max(set(range(400)) - set(seen)))
    other.loc[last, "item_id"] = other.loc[last, "user_id"].map(unseen)
    first, second = nr.run(log, items, split="last"), nr.run(other, items, split="last")
    assert not on(first, "test").equals(on(second, "test"))
    assert choices(first) == choices(second)
    pd.testing.assert_frame_equal(first.trials, second.trials)


def test_neither_row_order_nor_threads_change_anything(shop, shop_run, monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 1)
    assert nr.run(*(table.sample(frac=1, random_state=1) for table in shop)) == shop_run


def test_the_seed_settles_ties(shop, last_run):
    assert not nr.run(*shop, split="last", seed=1).heldout.equals(last_run.heldout)


def test_the_tables_follow_from_the_lists(shop, last_run):
    """NDCG and its interval are recomputed from lists.csv and heldout.csv with pandas and SciPy alone."""
    test = last_run.heldout.query("split == 'test'")
    hits = last_run.lists.merge(test).assign(gain=lambda rows: 1 / np.log2(rows["rank"] + 1))
    ndcg = hits.pivot(index="user_id", columns="system", values="gain").reindex(test["user_id"]).fillna(0)
    pd.testing.assert_series_equal(ndcg.mean(), on(last_run, "test")["NDCG@10"].sort_index(), check_names=False)
    rows = last_run.comparisons.set_index(["system", "reference", "metric"]).sort_index()
    expected = stats.ttest_rel(ndcg["discovery"], ndcg["itemknn"]).confidence_interval()
    assert rows.loc[("discovery", "itemknn", "NDCG@10"), ["low", "high"]].tolist() == pytest.approx(list(expected))
    coverage = rows.loc["discovery", "itemknn", "Coverage@10"]
    listed = last_run.lists.groupby("system")["item_id"].nunique() / 400
    assert coverage["low"] < listed["discovery"] - listed["itemknn"] < coverage["high"]
    assert len(last_run.lists.merge(shop[0])) == len(hits)  # Nothing seen is listed.
    assert last_run.summary.startswith("These figures look ahead")


@pytest.mark.parametrize("options", [{"split": "last", "ties": "file"}, {"preset": "paper"}])
def test_the_saved_histories_are_in_the_order_that_the_run_used(shop, options, tmp_path):
    result = nr.run(*shop, **options)
    in_file_order = shop[0].groupby("user_id")["item_id"].agg(list)
    write_run(tmp_path, result)
    for data in [result.data, nr.Result.load(tmp_path).data]:
        assert data.to_frame().groupby("user_id")["item_id"].agg(list).to_dict() == in_file_order.to_dict()


@pytest.mark.parametrize("budget", [0, 0.3])
def test_discovery_is_the_last_rung_that_passed(shop, budget):
    result = nr.run(*shop, budget=budget)
    validation, test = (rows.reset_index() for _, rows in result.frontier.groupby("split", sort=False))
    assert len(test) > 5 and (validation["balance"].diff()[1:] > 0).all()
    chosen, words = result.info["ladder"]["chosen"], test["verdict"][1:].dropna().tolist()
    assert words[:chosen] == ["kept"] * chosen and "kept" not in words[chosen:] and len(words) <= chosen + 1
    assert (test["worst_loss"][1 : len(words) + 1] < budget).tolist() == [word == "kept" for word in words]
    assert (result.verdict, chosen > 0) == (("kept", True) if budget else ("undecided", False))
    assert on(result, "test").loc["discovery"].equals(test.loc[chosen, on(result, "test").columns].astype(float))
    goals = ["TailHits@10", "NoveltyPop@10", "ILD@10"]  # The reference covers this whole catalogue already.
    gain = on(result, "test").loc["discovery", goals] - on(result, "test").loc["accurate", goals]
    assert (gain > 0).all() if budget else (gain == 0).all()
    by_name = [result.recommender(name).recommend("u1") for name in [f"rung-{chosen}", "discovery", "rung-1"]]
    assert by_name[0].equals(by_name[1]) and not by_name[0].equals(by_name[2])


def test_a_goal_where_lower_is_better_is_lowered(shop):
    result = nr.run(*shop, goals="Miscalibration", methods="calibrated,bayes", signals="rp3beta", budget=0.2)
    (goal,) = result.info["options"]["goals"]
    assert on(result, "validation")[goal]["discovery"] < on(result, "validation")[goal]["accurate"]
    assert "weight:rp3beta" in result.trials


def test_the_tuning_sample_is_noted_and_the_test_uses_everyone(shop, monkeypatch):
    monkeypatch.setattr(folds, "SAMPLE", 100)
    result = nr.run(*shop, split="last")
    assert result.lists["user_id"].nunique() == 300 and any("sample of 100 users" in note for note in result.notes)


def test_a_cut_in_time_serves_cold_users_and_never_sees_the_future(shop):
    result = nr.run(*shop, split="time", cut=1800)
    log = shop[0]
    before = log[log["timestamp"] < 1800]
    assert len(result.heldout.query("split == 'test'")) == len(log) - len(before)
    assert any(note.startswith("On average, 0% of the training rows") for note in result.notes)
    popular = before["item_id"].value_counts().sort_index().nlargest(10).index.tolist()
    assert result.lists.query("user_id == 'u299'").groupby("system")["item_id"].agg(list).tolist() == [popular] * 11
    assert "have no history" in result.summary


def test_a_bare_log_with_several_held_out_items(shop):
    result = nr.run(shop[0][["user_id", "item_id"]], held=2)
    assert (result.heldout.groupby(["split", "user_id"]).size() == 2).all()
    assert not {"nextitem", "content"} & set(result.info["signals"])
    assert all(any(phrase in note for note in result.notes) for phrase in ["split at random", "co-occurrence"])
    assert result.metrics.notna().all(axis=None)


@pytest.mark.parametrize("k", [1, 3, 50])
@pytest.mark.parametrize("users", [1, 2, 5])
def test_tiny_logs_give_a_report(users, k, tmp_path):
    rows = [(user, (user + step) % 4, step) for user in range(users) for step in range(3 + user % 2)]
    result = nr.run(pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"]), k=k)
    assert "undecided" in result.summary and "nan" not in result.summary
    if k == users or k * users == 250:  # Drawing is slow, so only the two extremes are saved.
        assert nr.Result.load(result.save(tmp_path / "run").parent) == result


@pytest.mark.parametrize(
    "options, words",
    [
        ({"k": 0}, "`k` is 0"),
        ({"budget": 5}, "from 0 to 1"),
        ({"split": "newest"}, "replay, last, time, random"),
        ({"cut": 5, "split": "last"}, "time split"),
        ({"cut": 5}, "leaves one side"),
        ({"requests": 50, "split": "time"}, "belongs to the replay"),
        ({"held": 2, "split": "replay"}, "holds out a period"),
        ({"held": 0.5, "split": "last"}, "whole number"),
        ({"held": 1.5}, "`held` is 1.5"),
        ({"goals": "charm"}, "no metric named"),
        ({"methods": "magic"}, "no method named"),
        ({"signals": {"mine": object()}}, "not a scorer"),
        ({"min_user": 500}, "Nothing is left"),
    ],
)
def test_bad_options_are_named(shop, options, words):
    with pytest.raises(nr.InputError, match=words):
        nr.run(*shop, **options)


def test_every_option_is_in_the_signature_of_run_with_its_default():
    parameters = inspect.signature(nr.run).parameters
    assert {name: parameters[name].default for name in vars(Options())} == vars(Options())
    with pytest.raises(TypeError, match="bugdet"):
        nr.run(bugdet=0.1)


def test_recommendations_do_not_depend_on_who_else_is_served(shop, shop_run):
    recommender = shop_run.recommender()
    everyone = recommender.recommend()
    assert len(everyone) == 3000 and everyone.merge(shop[0]).empty
    own = everyone.query("user_id == 'u7'").reset_index(drop=True)
    pd.testing.assert_frame_equal(recommender.recommend("u7"), own, rtol=1e-5)
    history = shop_run.data.to_frame().query("user_id == 'u7'")["item_id"]
    assert recommender.recommend(history=history)["item_id"].equals(
        recommender.recommend("u7", visit="same")["item_id"]
    )
    trend = shop_run.recommender("trending").recommend("nobody")["item_id"].tolist()
    assert recommender.recommend(["nobody"])["item_id"].tolist() == trend
    assert trend != shop[0]["item_id"].value_counts().sort_index().nlargest(10).index.tolist()


@pytest.mark.parametrize("system", ["itemknn", "hybrid-after", "mmr-accurate", "accurate", "rung-5"])
def test_the_shares_add_up_to_the_score(shop, shop_run, system):
    recommender, users = shop_run.recommender(system), ["u1", "nobody", "u2"]
    why = recommender.recommend(users, explain=True)
    np.testing.assert_allclose(why.filter(like="share_").sum(axis=1), why["score"], rtol=1e-9)
    assert why.iloc[:, :5].equals(recommender.recommend(users))
    assert (why.groupby("user_id")["score"].diff().dropna() <= 0).all()
    seen = {f"Thing {item}" for item in shop[0].query("user_id == 'u1'")["item_id"]}
    assert set(why["because"][0].split("; ")) <= seen


@pytest.mark.parametrize("method", sorted(set(RERANKERS) - {"bayes"}))
def test_any_reranker_explains_a_new_history(shop_run, method):
    reranker = RERANKERS[method]()
    if "all users" in reranker.needs:
        with pytest.raises(nr.InputError, match="each user alone"):
            nr.run(shop_run.data, methods=method)
        return
    base = shop_run.pipeline()
    components = Components.of(base.components.scorers, {method: reranker}, base.components.recipe)
    pipeline = replace(base, components=components).turned(method=method, diversity=0.5, resort=False)
    recommender = Recommender.of(pipeline, shop_run.data)
    why = recommender.recommend(history=[3, 5, 8], explain=True)
    assert why["item_id"].nunique() == 10 and not {3, 5, 8} & set(why["item_id"])
    np.testing.assert_allclose(why.filter(like="share_").sum(axis=1), why["score"])


def test_parts_given_as_objects_work_and_are_asked_for_again_after_loading(shop, tmp_path):
    class Even(Metric):
        name = "Even"

        def measure(self, lists, train, test):
            return (lists.items % 2 == 0).mean(axis=1)

    parts = {"mine": Popularity(), repr(MMR()): MMR()}
    result = nr.run(*shop, signals={"mine": parts["mine"]}, methods=[MMR()], goals=[Even(), "ILD"])
    loaded = nr.Result.load(result.save(tmp_path / "run").parent)
    assert loaded == result
    with pytest.raises(nr.InputError, match="mine was given as an object"):
        loaded.recommender("discovery")
    assert (
        loaded.recommender("discovery", parts).recommend("u1").equals(result.recommender("discovery").recommend("u1"))
    )


def test_tune_judges_on_users_that_the_search_did_not_see(shop):
    split = split_last(nr.read(*shop), validation=False)
    candidates, held = recommend(ItemKNN().fit(split.train), split.train, 100).to_frame(), split.test.to_frame()
    first = nr.tune(candidates, held, split.train, budget=0.2)
    checkers = split.test.user_ids[folds.shuffled_users(split.test, 0)[150:]]
    top = candidates.query("rank == 1").set_index("user_id")["item_id"]
    rigged = held.assign(item_id=held["item_id"].mask(held["user_id"].isin(checkers), held["user_id"].map(top)))
    second = nr.tune(candidates, rigged, split.train, budget=0.2)
    assert second.trials.equals(first.trials) and choices(second) == choices(first)
    assert second.metrics.query("split == 'test' and system == 'candidates'")["NDCG@10"].item() == 1
    assert len(first.lists.merge(candidates, on=["user_id", "item_id"])) == 3000
    moved = nr.tune(candidates.assign(score=candidates["score"] * 1024 - 4096), held, split.train, budget=0.2)
    assert moved.chosen == first.chosen


def test_verdicts_on_clear_cases():
    reference = np.tile([1.0, 0], 5000)
    assert verdict(reference, reference, 0.05).word == "kept"
    assert verdict(reference * 0.9, reference, 0.05).word == "lost"
    assert verdict(reference[:20], reference[:20], 0.05).word == "undecided"


def test_the_users_needed_rest_on_the_measured_loss():
    """Each sample has 3,000 users and the same spread. The nearer its loss is to the budget, the more it needs."""
    reference, noise = np.tile([0.3, 0.1], 1500), np.repeat([0.1, -0.1], 1500)
    needed = [verdict(reference * (1 - loss) + noise, reference, 0.05).users_needed for loss in [0.04, 0.045, 0.055]]
    assert needed[:2] == pytest.approx([(2.8 * 0.1 / margin) ** 2 for margin in [0.002, 0.001]], rel=0.05)
    assert np.isnan(needed[2])

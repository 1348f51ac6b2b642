"""A tuned re-ranker keeps its budget on candidates that differ from the tuning's, where every chance is known."""

import numpy as np
import pandas as pd
import pytest

import noverec_nb as nr
from noverec_nb.core.messages import collect_notes

N_ITEMS = 1500
DEPTH = 100
BUDGET = 0.05
DISCOUNTS = 1 / np.log2(np.arange(2, 12))


class World:
    """Each user chooses one item, by chances that rest on its popularity and on their taste for its genre."""

    def __init__(self, sharpness, scores):
        self.rng = np.random.default_rng(0)
        self.sharpness, self.scores = sharpness, scores
        self.appeal = -np.log(np.arange(5, N_ITEMS + 5))
        self.genre = self.rng.integers(12, size=N_ITEMS)
        self.items = pd.DataFrame({"item_id": range(N_ITEMS), "genres": [f"G{genre}" for genre in self.genre]})

    def users(self, n):
        """Users by items: the chances."""
        liking = self.rng.normal(size=(n, 12))[:, self.genre] + self.sharpness * self.rng.normal(size=(n, N_ITEMS))
        weights = np.exp(0.7 * self.appeal + liking)
        return weights / weights.sum(axis=1, keepdims=True)

    def choices(self, chances, first_id=0):
        chosen = (chances.cumsum(axis=1) < self.rng.random((len(chances), 1))).sum(axis=1)
        return pd.DataFrame({"user_id": first_id + np.arange(len(chances)), "item_id": chosen})

    def candidates(self, chances, depth):
        items = np.argsort(-chances, axis=1)[:, :depth]
        scores = self.scores(np.take_along_axis(chances, items, axis=1))
        return pd.DataFrame(
            {"user_id": np.arange(len(items)).repeat(depth), "item_id": items.ravel(), "score": scores.ravel()}
        )

    def tune(self, ranks_alone=False):
        chances = self.users(12_000)
        counts = np.maximum(1, (60_000 * chances.mean(axis=0)).round()).astype(int)
        train = pd.DataFrame({"user_id": 10**6 + np.arange(counts.sum()), "item_id": np.arange(N_ITEMS).repeat(counts)})
        candidates = self.candidates(chances, DEPTH)
        if ranks_alone:
            candidates = without_scores(candidates)
        return nr.tune(candidates, self.choices(chances), train, self.items, budget=BUDGET)


def without_scores(candidates):
    return candidates.assign(rank=candidates.groupby("user_id").cumcount() + 1).drop(columns="score")


def true_loss(lists, chances):
    """The share of the expected NDCG that is lost. An item from 10,000 on is a known one under a new id."""
    best = -np.sort(-chances, axis=1)[:, :10] @ DISCOUNTS
    worth = chances[lists["user_id"], lists["item_id"] % 10_000] * DISCOUNTS[lists["rank"] - 1]
    return 1 - worth.sum() / best.sum()


@pytest.fixture(scope="module", params=[(1.0, np.log), (1.5, np.sqrt)], ids=["logits", "skewed"])
def tuned(request):
    world = World(*request.param)
    result = world.tune()
    assert result.certificate.rung >= 3
    return world, result, world.users(2000)


@pytest.mark.parametrize("depth", [25, 50, 100, 200, 500])
@pytest.mark.parametrize("scored", [True, False], ids=["scores", "ranks"])
def test_the_budget_holds_at_any_depth_with_scores_or_without(tuned, depth, scored):
    world, result, chances = tuned
    candidates = world.candidates(chances, depth)
    lists = result.reranker().apply(candidates if scored else without_scores(candidates))
    assert 0 < true_loss(lists, chances) <= BUDGET


def test_a_tuning_on_ranks_pays_no_heed_to_scores():
    world = World(1.5, np.sqrt)
    reranker, chances = world.tune(ranks_alone=True).reranker(), world.users(2000)
    candidates = world.candidates(chances, 200)
    lists = reranker.apply(candidates)
    assert lists.equals(reranker.apply(without_scores(candidates))) and 0 < true_loss(lists, chances) <= BUDGET


@pytest.mark.parametrize("where", ["last five", "a fifth", "the top three"])
def test_unknown_items_keep_their_places_and_the_budget_holds(tuned, where):
    world, result, chances = tuned
    candidates = world.candidates(chances, DEPTH)
    rank = candidates.groupby("user_id").cumcount() + 1
    new = {"last five": rank > 95, "a fifth": candidates["item_id"] % 5 == 0, "the top three": rank <= 3}[where]
    candidates["item_id"] += 10_000 * new
    lists = result.reranker().apply(candidates)
    listed, offered = (
        set(zip(*(rows[name] for name in ["user_id", "item_id"]), strict=True))
        for rows in [lists[lists["item_id"] >= 10_000], candidates[new & (rank <= 10)]]
    )
    assert listed == offered and 0 < true_loss(lists, chances) <= BUDGET


@pytest.mark.parametrize("scored", [True, False], ids=["scores", "ranks"])
def test_one_request_keeps_to_the_conditions_as_a_batch_does(tuned, scored, tmp_path):
    world, result, chances = tuned
    reranker = nr.TunedReranker.load(result.reranker().save(tmp_path / "model"))
    candidates = world.candidates(chances[:60], 300)
    candidates["item_id"] += 10_000 * (candidates["item_id"] % 7 == 0)
    gone = [*range(1, 40, 3), 10_007]
    with collect_notes(quiet=True) as notes:
        lists = result.reranker().apply(candidates if scored else without_scores(candidates), exclude=gone)
    assert "more candidates than the test had" in notes[0] and ("without scores" in notes[1]) != scored
    for user, own in candidates.groupby("user_id"):
        shown = reranker.apply_one(own["item_id"], own["score"] if scored else None, exclude=gone)
        assert shown == lists["item_id"][lists["user_id"] == user].tolist()


def test_rerank_and_apply_score_their_lists_alike(tuned):
    world, result, chances = tuned
    candidates = world.candidates(chances[:5], DEPTH)
    assert nr.rerank(candidates, world.items, diversity=0).equals(result.reranker("candidates").apply(candidates))

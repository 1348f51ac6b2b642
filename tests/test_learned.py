"""The personal, learned and temporal re-rankers, beyond what their chapters check."""

import sys
from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
import test_rerankers as shared
from scipy.optimize import check_grad
from scipy.special import log_softmax
from test_rerankers import unit, world

import noverec_nb as nr
from noverec_nb._book.definitions import standard
from noverec_nb.data.splits import split_random
from noverec_nb.experiment.windows import best_recent, fixed, replay_windows, rotating
from noverec_nb.metrics.accuracy import NDCG, locate
from noverec_nb.metrics.diversity import ILD
from noverec_nb.metrics.surprise import TemporalDiversity, TemporalNovelty
from noverec_nb.rerank.grid import GridDiversity
from noverec_nb.rerank.heuristics import candidate_distances
from noverec_nb.rerank.names import get_reranker
from noverec_nb.rerank.personal import Personal, profile_ild
from noverec_nb.rerank.relational import make_examples, own_features, walk
from noverec_nb.rerank.temporal import ImpressionDiscount, RandomReplacement
from noverec_nb.scorers.dpp_kernels import BasketDPP
from noverec_nb.scorers.neighbours import ItemKNN

VARIANTS = [
    *("personal:by=ild:shuffle=true", "personal:method=dpp/window=3", "personal:method=swap"),
    *("swap:distance=explanation", "cover-tree:distance=pearson", "parametric-dpp:window=3", "grid:columns=2"),
    *("relational:learner=pamm:steps=5", "relational:learner=mdp:steps=5"),
    *(f"learned-dpp:learner={learner}:rounds=6" for learner in ["bayesian", "fixed-point", "em", "deep"]),
]


@pytest.fixture(scope="module")
def awkward():
    return world(0)


@pytest.fixture(scope="module")
def plain():
    return world(6, awkward=False)


@pytest.mark.parametrize("method", [*VARIANTS, "personal:by=match"])
@pytest.mark.filterwarnings("error")
def test_every_option_has_the_properties_of_the_table(method, awkward):
    shared.test_a_list_is_as_long_as_it_can_be_and_holds_distinct_candidates(method, awkward)
    shared.test_diversity_0_keeps_the_order_and_1_changes_it(method)
    shared.test_scale_and_sign_of_the_scores_do_not_matter(method, awkward)
    shared.test_each_user_can_have_their_own_diversity(method, awkward)
    shared.test_a_list_depends_on_other_users_only_where_the_method_says_so(method, awkward)
    shared.test_missing_inputs_are_named(method)


@pytest.mark.parametrize(
    "spec",
    "personal:by=age personal:shuffle=2 bounded:bound=0 topic:scale=z swap:distance=far fusion:topics=0 "
    "relational:learner=x relational:target=2 relational:weights=[1] dcf:factors=0 pairwise:epochs=-1 "
    "parametric-dpp:sigma=0 learned-dpp:learner=x learned-dpp:items=0 impressions:decay=2 grid:rows=0 "
    "random-replacement:seed=-1 social-curiosity:friends=ann social-curiosity:neighbours=0".split(),
)
def test_a_bad_option_is_named(spec):
    shared.test_a_bad_option_is_named(spec)


def test_the_deep_kernel_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "autograd", None)
    with pytest.raises(nr.InputError, match=r"noverec_nb\[deep\]"):
        get_reranker("learned-dpp:learner=deep")(*world(3))


def distances(features):
    return 1 - unit(features) @ unit(features).T


def direct_gains(method, candidates, train, u, chosen):
    reranker, items, flags = get_reranker(method), candidates.items[u], train.features.toarray()
    apart, history, listed = distances(flags), train.items[train.users == u], items[chosen]

    def towards(matrix, how):
        return how(matrix[np.ix_(items, listed)], axis=1) if len(listed) else 0 * items

    match method:
        case "relational":
            own = candidates.scores[u], np.log1p(train.popularity[items]), apart[np.ix_(items, history)].mean(axis=1)
            spaces = apart, distances(train.matrix.toarray().T.astype(float))
            rest = (towards(matrix, how) for matrix in spaces for how in [np.min, np.mean])
            return reranker.learned(train) @ [*map(standard, own), *rest]
        case "dcf":
            x, w = reranker.learned(train)
            spread = ((x[items, None] - x[listed]) ** 2).sum(axis=1) / 45
            return 10 * (x[items] * unit(x[history].sum(axis=0)[None]) / 10 @ w[0] + spread @ w[1])
        case "pairwise":
            x, shifts, likings, start = reranker.learned(train)
            return x[items] @ (unit(start[history].sum(axis=0)[None])[0] + shifts[u]) + likings[u] * towards(
                apart, np.mean
            )
        case "learned-dpp":
            x = unit(BasketDPP().fit(train).samples_[0])
            volumes = [np.linalg.det(x[[*listed, i]] @ x[[*listed, i]].T) for i in items]
            return np.log(np.maximum(volumes, 1e-99) / np.linalg.det(x[listed] @ x[listed].T))

        case "curiosity":
            past = [apart[item, history[:n]].mean() for n, item in enumerate(history) if n]
            offsets = (apart[np.ix_(items, history)].mean(axis=1) - np.mean(past)) / max(np.std(past), 0.05)
            return standard(np.exp(-(offsets**2) / 2))
        case "social-curiosity":
            table = train.to_frame().pivot(index="user_id", columns="item_id", values="rating")
            deviations = table.sub(table.mean(axis=1), axis=0)
            surprise = (table - np.add.outer(table.mean(axis=1).values, deviations.mean().values).clip(1, 5)).round(9)
            surprise = surprise.where(surprise > 0)
            response = (1 - (surprise - surprise.loc[u]).abs().mean(axis=1) / 4).fillna(0)
            friends = [v for v in table.index if v != u and (table.loc[v] * table.loc[u]).notna().any()]
            return standard(surprise.mul(response, axis=0).loc[friends].mean().fillna(0)[items].to_numpy())


@pytest.mark.parametrize(
    "method",
    "relational dcf pairwise learned-dpp curiosity social-curiosity".split(),
)
def test_gains_follow_from_the_formula(method):
    candidates, train = world(6, n_users=48, n_items=40, awkward=False)
    assert train.popularity.all()
    trace = get_reranker(method, 0.6).trace(candidates, train, 6)
    for u, rank in product(range(3), range(6)):
        gains = direct_gains(method, candidates, train, u, trace.places[u, :rank])
        assert trace.gain[u, rank] == pytest.approx(gains[trace.places[u, rank]], abs=1e-6)


def test_a_list_probability_is_a_product_of_softmaxes_with_that_gradient(plain):
    examples, random = make_examples(plain[1]), np.random.default_rng(0)
    own, weights = own_features(examples.pool, examples.known), random.normal(size=7)

    def of(weights):
        return walk(examples, own, weights, examples.targets, random)

    assert check_grad(lambda w: of(w)[1].sum(), lambda w: of(w)[2].sum(axis=(0, 1)), weights) < 1e-4
    first = log_softmax(np.where(examples.pool.items >= 0, own @ weights[:3], -np.inf), axis=1)
    np.testing.assert_allclose(of(weights)[1][:, :1], np.take_along_axis(first, examples.targets[:, :1], axis=1))


def test_targets_are_in_train_and_hidden_from_the_model(plain):
    train, examples = plain[1], make_examples(plain[1], target=0.0)
    found = locate(examples.pool, train)
    assert (locate(examples.pool, examples.known) < 0).all() and ((found >= 0) == examples.hits).all()
    for row, places in zip(found, examples.targets, strict=True):
        assert train.ratings[row[places[places >= 0]]].tolist() == sorted(train.ratings[row[row >= 0]])[::-1][:10]


def test_completion_is_a_ratio_of_determinants(plain):
    train, model = plain[1], BasketDPP("bayesian", basket=3, rounds=10).fit(plain[1])
    latest, scores = train.items[train.users == 0][-2:], model.score(train.histories())[0]
    item = np.setdiff1d(model.items_, latest)[0]
    rows = [factors[model.codes_[[*latest, item]]] for factors in model.samples_]
    ratios = [np.linalg.det(x @ x.T) / np.linalg.det(x[:2] @ x[:2].T) for x in rows]
    assert len(ratios) == 2 and scores[item] == pytest.approx(np.mean(ratios), rel=1e-4)


def test_the_explanation_distance_is_the_jaccard_distance_of_the_voters(plain):
    candidates, train = plain
    votes, apart = ItemKNN(100).fit(train).similarity_.toarray() > 0, candidate_distances(*plain, "explanation")
    for u, (a, b) in product([0, 9], combinations(range(6), 2)):
        one, other = votes[train.items[train.users == u]][:, candidates.items[u, [a, b]]].T
        expected = 1 - (one & other).sum() / (one | other).sum() if one.any() and other.any() else np.nan
        assert apart[u, a, b] == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("seed", range(5))
def test_max_flow_lists_as_many_items_as_any_choice_could(seed):
    candidates, train = world(seed, n_users=4, n_items=9, width=4, awkward=False)
    scaled = (candidates.scores - candidates.scores[:, -1:]) / np.ptp(candidates.scores, axis=1, keepdims=True)
    allowed = [items[(row >= 0.3) | (np.arange(4) < 2)] for items, row in zip(candidates.items, scaled, strict=True)]
    most = max(len(np.unique(choice)) for choice in product(*(combinations(items, 2) for items in allowed)))
    assert len(np.unique(get_reranker("max-flow", 0.7)(candidates, train, 2).items)) == most


def test_matching_picks_the_setting_nearest_the_history(plain):
    def gap(method, diversity):
        return np.abs(ILD(5)(get_reranker(method, diversity)(*plain, 5), plain[1]) - profile_ild(plain[1]))

    best = np.min([gap("mmr:aggregate=mean", diversity) for diversity in np.linspace(0, 0.6, 7)], axis=0)
    np.testing.assert_allclose(gap("personal:by=match", 0.3), best)
    assert "all users" in Personal(method="max-flow").needs - Personal().needs


def test_grid_diversity_can_weigh_all_pairs(plain):
    lists, apart = plain[0].top(3), distances(plain[1].features.toarray())
    a, b, c = lists.items.T  # One corner and its two neighbours
    weights = np.exp([-1, -1, -np.sqrt(2)])
    expected = np.average([apart[a, b], apart[a, c], apart[b, c]], axis=0, weights=weights)
    np.testing.assert_allclose(GridDiversity(3, weights="decay")(lists, plain[1]), expected, atol=1e-12)


def test_random_replacement_cannot_find_what_a_random_split_held_out():
    candidates, data = world(1, n_users=600, awkward=False)
    split = split_random(data, 0.3, validation=False)
    kept = (locate(RandomReplacement(0.5)(candidates, split.train, 8), split.test) >= 0).sum()
    assert kept / (locate(candidates, split.test) >= 0).sum() == pytest.approx(0.5, abs=0.08)


def test_earlier_lists_can_be_files(plain, tmp_path):
    earlier = [plain[0].top(4), get_reranker("mmr")(*plain, 4)]
    for name, lists in zip("ab", earlier, strict=True):
        lists.to_frame().to_csv(tmp_path / f"{name}.csv", index=False)
    from_files = ImpressionDiscount(earlier=f"{tmp_path / 'a.csv'}+{tmp_path / 'b.csv'}").values(*plain)
    np.testing.assert_array_equal(from_files, ImpressionDiscount(earlier=earlier).values(*plain))


@pytest.fixture(scope="module")
def timed(plain):
    return replace(plain[1], timestamps=np.random.default_rng(0).integers(12, size=len(plain[1]))).ordered()


def test_a_replay_agrees_with_the_temporal_metrics(timed):
    given = []

    def recorded(window, shown):
        given.append(fixed("itemknn", "impressions")(window, shown))
        return given[-1]

    table = replay_windows(timed, {"system": recorded}, range(6, 13), k=5)
    for metric in [TemporalDiversity, TemporalNovelty]:
        expected = np.concatenate([metric(5, given[:n])(lists, timed) for n, lists in enumerate(given)])
        np.testing.assert_array_equal(table[metric(5).label], expected)


def test_the_future_changes_no_earlier_window(timed):
    systems = {"best": best_recent("content", "itemknn"), "turns": rotating("itemknn", "content")}
    systems["random"] = fixed("popularity", "random-replacement")
    whole, cut = (replay_windows(data, systems, [6, 8, 10], k=3) for data in [timed, timed.take(timed.timestamps < 10)])
    pd.testing.assert_frame_equal(whole, cut)


def test_switching_follows_the_last_visit(timed):
    models = ["popularity", "itemknn"]
    table = replay_windows(
        timed, {"best": best_recent(*models), **{name: fixed(name) for name in models}}, range(6, 13)
    )
    accuracy = table.pivot(index=["user_id", "window"], columns="system", values=NDCG().label)
    ahead = (accuracy["itemknn"] > accuracy["popularity"]).groupby("user_id").shift(fill_value=False)
    assert ahead.any() and accuracy["best"].equals(accuracy["itemknn"].where(ahead, accuracy["popularity"]))


def test_a_replay_refuses_what_it_cannot_cut(plain, timed):
    for data, edges, cause in [
        (plain[1], None, "timestamps"),
        (timed, [3, 3], "`edges`"),
        (timed, [20, 30], "returning"),
    ]:
        with pytest.raises(nr.InputError, match=cause):
            replay_windows(data, {"system": fixed("popularity")}, edges)

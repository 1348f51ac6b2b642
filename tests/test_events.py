"""Logs as shops and services keep them: returns, kinds of event, repeats, strength, bots and words."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import noverec_nb as nr
from noverec_nb.api.cli import app
from noverec_nb.core.requests import requests_of
from noverec_nb.data.read import interpreted

DAY, START = 86_400, 1_700_000_000


def on_test(result):
    return result.metrics.query("split == 'test'").set_index("system")


def pairs(table):
    return set(zip(table["user_id"], table["item_id"], strict=True))


@pytest.mark.parametrize(
    ("column", "values", "positive"),
    [
        ("rating", [0, 3, 5], "abc"),
        ("rating", [0, 1, 1], "bc"),
        ("rating", [-1, 0, 2], "c"),
        ("relevance", [0, 2, 3], "bc"),
        ("label", [0, 2, 1], "bc"),
        ("Clicked", ["False", "True", "no"], "b"),
        ("label", ["EMI", "Sony", "EMI"], "abc"),
        ("Quantity", [-2, 0, None], "bc"),
    ],
)
def test_which_rows_are_positive(column, values, positive):
    data = nr.read(pd.DataFrame({"user_id": 1, "item_id": list("abc"), column: values}))
    assert "".join(sorted(data.to_frame()["item_id"])) == positive
    assert len(data.events) == len(data.seen) == 3 and data.matrix.sum() == len(positive)


def test_counts_add_up_and_the_latest_rating_so_far_holds():
    log = pd.DataFrame({"user_id": 1, "item_id": "a", "timestamp": [1, 2, 3]})
    plays, stars = nr.read(log.assign(plays=[2, 7, 3])), nr.read(log.assign(rating=[2, 5, 3]))
    for data, so_far in [(plays, [2, 9, 12]), (stars, [2, 5, 3])]:
        assert [data.before(time).ratings.item() for time in [2, 3, 4]] == so_far
        asked = requests_of(data, np.zeros(3, int), np.array([2, 3, 4]))
        assert asked.histories().ratings.tolist() == asked.histories().strengths.tolist() == so_far


@given(st.integers(0, 10_000), st.booleans(), st.sampled_from([None, "buy"]), st.sampled_from([None, 3]))
def test_targets_signals_and_seen_items_against_their_definition(seed, repeats, target, min_rating):
    rng, weights = np.random.default_rng(seed), {"view": 1, "buy": 4, "hate": -1}
    log = pd.DataFrame(
        {
            "user_id": rng.integers(3, size=60),
            "item_id": rng.integers(6, size=60),
            "timestamp": rng.permutation(60),
            "event": ["view", "buy", "hate", *rng.choice([*weights, "scroll"], 57)],
            "quantity": [1, 1, *rng.choice([1, 2, -1], 58)],
            "rating": [5, 5, *rng.integers(1, 6, 58)],
        }
    )
    data = interpreted(nr.read(log, events=weights, target=target), min_rating=min_rating, repeats=repeats)
    counted = log[log["event"] != "scroll"].sort_values("timestamp")
    good = (counted["quantity"] > 0) & (counted["event"] != "hate") & (counted["rating"] >= (min_rating or 0))
    wanted = counted[good & (counted["event"] == target)] if target else counted[good]
    targets = wanted if repeats else wanted.drop_duplicates(["user_id", "item_id"])
    assert pairs(data.to_frame()) == pairs(counted[good])
    assert sorted(data.events["timestamp"][data.is_target]) == sorted(targets["timestamp"])
    assert pairs(data.seen.to_frame()) == (set() if repeats else pairs(wanted) | pairs(counted[~good]))
    shuffled = nr.read(log.sample(frac=1, random_state=0), events=weights, target=target)
    assert interpreted(shuffled, min_rating=min_rating, repeats=repeats).to_frame().equals(data.to_frame())


@pytest.fixture(scope="module")
def grocer():
    """Baskets in which customers take their own staples again, try things near their taste, and return a few."""
    rng, rows = np.random.default_rng(0), []
    for user in range(200):
        taste = rng.integers(150)
        staples = rng.choice(150, 4, replace=False)
        for day in np.sort(rng.choice(100, 8, replace=False)):
            basket = [*staples[rng.random(4) < 0.6], *(taste + rng.integers(12, size=2)) % 150]
            rows += [(user, item, START + day * DAY + user, rng.integers(1, 5)) for item in basket]
            rows += [(user, rng.integers(150), START + day * DAY + 4000, -1)] * (rng.random() < 0.3)
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "quantity"])


@pytest.mark.parametrize("split", ["replay", "time"])
@pytest.mark.parametrize("repeats", [False, True])
def test_run_and_evaluate_agree_on_the_test(grocer, split, repeats):
    cut = START + 70 * DAY
    result = nr.run(grocer, split=split, cut=cut, repeats=repeats, refresh="live" if split == "replay" else None)
    labels, own = ["NDCG@10", "Recall@10", "MRR@10"], result.heldout.query("split == 'test'")
    expected, keys = on_test(result)[labels], ["user_id", "item_id", "timestamp"][: 2 + (split == "replay")]
    assert len(own.merge(grocer.query("quantity > 0")[keys].drop_duplicates())) == len(own)
    assert own.duplicated(["user_id", "item_id"]).any() == (repeats and split == "replay")
    pd.testing.assert_frame_equal(pd.DataFrame(nr.evaluate(result.lists, own, repeats=repeats))[labels], expected)

    # The raw rows after the cut, with their returns and repeats, are the same test.
    later, train = grocer[grocer["timestamp"] >= cut], grocer[grocer["timestamp"] < cut]
    if split == "replay":
        later, train = later.merge(own[["user_id", "timestamp"]].drop_duplicates()), grocer
    raw = nr.evaluate(result.lists, later, train, repeats=repeats)
    pd.testing.assert_frame_equal(pd.DataFrame(raw)[labels], expected)

    if repeats:
        assert raw["RepeatNDCG@10"].to_dict() == pytest.approx(on_test(result)["RepeatNDCG@10"].to_dict())
        # The staples were planted as buy-again counts them, so nothing can do much better.
        assert result.roles.baseline == "buy-again"
        assert expected["NDCG@10"]["accurate"] > 0.99 * expected["NDCG@10"]["buy-again"]
        with pytest.raises(nr.InputError, match="pass `repeats`"):
            nr.evaluate(result.lists, later, train)
    else:
        positive = grocer.query("quantity > 0").sort_values("timestamp")
        again = positive[positive.duplicated(["user_id", "item_id"])].query("timestamp >= @cut")
        assert f"sets aside {len(again) / (grocer['timestamp'] >= cut).sum():.0%} that repeat" in result.summary


def test_nothing_looks_ahead_in_quantities_returns_or_repeats(grocer):
    moment = START + 85 * DAY
    later, rng = grocer["timestamp"] >= moment, np.random.default_rng(1)
    changed = grocer.copy()
    changed.loc[later, "item_id"] = rng.permutation(grocer["item_id"][later])
    changed.loc[later, "quantity"] = rng.choice([-1, 1, 50], later.sum())
    one, other = (nr.run(log, repeats=True, signals="strength-knn").lists for log in [grocer, changed])
    before = [
        each[(each["timestamp"] < moment) & (each["system"] != "discovery")].reset_index(drop=True)
        for each in [one, other]
    ]
    assert len(before[0]) and before[0].equals(before[1]) and not one.equals(other)


def test_a_run_with_repeats_is_saved_served_and_repeated(grocer, tmp_path):
    grocer.to_csv(tmp_path / "log.csv", index=False)
    arguments = f"run {tmp_path}/log.csv --repeats --goals NewToUser --budget 0.2 --out {tmp_path}/run"
    assert CliRunner().invoke(app, arguments.split()).exit_code == 0
    result = nr.Result.load(tmp_path / "run")
    assert result == nr.run(tmp_path / "log.csv", **result.info["options"]) and "repeats = true" in result.config
    new = on_test(result)["NewToUser@10"]
    assert new["discovery"] > new["accurate"] + 0.05
    chosen = result.metrics.query("split == 'validation' and system == 'discovery'")["NewToUser@10"].item()
    assert result.explore().values["NewToUser@10"] == pytest.approx(chosen)

    recommender = nr.Recommender.load(result.recommender("accurate").save(tmp_path / "model"))
    staple = grocer.query("user_id == 0 and quantity > 0")["item_id"].mode()[0]
    for served in [recommender, recommender.refit(grocer)]:
        assert staple in served.recommend(0, explain=True)["item_id"].tolist()


def test_a_returned_or_disliked_item_is_not_listed_and_adds_to_no_signal(shop):
    log, items = shop
    result = nr.run(log, items, min_rating=3)
    liked = log.query("rating >= 3")
    assert pairs(result.heldout) <= pairs(liked) and result.data.popularity.sum() == len(liked)
    assert not pairs(result.recommender().recommend()) & pairs(log)
    shown = result.lists.merge(log, on=["user_id", "item_id"], suffixes=("", "_seen"))
    assert (shown["timestamp_seen"] >= shown["timestamp"]).all()


@pytest.fixture(scope="module")
def funnel():
    """Users view at random. They put a few things in the cart, and later buy most of those."""
    rng, rows = np.random.default_rng(0), []
    for user in range(300):
        for day in rng.choice(90, 4, replace=False):
            moment = START + day * DAY + 10 * user
            rows += [(user, rng.integers(300), moment + 60 * step, "view") for step in range(1, 9)]
            rows += [(user, item := rng.integers(300), moment, "Cart")]
            rows += [(user, item, moment + rng.integers(1, 4) * DAY, "buy")] * (rng.random() < 0.8)
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "event"])


def test_purchases_that_follow_carts_and_not_views_are_found(funnel):
    result = nr.run(nr.read(funnel, events={"view": 1, "cart": 3, "buy": 5}, target="buy"), refresh="live")
    bought, ndcg = funnel.query("event == 'buy'"), on_test(result)["NDCG@10"]
    assert len(result.heldout.merge(bought)) == len(result.heldout)
    assert (
        ndcg["accurate"] > 0.85 and ndcg["accurate"] > ndcg["reminder"] - 0.02 and result.roles.baseline == "reminder"
    )
    assert "Only choices of the kind buy count" in result.summary and 'target = [\n    "buy",' in result.config
    shown = result.recommender("accurate").recommend(history=[(7, "cart"), (8, "view"), 9])["item_id"].tolist()
    assert shown[0] == 7 and 9 not in shown


def test_without_events_the_kinds_that_count_are_named(funnel):
    result = nr.run(funnel, requests=200)
    assert any(
        text.startswith("Every kind of event counts as a choice: view (9,600 rows), Cart") for text in result.notes
    )


@pytest.mark.parametrize("split", ["last", "random", "time"])
def test_only_the_target_is_held_out_under_the_other_splits(funnel, split):
    result = nr.run(funnel, target="buy", split=split)
    assert pairs(result.heldout) <= pairs(funnel.query("event == 'buy'"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "purchase"}, "no event of the kind 'purchase'. Its kinds are: Cart, buy, view"),
        ({"events": "view:1"}, "Cannot read `events`"),
        ({"events": {"view": 1}, "target": "buy"}, "no positive weight"),
        ({"min_rating": 4}, "needs ratings"),
        ({"repeats": "yes"}, "True or False"),
        ({"repeats": True, "split": "last"}, "later than the training"),
        ({"features": "colour"}, "names 'colour'"),
    ],
)
def test_choices_that_do_not_fit_the_log_are_named(funnel, options, words):
    with pytest.raises(nr.InputError, match=words):
        nr.run(funnel, **options)


def listening(taste_shows):
    """Everyone tries artists at random. Those of their own scene may be played far more."""
    rng, rows = np.random.default_rng(0), []
    for user in range(500):
        scene = 20 * rng.integers(10) + rng.choice(20, 8, replace=False)
        others = np.setdiff1d(rng.choice(200, 45, replace=False), scene)
        rows += [(user, artist, rng.integers(50, 300) if taste_shows else rng.integers(1, 4)) for artist in scene]
        rows += [(user, artist, rng.integers(1, 4)) for artist in others]
    return pd.DataFrame(rows, columns=["user_id", "item_id", "plays"])


def test_taste_that_shows_in_play_counts_is_used_and_noise_is_not():
    used, unused = nr.run(listening(True)), nr.run(listening(False))
    assert (used.info["strength"], unused.info["strength"]) == (True, False)
    assert any("and is used" in text for text in used.notes) and any(
        "all rows count the same" in text for text in unused.notes
    )
    blind = nr.run(listening(True).drop(columns="plays"))
    assert blind.info["strength"] is None
    assert on_test(used).at["accurate", "NDCG@10"] > 1.3 * on_test(blind).at["accurate", "NDCG@10"]


def test_a_bot_is_named_and_changes_nothing(shop, shop_run, tmp_path):
    log, items = shop
    rng = np.random.default_rng(0)
    bot = log.assign(user_id="crawler-7", item_id=rng.integers(400, size=len(log)))
    result = nr.run(pd.concat([log, bot]), items)
    assert any("'crawler-7' has 50% of the rows" in text and "left out" in text for text in result.notes)
    assert result.metrics.equals(shop_run.metrics)
    report = result.save(tmp_path / "run").read_text()
    assert "crawler-7" not in report and "One user has 50% of the rows" in report
    assert len(nr.run(pd.concat([log, bot]), items, keep_bots=True).data.events) == 2 * len(log)


def test_tune_takes_the_same_targets(grocer):
    train, validation = (grocer[(grocer["timestamp"] < START + 70 * DAY) == side] for side in [True, False])
    everything = pd.DataFrame({"user_id": range(200)}).merge(pd.DataFrame({"item_id": range(150)}), how="cross")
    candidates = everything.assign(score=np.random.default_rng(0).random(len(everything)))
    with pytest.raises(nr.InputError, match="pass `repeats`"):
        nr.tune(candidates, validation, train)
    bought, had = (pairs(rows.query("quantity > 0")) for rows in [validation, train])
    assert pairs(nr.tune(candidates, validation, train, repeats=True).heldout) == bought
    unseen = candidates[[pair not in had for pair in zip(candidates["user_id"], candidates["item_id"], strict=True)]]
    assert pairs(nr.tune(unseen, validation, train).heldout) == bought - had


ITEMS = pd.DataFrame(
    {
        "item_id": [1, 2, 3],
        "brand": ["Acme Ltd", "Acme Ltd", "Tick Ltd"],
        "tags": ["a|b", "b|c", "c"],
        "size": [1, 2, 2],
        "embedding": [[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]],
        "e0": [2.0, 0.6, 0],
        "e1": [0, 0.8, 1],
    }
)


@pytest.mark.parametrize("saved", [False, True], ids=["frame", "csv"])
@pytest.mark.parametrize(
    ("features", "cosine"),
    [("brand", 1), ("tags", 0.5), ("size", 0), ("embedding", 0.6), ("e", 0.6), ("Brand, tags,embedding", 2.1 / 3)],
)
def test_each_column_has_an_equal_say(features, cosine, saved, tmp_path):
    ITEMS.to_csv(tmp_path / "items.csv", index=False)
    recs = pd.DataFrame({"user_id": 1, "item_id": [1, 2], "rank": [1, 2]})
    scores = nr.evaluate(recs, items=tmp_path / "items.csv" if saved else ITEMS, features=features, metrics="ILD")
    assert scores.iloc[0, 0] == pytest.approx(1 - cosine)


def test_a_column_of_the_log_gives_features_titles_and_rules(shop, tmp_path):
    log = shop[0].assign(Description=lambda rows: "kind" + (rows["item_id"] // 20).astype("str") + " gift box")
    log.loc[0, "Description"] = "damaged"
    result = nr.run(log, features="Description", rules=nr.Rules(at_most={"description": 2}))
    recommender = nr.Result.load(result.save(tmp_path / "run")).recommender()
    for served in [recommender, recommender.refit(log)]:
        lists = served.recommend()
        assert lists.groupby(["user_id", "title"]).size().max() == 2 and "damaged" not in set(lists["title"])


def test_the_shops_raw_file(real_data):
    path = real_data("online-retail") / "online-retail.csv.gz"
    data = nr.read(path, features="Description")
    assert (data.events["quantity"][data.is_target] > 0).all() and (data.events["quantity"] < 0).sum() == 8905
    titles = ["LUNCH BAG RED RETROSPOT", "LUNCH BAG WOODLAND", "ALARM CLOCK BAKELIKE RED"]
    red_bag, other_bag, clock = data.features[[data.titles.tolist().index(title) for title in titles]].toarray()
    assert red_bag @ other_bag > 2 * red_bag @ clock > 0

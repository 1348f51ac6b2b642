"""Value, groups of users and providers: each figure is a plain computation, and each goal does what it says."""

import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
from outcomes import START, YEAR, made_log
from typer.testing import CliRunner
from worlds import N_ITEMS, world

import noverec_nb as nr
from noverec_nb.api.cli import app
from noverec_nb.core.messages import collect_notes
from noverec_nb.metrics.fairness import ProviderGini
from noverec_nb.present.tables import report_tables

REQUEST = ["user_id", "timestamp"]


def small_providers(log, providers):
    """Those whose pairs, with the pairs of all that are no larger, are at most a fifth."""
    sizes = log.drop_duplicates(["user_id", "item_id"])["item_id"].map(providers).value_counts()
    sizes = sizes.reindex(providers.dropna().unique(), fill_value=0)
    return set(sizes.index[sizes.map(lambda size: sizes[sizes <= size].sum() <= sizes.sum() / 5)])


def assert_figures_are_plain(result, log, value, providers, groups):
    """`value` gives the items' values from the earlier rows. The last two are Series by item and by user."""
    lists = result.lists[result.lists["system"].isin(["accurate", "discovery"])]
    lists = lists.merge(result.heldout.query("split == 'test'"), "left").assign(hit=lambda rows: rows["split"].notna())
    starts = sorted(
        pd.Timestamp(ends[0]).floor("D").timestamp() for name, ends in result.about.periods.items() if name != "test"
    )
    for since, until in zip(starts, [*starts[1:], np.inf], strict=True):
        own = lists["timestamp"].between(since, until, "left")
        lists.loc[own, "price"] = lists["item_id"].map(value(log[log["timestamp"] < since])).fillna(0)
        lists.loc[own, "small"] = 1.0 * lists["item_id"].map(providers).isin(
            small_providers(log[log["timestamp"] < until], providers)
        )
    lists = lists.assign(worth=lists["price"] * lists["hit"], small_hit=lists["small"] * lists["hit"])
    names = {"Value@10": ("worth", "sum"), "ListedValue@10": ("price", "mean")}
    names |= {"SmallProviderHits@10": ("small_hit", "sum"), "SmallProviders@10": ("small", "mean")}
    by_user = lists.groupby(["system", *REQUEST]).agg(**names).groupby(["system", "user_id"]).mean()
    means = by_user.groupby("system").mean()
    np.testing.assert_allclose(
        result.metrics.query("split == 'test'").set_index("system").loc[means.index, list(names)], means
    )

    gains = (by_user.loc["discovery"] - by_user.loc["accurate"])["Value@10"]
    by_group = gains.groupby(groups.reindex(gains.index).fillna("unknown")).agg(["size", "mean", "sem"])
    rows = result.groups.query("by == @groups.name and system == 'discovery'").set_index("group")
    assert rows["users"].to_dict() == by_group["size"].to_dict()
    np.testing.assert_allclose((rows["high:Value@10"] + rows["low:Value@10"]) / 2, by_group["mean"])
    np.testing.assert_allclose((rows["high:Value@10"] - rows["low:Value@10"]) / 2, 2 * by_group["sem"], rtol=0.05)

    counts = lists.groupby(["system", lists["item_id"].map(providers).rename("provider")])["hit"].agg(["size", "sum"])
    table = result.providers.query("system in ['accurate', 'discovery'] and exposure > 0").set_index(
        ["system", "provider"]
    )
    np.testing.assert_allclose(table.loc[counts.index, ["exposure", "choices"]], counts)
    assert len(table) == len(counts)
    assert set(table.query("small").index.unique("provider")) == small_providers(log, providers) & set(
        counts.index.unique("provider")
    )


@cache
def tables():
    log, items = made_log(400, by_taste=0.6, fashions=4)
    rng = np.random.default_rng(0)
    items = items.assign(margin=rng.lognormal(size=400).round(2) - 0.3, is_new=rng.choice(["yes", "no"], 400))
    items["maker"] = [f"=maker({rng.zipf(1.5) % 40})" for _ in range(400)]
    items.loc[::50, ["margin", "maker"]] = np.nan
    paid = log["item_id"].map(items["margin"]) + (log["timestamp"] - START) / YEAR + rng.random(len(log))
    users = pd.DataFrame({"user_id": [f"user-{user}" for user in range(360)], "age": rng.integers(18, 80, 360)})
    users["region"] = ["=north()", "<i>south", "$x^$"] * 120
    return log.assign(paid=paid.mask(log.index % 40 == 0, np.inf)), items, users


@cache
def full_run(value, goals):
    log, items, users = tables()
    return nr.run(log, items, value=value, providers="maker", users=users, by="region,age", goals=goals, budget=0.1)


def median_paid(rows):
    return rows.replace(np.inf, np.nan).groupby("item_id")["paid"].median()


RUNS = [("margin", "TailHits,ILD"), ("paid", "Value,SmallProviders")]


@pytest.mark.parametrize("value, goals", RUNS)
def test_each_figure_is_a_plain_computation_from_the_lists_and_targets(value, goals):
    log, items, users = tables()
    result = full_run(value, goals)
    typical = median_paid if value == "paid" else lambda rows: items["margin"]
    assert_figures_are_plain(result, log, typical, items["maker"], users.set_index("user_id")["region"])
    assert result.outcome == "ship" and all(f"{label} from" in result.summary for label in result.watched)
    assert sum("without a" in text or "negative value" in text for text in result.notes) >= 2
    assert len(result.groups.query("by == 'age'")["group"].unique()) == 6


@pytest.mark.parametrize("value, goals", RUNS)
def test_it_saves_serves_and_checks_and_names_stay_text(value, goals, tmp_path):
    log, items, _ = tables()
    result = full_run(value, goals)
    page = result.save(tmp_path / "run").read_text(encoding="utf-8")
    assert nr.Result.load(tmp_path / "run") == result
    assert "&lt;i&gt;south" in page and "<i>south" not in page and page.count("Which ") >= 6
    for name in ["groups", "members", "providers"]:
        assert not re.search(r'(^|,)"?=', (tmp_path / f"run/{name}.csv").read_text(encoding="utf-8"), re.MULTILINE)
    model = result.recommender()
    loaded = nr.Recommender.load(model.save(tmp_path / "model"))
    assert loaded.recommend(explain=False, k=9).equals(model.recommend(k=9))
    later = log[::4].assign(
        timestamp=log["timestamp"] // 10 + log["timestamp"].max(), item_id=(log["item_id"] + 1) % 400
    )
    later["timestamp"] -= later["timestamp"].min() - log["timestamp"].max() - 86_400
    loaded.observe(pd.concat([later, later[:1].assign(item_id=999)]))
    assert loaded.refit().recommend().equals(model.refit(pd.concat([later, later[:1].assign(item_id=999)])).recommend())
    checked = nr.check(tmp_path / "run", later)
    assert checked.by == ["region", "age"] and len(checked.providers) and "Value@10 from" in checked.summary


def test_the_lists_of_a_value_goal_are_those_that_a_refit_serves_and_say_why():
    log, *_ = tables()
    result = full_run(*RUNS[1])
    assert result.chosen["value"] > 0 and result.chosen["fairness"] > 0 and not result.chosen["novelty"]
    lists = result.lists.query("system == 'discovery'")
    lists = lists[lists["timestamp"] == (night := lists["timestamp"].min())]
    with collect_notes(quiet=True):
        model = result.recommender().refit(log[log["timestamp"] < night])
    assert model.recommend(lists["user_id"].unique(), at=night)["item_id"].tolist() == lists["item_id"].tolist()
    why = model.recommend(explain=True)
    np.testing.assert_allclose(why.filter(like="share_").sum(axis=1), why["score"], rtol=1e-5)
    assert why["reason"].str.contains("worth more").any() and not why["reason"].str.contains("little known").any()
    assert {"value", "fairness"} <= result.explore().knobs.keys()
    with pytest.raises(nr.InputError, match="no goal for the knob `value`"):
        full_run(*RUNS[0]).recommender({"value": 1})


def test_evaluate_gives_a_runs_figures_in_python_and_in_the_shell(tmp_path):
    log, items, users = tables()
    result = full_run(*RUNS[0])
    lists = result.lists.query("system in ['accurate', 'discovery']")
    held = result.heldout.query("split == 'test'").drop(columns="split")
    scores = nr.evaluate(
        lists, held, log, items, value="margin", providers="maker", users=users, by="region", reference="accurate"
    )
    ours = scores.groups.query("system == 'discovery' and metric == 'Value@10'")
    theirs = result.groups.query("system == 'discovery' and by == 'region'")
    np.testing.assert_allclose(
        ours[["users", "mean", "low"]].astype(float), theirs[["users", "Value@10", "low:Value@10"]]
    )
    assert len(scores.providers.merge(result.providers)) == len(scores.providers)
    files = {
        "recs": lists,
        "test": held,
        "train": log,
        "items": items,
        "users": users.rename(columns={"user_id": "Kunde"}),
    }
    for name, table in files.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False, sep=";", decimal=",")
    flags = [word for name in list(files)[1:] for word in [f"--{name}", str(tmp_path / f"{name}.csv")]]
    flags += "--value margin --providers maker --by region --columns user=Kunde".split()
    done = CliRunner().invoke(app, ["evaluate", str(tmp_path / "recs.csv"), *flags])
    assert f"{scores.at['discovery', 'Value@10']:.4f}" in done.stdout and "<i>south" in done.stdout, done.stderr


def test_provider_metrics_take_a_column():
    log, items, _ = tables()
    recs = log[:500].assign(rank=1).drop(columns=["timestamp", "paid"]).drop_duplicates("user_id")
    by_table = ProviderGini(providers=items.set_index("item_id")["maker"])
    found = [
        nr.evaluate(recs, train=log, items=items, **options).iloc[0, 0]
        for options in [
            {"metrics": [by_table]},
            {"metrics": "ProviderGini:providers=maker"},
            {"metrics": "ProviderGini", "providers": "MAKER"},
        ]
    ]
    assert found[0] == found[1] == found[2] > 0


@pytest.mark.parametrize(
    "options, message",
    [
        ({"value": "cost"}, "names the column 'cost'"),
        ({"value": "title"}, "is not a number"),
        ({"value": "is_new=maybe"}, "value other than 0"),
        ({"value": {"a": 1}}, "no name of a column"),
        ({"goals": "Value"}, "Pass `value`"),
        ({"goals": "SmallProviders"}, "Pass `providers`"),
        ({"providers": "brand"}, "names the column 'brand'"),
        ({"by": "age"}, "Pass a table of them"),
        ({"protect_groups": True}, "Pass a table of them"),
        ({"users": lambda users: users}, "Say which column"),
        ({"users": lambda users: users, "by": "sex"}, "names 'sex'"),
        ({"users": lambda users: users.assign(user_id=range(360)), "by": "age"}, "No user of `users`"),
        ({"users": lambda users: pd.concat([users, users[:1].assign(region="west")]), "by": "region"}, "second group"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused(options, message):
    log, items, users = tables()
    with pytest.raises(nr.InputError, match=message):
        nr.run(log, items, **{name: each(users) if callable(each) else each for name, each in options.items()})


def best_value_at(shop, losses):
    """The most value that any re-ranking has within this true loss of recall, whatever it loses in NDCG.

    By Lagrange, such lists hold the items with the largest chance times the sum of their worth and a constant.
    """
    base = shop.expected(shop.offered[:, :10]).mean()
    best = base["Value"]
    for constant in np.geomspace(0.05, 50, 80):
        places = np.sort(np.argsort(-shop.chances * (shop.margins[shop.offered] + constant), axis=1)[:, :10], axis=1)
        found = shop.expected(np.take_along_axis(shop.offered, places, axis=1)).mean()
        best = max(best, found["Value"]) if (1 - found / base)["Recall"] <= losses["Recall"] else best
    return best


def test_the_value_goal_gets_most_of_what_the_best_reranking_gets_at_that_loss(tmp_path):
    shop = world()
    tuning = nr.tune(shop.candidates, shop.choices(0), shop.train, shop.items, value="margin", goals="Value")
    reranker = nr.TunedReranker.load(tuning.reranker().save(tmp_path / "model"))
    base, ours = (shop.expected(top).mean() for top in [shop.offered[:, :10], shop.top_of(reranker)])
    assert 0.02 < shop.true_loss(shop.top_of(reranker)) <= 0.05
    assert ours["Value"] - base["Value"] >= 0.8 * (best_value_at(shop, 1 - ours / base) - base["Value"]) > 0


def test_a_saved_reranker_keeps_the_logs_values_and_no_user(tmp_path):
    shop = world(1000)
    train = shop.train.assign(paid=shop.margins[shop.train["item_id"]])
    tuning = nr.tune(shop.candidates, shop.choices(0), train, shop.items, value="paid", goals="Value", budget=0.2)
    loaded = nr.TunedReranker.load(tuning.reranker().save(tmp_path / "model"))
    assert not loaded.data.n_users and tuning.chosen["value"] > 0
    for model in [loaded, loaded.refit(items=shop.items[::-1]), loaded.refit(train)]:
        assert model.apply(shop.candidates).equals(tuning.lists)


def test_a_flag_is_a_goal_while_the_value_is_protected():
    shop = world()
    items = shop.items.assign(brand=np.where(shop.margins < 0.8, "Own", "Other"))
    free, held = (
        nr.tune(
            shop.candidates,
            shop.choices(0),
            shop.train,
            items,
            value="margin",
            goals="Value:of=brand=own",
            protect=protect,
        )
        for protect in ["NDCG", "NDCG,Value"]
    )
    base = shop.expected(shop.offered[:, :10])["Value"].mean()
    lost = [1 - shop.expected(shop.top_of(each.reranker()))["Value"].mean() / base for each in [free, held]]
    assert lost[0] > 0.05 >= lost[1] > 0
    assert held.comparisons.set_index("metric").loc["Value@10:of=brand=own", "low"] > 0


@pytest.mark.parametrize("goal", ["SmallProviders", "SmallProviderHits", "ProviderGini"])
def test_a_fairer_exposure_is_a_goal(goal):
    shop = world(1000)
    items = shop.items.assign(maker=np.arange(N_ITEMS) // 10)
    tuning = nr.tune(shop.candidates, shop.choices(0), shop.train, items, providers="maker", goals=goal, budget=0.15)
    lists = {"old": shop.candidates, "new": tuning.reranker().apply(shop.candidates)}
    old, new = nr.evaluate(lists, shop.choices(1), shop.train, items, providers="maker", metrics=goal).iloc[:, 0]
    assert (old / new if goal == "ProviderGini" else new / old) > 1.05
    assert shop.true_loss(shop.top_of(tuning.reranker())) <= 0.15


def test_a_fifth_that_bears_the_whole_loss_is_named_and_can_be_protected(tmp_path):
    shop = world(10_000)
    fifth = shop.users % 5 == 0
    chances = shop.with_taste_for_hits(np.where(fifth, 1.2, -0.15))
    users = pd.DataFrame({"user_id": shop.users, "kind": np.where(fifth, "mainstream", shop.users % 5)})
    users.loc[1:14:5, "kind"] = "secret"
    users.loc[2:200:5, "kind"] = "few"
    plain, protected = (
        nr.tune(shop.candidates, shop.choices(0, chances), shop.train, shop.items, users=users, protect_groups=flag)
        for flag in [False, True]
    )
    top = shop.top_of(plain.reranker())
    assert shop.true_loss(top, chances, fifth) > 0.1 and shop.true_loss(top, chances) <= 0.05
    assert re.findall(r'The group "(.*?)"', plain.summary) == ["mainstream"]
    page = plain.save(tmp_path / "run").read_text(encoding="utf-8")
    assert page.index("The group &#34;mainstream&#34;") < page.index("<h2")
    assert not [path for path in (tmp_path / "run").glob("*.*") if b"secret" in path.read_bytes()]
    assert shop.true_loss(shop.top_of(protected.reranker()), chances, fifth) <= 0.05
    assert (
        f'sake of "mainstream" (kind). For the mean alone it would reach rung {plain.certificate.rung}'
        in protected.summary
    )
    assert "clearly hurt" not in protected.summary

    later = shop.choices(1, chances)
    assert nr.check(plain, later, candidates=shop.candidates).verdict != "lost"
    checked = nr.check(plain, later, candidates=shop.candidates, protect_groups=True)
    assert checked.verdict == "lost" and shop.true_loss(shop.top_of(checked.reranker()), chances, fifth) <= 0.05
    assert re.search('without a guarantee: .*"few"', checked.summary) and checked.options.protect_groups


def test_among_ten_groups_that_do_not_differ_none_is_named():
    shop = world(1000)
    users = pd.DataFrame({"user_id": shop.users, "kind": shop.users % 10})
    tuning = nr.tune(shop.candidates, shop.choices(0), shop.train, shop.items, users=users, budget=0.1)
    names = [f"rung-{rung}" for rung in range(len(tuning.certificate.rungs))]
    boldest = [name for name in names if shop.true_loss(shop.top_of(tuning.reranker(name))) <= 0.1][-1]
    results = [
        nr.check(tuning, shop.choices(seed), candidates=shop.candidates, system=boldest) for seed in range(1, 21)
    ]
    assert sum("clearly hurt" in each.summary for each in results) <= 1
    assert len(report_tables(results[0])["members-0"]) == 10

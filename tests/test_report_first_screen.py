"""Every number and claim of a report's first screen, worked out again from the log, the lists and the targets."""

import re
from functools import cache
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from browser import assert_shows, open_page
from outcomes import CASES, N_ITEMS, run_of
from scipy import stats

DAY = 86_400
REQUEST = ["user_id", "timestamp"]
SIMPLE = ["popular", "trending", "also-chosen", "itemknn"]
PROTECTED = {"NDCG": "accuracy", "Recall": "recall"}
NAMES = {"TailHits": "tail hits", "NoveltyPop": "novelty", "ILD": "diversity", "Coverage": "coverage", "MRR": "MRR"}

every_case = pytest.mark.parametrize("case", CASES)


def window_starts(log, period):
    """The six windows start 40%, 50% and so on into the rows."""
    times = np.sort(log["timestamp"].to_numpy())
    return times[np.arange(4, 10) * len(times) // 10] // period * period


def by_request(lists, targets, log, items, starts):
    """Each list's metrics. Popularity is counted up to the end of its window."""
    genres = items["genres"].str.split("|").map(set)
    chosen = targets.groupby(REQUEST)["item_id"].agg(set).to_dict()
    judges = {}
    for window, end in enumerate([*starts[1:], np.inf], start=1):
        users = np.bincount(log["item_id"][log["timestamp"] < end], minlength=N_ITEMS)
        ranked = pd.Series(users).sort_values(ascending=False, kind="stable")
        judges[window] = users, set(ranked.index[ranked.cumsum() - ranked < users.sum() / 2])
    rows = []
    for (user, time), shown in lists.sort_values("rank").groupby(REQUEST)["item_id"].agg(list).items():
        window = np.searchsorted(starts, time, side="right")
        users, best_sellers = judges[window]
        own = chosen[user, time]
        ranks = [rank for rank, item in enumerate(shown, start=1) if item in own]
        ideal = sum(1 / np.log2(rank + 1) for rank in range(1, min(len(own), 10) + 1))
        values = {
            "NDCG": sum(1 / np.log2(rank + 1) for rank in ranks) / ideal,
            "Recall": len(ranks) / len(own),
            "MRR": 1 / ranks[0] if ranks else 0,
            "hits": len(ranks),
            "TailHits": len(own.intersection(shown) - best_sellers),
            "NoveltyPop": 1 - users[shown].mean() / users.max(),
            "ILD": np.mean([1 - len(one & other) / 2 for one, other in combinations(genres[shown], 2)]),
        }
        rows.append({"user_id": user, "timestamp": time, "window": window, **values})
    return pd.DataFrame(rows)


def by_user(requests, metric):
    return requests.groupby("user_id")[metric].mean()


def interval(values):
    return stats.t.interval(0.95, len(values) - 1, values.mean(), stats.sem(values) or 1e-300)


@pytest.fixture(scope="module")
def screen(tmp_path_factory):
    """`screen(case)` is the text that a browser shows, beside our own count."""

    @cache
    def screen(case):
        outcome, tables, options = CASES[case]
        log, items = tables()
        report = run_of(case).save(tmp_path_factory.mktemp("run"))
        with open_page(report.as_uri()) as (page, _):
            page.goto(report.as_uri())
            sentence = page.locator(".advice span").inner_text()
            tiles = {
                kind.locator("> b").inner_text(): kind.locator(".line").all_inner_texts()
                for kind in page.locator(".kind").all()
            }
            facts = dict(re.split(r":\s+", text, maxsplit=1) for text in page.locator(".fact").all_inner_texts())
        lists = pd.read_csv(report.with_name("lists.csv"))
        targets = pd.read_csv(report.with_name("heldout.csv")).query("split == 'test'")
        period = 1 if "refresh" in options else DAY
        starts = window_starts(log, period)
        own = {name: lists[lists["system"] == name] for name in ["discovery", "accurate", *SIMPLE]}
        counted = {name: by_request(each, targets, log, items, starts) for name, each in own.items()}
        means = pd.DataFrame({name: each.groupby("user_id").mean().mean() for name, each in counted.items()}).T
        means["Coverage"] = [each["item_id"].nunique() / N_ITEMS for each in own.values()]
        rival = means["NDCG"][SIMPLE].idxmax()
        advised = {"ship": "discovery", "simple list": rival}.get(outcome, "accurate")
        goals = [options["goals"]] if "goals" in options else list(NAMES)[:4]
        budget = options.get("budget", 0.05)
        return SimpleNamespace(**locals())

    return screen


def difference(run, metric, system, other):
    """The 95% interval of a paired difference."""
    return interval(by_user(run.counted[system], metric) - by_user(run.counted[other], metric))


def raises(run, metric, system, other):
    enough = run.means[metric][system] >= 1.001 * run.means[metric][other]
    return enough and (metric == "Coverage" or difference(run, metric, system, other)[0] > 0)


def loss(run, metric, rows):
    """The chosen system's loss among some of the requests, and its interval."""
    old, new = (by_user(run.counted[name][rows], metric) for name in ["accurate", "discovery"])
    return np.array([(old - new).mean(), *interval(old - new)]) / old.mean()


def situations(run):
    """For each situation of a test: its words, and which of the requests are in it."""
    requests = run.counted["accurate"]
    if run.period == DAY:
        return {"": np.ones(len(requests), bool)}
    pauses = run.log.assign(pause=run.log.groupby("user_id")["timestamp"].diff())
    new = (requests.merge(pauses, on=REQUEST)["pause"] > 1800).to_numpy()
    return {" in a new visit": new, " in the same visit": ~new}


@every_case
def test_the_sentence(screen, case):
    run = screen(case)
    assert run_of(case).outcome == run.outcome and run_of(case).summary.startswith(run.sentence)
    assert (difference(run, "NDCG", run.rival, "accurate")[0] > 0) == (case == "simple list")
    if run.outcome == "ship":
        improved = re.search("it improves (.*?)(?: but |, and costs)", run.sentence)[1]
        assert re.split(", | and ", improved) == [
            NAMES[g] for g in run.goals if raises(run, g, "discovery", "accurate")
        ]
        assert run.sentence.startswith('Ship the setting "discovery"') and "of the accuracy and recall" in run.sentence
        assert_shows(run.sentence, run.budget)
    elif run.outcome == "simple list":
        cause = "it is more accurate" if case == "simple list" else '"discovery" could not be shown to beat it'
        assert run.sentence.startswith(f'Use the simple list "{run.rival}": {cause}')
        beaten = any(raises(run, metric, "discovery", run.rival) for metric in [*run.goals, *PROTECTED])
        assert beaten == (case == "simple list")
    elif run.outcome == "loss grows":
        windows = run.counted["accurate"]["window"]
        *earlier, latest = (loss(run, "NDCG", windows == window)[0] for window in range(3, 7))
        assert run.sentence.startswith('Do not ship the setting "discovery"') and latest > run.budget
        assert_shows(run.sentence, run.budget, latest)
        assert_shows(run.facts["Latest window"], latest, np.mean(earlier))
    else:
        assert run.sentence.startswith("Change nothing") and run.counted["discovery"].equals(run.counted["accurate"])
        assert_shows(run.sentence, run.budget)


@every_case
def test_the_tiles_are_those_of_the_advised_system(screen, case):
    run = screen(case)
    taken = [goal for goal in run.goals if goal in ("TailHits", "MRR")]
    costs = any(run.means[metric][run.advised] < run.means[metric]["accurate"] for metric in PROTECTED)
    expected = {
        "What users take:": taken,
        "What users are shown:": [goal for goal in run.goals if goal not in taken],
        "What it costs:" if run.outcome == "ship" and costs else "How accurate it is:": list(PROTECTED),
    }
    expected = {heading: metrics for heading, metrics in expected.items() if metrics and run.advised != "accurate"}
    assert list(run.tiles) == list(expected)
    both = run.means.loc[["accurate", run.advised]]
    for heading, metrics in expected.items():
        for text, metric in zip(run.tiles[heading], metrics, strict=True):
            old, new = both[metric]
            base = (both[metric] / both["hits"]).tolist() * (metric == "TailHits")
            assert f"{metric}@10" in text and "higher is better" in text
            assert_shows(text.replace("and 0 if", ""), new / old - 1, old, new, *base)
            if metric != "Coverage" and (metric not in PROTECTED or run.outcome != "ship" or new > old):
                low, high = difference(run, metric, run.advised, "accurate")
                assert ("may be chance" in text) == (low <= 0 <= high)


@every_case
def test_the_guarantee_is_given_only_for_what_is_shipped_and_holds(screen, case):
    run = screen(case)
    assert ("How sure" in run.facts) == (run.outcome in ("ship", "nothing safe"))
    if run.outcome == "nothing safe":
        rungs = pd.read_csv(run.report.with_name("frontier.csv")).query("split == 'test'").set_index("system")
        (metric,) = [metric for metric, name in PROTECTED.items() if name in run.facts["How sure"]]
        change = rungs[f"{metric}@10"]["rung-1"] / run.means[metric]["accurate"] - 1
        assert_shows(run.facts["How sure"], change, rungs["worst_loss"]["rung-1"])
    for where, rows in situations(run).items() if run.outcome == "ship" else []:
        assert_shows(run.facts["How sure"], 0.975, run.budget)
        guaranteed, _, unchanged = run.facts["How sure"].partition("No setting passed")
        old, new = (run.counted[name][rows] for name in ["accurate", "discovery"])
        assert new.equals(old) == bool(where and where in unchanged) == (where not in guaranteed)
        for metric in PROTECTED:
            assert interval(by_user(new, metric) - (1 - run.budget) * by_user(old, metric))[0] > 0


@every_case
def test_a_group_that_is_clearly_over_the_budget_is_on_the_first_screen(screen, case):
    run = screen(case)
    windows = run.counted["accurate"]["window"]
    groups = pd.read_csv(run.report.with_name("groups.csv")).query("by == 'taste'").set_index(["group", "system"])
    spots = [[loss(run, metric, windows == window) for metric in PROTECTED] for window in range(3, 7)]
    for _, rows in groups.droplevel("group").groupby(groups.index.get_level_values("group")):
        new, old = rows.loc["discovery"], rows.loc["accurate"]
        ends = {"NDCG@10": ["high", "low"], "Recall@10": ["high:Recall@10", "low:Recall@10"]}
        spots.append([np.array([old[m] - new[m], *-new[each]]) / (old[m] or np.nan) for m, each in ends.items()])
    over = [[tuple(spot) for spot in group if spot[1] > run.budget] for group in spots if run.outcome == "ship"]
    worst = sorted((max(group) for group in over if group), reverse=True)
    assert bool(worst) == ("Weak spots" in run.facts) and (worst or case != "weak spot")
    assert_shows(run.facts.get("Weak spots", ""), *np.ravel(worst))
    if run.outcome == "ship":
        latest = max(loss(run, metric, windows == 6)[0] for metric in PROTECTED)
        assert ("Latest window" in run.facts) == (latest > run.budget)


@every_case
def test_for_whom_it_holds_and_what_was_measured(screen, case):
    run = screen(case)
    log = run.log
    asked = log["timestamp"] // run.period * run.period
    unknown = log.groupby("user_id")["timestamp"].transform("min") >= asked
    known_overnight = [1 - unknown[asked >= run.starts[0]].mean()] * (run.period == DAY)
    made = "each night" if run.period == DAY else "before every event"
    assert run.facts["For whom"].startswith(f"Users who get a list that is made {made}.")
    assert ('refresh to "live"' if run.period == DAY else "refresh to a period") in run.facts["For whom"]
    assert_shows(run.facts["For whom"], *known_overnight, unknown[asked >= run.starts[2]].mean() or np.nan)

    requests = run.counted["accurate"]
    first, last = pd.to_datetime(requests["timestamp"].agg(["min", "max"]), unit="s")
    assert f"{first:%Y-%m-%d} to {last:%Y-%m-%d}" in run.facts["Measured"]
    drawn = [rows.sum() for where, rows in situations(run).items() if where]
    assert_shows(run.facts["Measured"], len(requests), requests["user_id"].nunique(), *drawn)


@every_case
def test_the_comparison_with_the_strongest_simple_list(screen, case):
    run = screen(case)
    text = run.facts["Simple list"]
    assert f'"{run.rival}"' in text
    if run.advised != run.rival:
        ours, theirs = run.means["NDCG"][[run.advised, run.rival]]
        low, high = difference(run, "NDCG", run.advised, run.rival)
        words = "more accurate" if low > 0 else "less accurate" if high < 0 else "not clearly different"
        assert text.startswith(f'"{run.advised}" is') and words in text
        assert_shows(text, *[abs(ours / theirs - 1)] * (not low <= 0 <= high), ours, theirs)


def test_lists_that_miss_a_quota_are_counted(screen):
    run = screen("live")
    offered = run.own["discovery"].merge(run.items).groupby(REQUEST)["offer"].sum()
    counts, _, cost = run.facts["Rules"].partition("The rules take")
    assert counts.startswith("Not every list") and 0 < (offered < 2).sum() < len(offered)
    assert_shows(counts, len(offered), (offered < 2).sum())
    without = run_of("live").rules_cost["without"]["NDCG@10"]
    assert_shows(cost, without, run.means["NDCG"]["accurate"], run.means["NDCG"]["accurate"] / without - 1)

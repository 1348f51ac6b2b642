"""The report of each outcome, as a browser shows it. Its numbers are worked out again from the run's CSV files."""

import re
import shlex
from contextlib import chdir
from functools import cache
from io import BytesIO
from types import SimpleNamespace

import matplotlib as mpl
import numpy as np
import pandas as pd
import pypdfium2
import pytest
from browser import open_page, overflow
from outcomes import RUNS, made_log
from typer.testing import CliRunner

import noverec_nb as nr
from noverec_nb.api.cli import app
from noverec_nb.present.figures import draw
from noverec_nb.present.report import render

NDCG, GOALS = "NDCG@10", ["NoveltyPop@10", "ILD@10", "Coverage@10"]
SCREENS = {1280: 800, 390: 844}
READ_TABLES = """() => Object.fromEntries([...document.querySelectorAll("table")].map(
  table => [table.id, [...table.rows].map(row => [...row.cells].map(cell => cell.textContent.trim()))]))"""
HIDDEN_CELLS = """() => [...document.querySelectorAll("tbody th, td")].filter(cell => {
  const box = cell.getBoundingClientRect(), header = cell.closest("table").tHead;
  const labelled = cell.tagName == "TH" || header.offsetHeight || getComputedStyle(cell, "::before").content != "none";
  return !labelled || !box.width || box.right > document.body.getBoundingClientRect().right
    || cell.scrollWidth > cell.clientWidth + 1;
}).map(cell => `${cell.closest("table").id}: ${cell.textContent}`)"""

every_outcome = pytest.mark.parametrize("outcome", RUNS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """`saved(outcome)` is a run's folder, its CSV files, and what a browser finds in its report."""

    @cache
    def saved(outcome):
        result = RUNS[outcome]()
        report = result.save(tmp_path_factory.mktemp("run"))
        files = {path.stem: pd.read_csv(path) for path in report.parent.glob("*.csv")}
        with open_page(report.as_uri()) as (page, outside):
            page.goto(report.as_uri())
            tables = {
                name: pd.DataFrame(rows[1:], columns=rows[0]) for name, rows in page.evaluate(READ_TABLES).items()
            }
            texts = {name: page.locator(name).all_inner_texts() for name in [".line", ".fact", ".advice", "pre", "h2"]}
            texts |= {name: " ".join(page.locator(name).all_inner_texts()) for name in ["body", "#online", "#exposure"]}
        assert outside == []
        test = files["metrics"].query("split == 'test'").set_index("system")
        rival = test.loc[["popular", "trending", "itemknn"], NDCG].idxmax()
        return SimpleNamespace(result=result, report=report, test=test, rival=rival, shown=tables, texts=texts, **files)

    return saved


def assert_shows(text, *values):
    """The numbers in `text` are `values`, each to the digits shown. A percentage is a share."""
    numbers = re.findall(r"(?<![@\w.])[-+]?\d[\d,]*(?:\.\d+)?%?", re.sub(r"\d{4}-\d\d-\d\d", "", text))
    defined = [value for value in values if not np.isnan(value)]
    assert len(numbers) == len(defined), (text, values)
    for number, value in zip(numbers, defined, strict=True):
        digits, scale = number.rstrip("%,").replace(",", ""), 100 if number.endswith("%") else 1
        assert abs(float(digits) - value * scale) <= 0.50001 * 10 ** -len(digits.partition(".")[2]), (text, values)


def fact(run, heading):
    (text,) = [text for text in run.texts[".fact"] if text.startswith(heading)]
    return text


def accuracy_by_user(run, system):
    """With one target a request, NDCG is 1 / log2(rank + 1) of the hit."""
    targets = run.heldout.query("split == 'test'").merge(run.lists[run.lists["system"] == system], how="left")
    assert not targets.duplicated(["user_id", "timestamp"]).any()
    return (1 / np.log2(targets["rank"] + 1)).fillna(0).groupby(targets["user_id"]).mean()


@pytest.mark.parametrize(
    "outcome, words",
    [
        ("ship", 'SHIP IT\nShip the setting "discovery": it improves novelty'),
        ("nothing safe", "Change nothing for now: no setting could be shown"),
        ("simple list", 'Use the simple list "popular"'),
        ("loss grows", 'Do not ship the setting "discovery" yet'),
    ],
)
def test_each_outcome_reads_differently(saved, outcome, words):
    run = saved(outcome)
    assert run.result.outcome == outcome and words in run.texts[".advice"][0]
    assert run.result.summary.splitlines()[0] in run.texts[".advice"][0]
    assert ("What changes for users?" in run.texts["h2"]) == (outcome != "nothing safe")
    assert run.texts["h2"][0] == "How far can the setting go?"
    assert run.texts["h2"][-4:] == ["The systems", "The paper's experiment", "The trials", "The method"]
    assert not re.search(r"\bnan\b|\bNone\b|\de-\d\d\b|\b1\d{9}\b", run.texts["body"].partition("Data checksum")[0])


@every_outcome
def test_the_first_screen_holds_the_runs_numbers(saved, outcome):
    run = saved(outcome)
    old, new, budget = run.test.loc["accurate"], run.test.loc["discovery"], run.result.info["options"]["budget"]
    labels = [] if outcome == "nothing safe" else [*GOALS, NDCG]
    for text, label in zip(run.texts[".line"], labels, strict=True):
        assert label in text and "is better" in text
        assert_shows(text, new[label] / old[label] - 1, old[label], new[label])
    if outcome == "nothing safe":
        rung = run.frontier.query("split == 'test' and system == 'rung-1'").iloc[0]
        assert_shows(fact(run, "Worst case"), rung[NDCG] / old[NDCG] - 1, rung["worst_loss"])
    else:
        assert_shows(fact(run, "Worst case"), budget, 0.975)

    simple = run.test.loc[run.rival, NDCG]
    lead = [old[NDCG] / simple - 1] if outcome in ("ship", "loss grows") else []
    assert f'"{run.rival}"' in fact(run, "Simple list")
    assert_shows(fact(run, "Simple list"), *lead, old[NDCG], simple)
    requests = run.lists[["user_id", "timestamp"]].drop_duplicates()
    first, last = pd.to_datetime(requests["timestamp"].agg(["min", "max"]), unit="s")
    assert f"{first:%Y-%m-%d} to {last:%Y-%m-%d}" in fact(run, "Measured")
    assert_shows(fact(run, "Measured"), len(requests), requests["user_id"].nunique())


def test_a_growing_loss_is_given_with_the_loss_before_it(saved):
    run = saved("loss grows")
    windows = run.groups.query("by == 'window'").pivot(index="group", columns="system", values=NDCG)
    losses = 1 - windows["discovery"] / windows["accurate"]
    assert_shows(run.texts[".advice"][0], 0.15, losses.iloc[-1])
    assert_shows(fact(run, "Latest window"), losses.iloc[-1], losses.iloc[:-1].mean())


@every_outcome
def test_the_tables_of_systems_hold_the_runs_numbers(saved, outcome):
    run = saved(outcome)
    for split in ["test", "validation"]:
        means = run.metrics[run.metrics["split"] == split].set_index("system")
        assert set(run.shown[split].columns[1:]) == set(means.index) and len(run.shown[split]) == means.shape[1] - 1
        for label, *cells in run.shown[split].to_numpy():
            assert_shows(" ".join(cells), *means.loc[run.shown[split].columns[1:], label])
    pairs = run.comparisons.set_index(["system", "reference", "metric"])
    for system, other, *cells in run.shown["pairs"].to_numpy():
        assert_shows(" ".join(cells), *pairs.loc[(system, other, NDCG), ["difference", "low", "high"]])
    for label, *cells in run.shown["changes"].to_numpy() if outcome != "nothing safe" else []:
        old, new = run.test.loc[["accurate", "discovery"], label]
        ends = pairs.loc[("discovery", "accurate", label), ["difference", "low", "high"]] / old
        assert_shows(" ".join(cells), old, new, *ends)
    rungs = run.frontier.query("split == 'test'")
    columns = ["loss", "worst_loss", NDCG, *GOALS, "novelty", "rarity", "correction", "diversity"]
    assert run.shown["ladder"]["verdict"].tolist() == rungs["verdict"].fillna("–").tolist()
    for (_, _, *cells), values in zip(run.shown["ladder"].to_numpy(), rungs[columns].to_numpy(), strict=True):
        assert_shows(" ".join(cells), *values)
    assert f"tried {len(run.trials):,} settings" in run.texts["body"]


@every_outcome
@pytest.mark.parametrize("by", ["window", "situation", "taste"])
def test_the_tables_of_groups_hold_the_runs_numbers(saved, outcome, by):
    run = saved(outcome)
    groups, moved = run.groups.set_index(["group", "system"]), outcome != "nothing safe"
    assert set(run.shown[by][by]) >= set(run.groups["group"][run.groups["by"] == by])
    for group, *cells in run.shown[by].to_numpy():
        rows = groups.loc[group]
        accuracies = rows.loc[["discovery"] * moved + ["accurate", run.rival], NDCG]
        change = rows.loc["discovery", ["difference", "low", "high"]].astype(float) / (rows[NDCG]["accurate"] or np.nan)
        assert_shows(" ".join(cells), *rows.loc["accurate", ["users", "requests"]], *accuracies, *change[: 3 * moved])


@pytest.mark.parametrize("outcome", ["ship", "simple list", "loss grows"])
def test_the_items_and_the_online_test_follow_from_the_lists(saved, outcome):
    run = saved(outcome)
    counts = pd.crosstab(run.lists["item_id"], run.lists["system"])[["accurate", "discovery"]]
    moves, users = counts["discovery"] - counts["accurate"], run.result.data.to_frame()["item_id"].value_counts()
    for name, items in {"gainers": moves.nlargest(5).index, "losers": (-moves).nlargest(5).index}.items():
        for (title, *cells), item in zip(run.shown[name].to_numpy(), items, strict=True):
            assert title == f"Thing {item // 2}"
            assert_shows(" ".join(cells), users[item], *counts.loc[item])
    listed = counts > 0
    only = [(listed[one] & ~listed[other]).sum() for one, other in [("discovery", "accurate"), counts.columns]]
    assert_shows(run.texts["#exposure"], *only, len(run.lists.drop_duplicates(["user_id", "timestamp"])))

    old, new = (accuracy_by_user(run, name) for name in ["accurate", "popular" if "simple" in outcome else "discovery"])
    gap = run.result.info["options"]["budget"] * old.mean() - max(old.mean() - new.mean(), 0)
    needed = (1.95996 + 0.84162) ** 2 * (old.var() + new.var()) / gap**2
    shown = int(re.search(r"([\d,]+) users in each group", run.texts["#online"])[1].replace(",", ""))
    assert needed <= shown < 1.1 * needed
    assert_shows(run.texts["#online"], shown, 0.8, old.std(), old.mean())


@every_outcome
def test_the_code_in_the_report_gives_the_advised_lists(saved, outcome):
    run = saved(outcome)
    advised = {"nothing safe": "accurate", "simple list": "popular"}.get(outcome, "discovery")
    expected = run.result.recommender(advised).recommend()
    python, shell = run.texts["pre"]
    with chdir(run.report.parent):
        exec(python, names := {})
        assert CliRunner().invoke(app, shlex.split(shell)[1:]).exit_code == 0
        assert names["lists"].equals(expected) and pd.read_csv("new-lists.csv")["item_id"].equals(expected["item_id"])


def test_the_code_in_a_tunings_report_gives_its_lists(shop_tuning, tmp_path):
    tuning = shop_tuning[0]
    report = tuning.save(tmp_path / "run")
    with open_page(report.as_uri()) as (page, _):
        page.goto(report.as_uri())
        python, shell = page.locator("pre").all_inner_texts()
    with chdir(report.parent):
        exec(python, names := {})
        assert CliRunner().invoke(app, shlex.split(shell)[1:]).exit_code == 0
        assert pd.read_csv("new-lists.csv")["item_id"].tolist() == names["lists"]["item_id"].tolist()
    assert names["lists"]["item_id"].tolist() == names["lists"].merge(tuning.lists)["item_id"].tolist()


@every_outcome
def test_each_metric_is_explained_where_it_first_appears(saved, outcome):
    run = saved(outcome)
    for label in run.test.columns[1:]:
        first = run.texts["body"].index(label)
        assert re.search("higher|lower", run.texts["body"][max(first - 40, 0) : first + 120]), label


@every_outcome
def test_the_page_fits_each_screen_and_the_advice_fits_the_first(saved, outcome):
    address = saved(outcome).report.as_uri()
    with open_page(address) as (page, _):
        for width, height in [*SCREENS.items(), (700, 1000)]:
            page.set_viewport_size({"width": width, "height": height})
            page.goto(address)
            assert overflow(page) == 0 and page.evaluate(HIDDEN_CELLS) == []
            images = page.evaluate("[...document.images].filter(image => image.offsetWidth).map(i => i.naturalWidth)")
            assert len(images) == page.locator("figure").count() and all(images)
            # On a phone that holds for the advice, the gains and the cost. The other facts follow at once.
            last = page.locator(".fact").last if width > 390 else page.locator(".fact").first
            box = last.bounding_box()
            assert box["y"] + box["height"] <= height


@every_outcome
def test_in_print_no_page_is_left_nearly_empty(saved, outcome):
    run = saved(outcome)
    with open_page(run.report.as_uri()) as (page, _):
        page.goto(run.report.as_uri())
        printed = page.pdf(format="A4")
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 688, "height": 1000})  # A4 within its margins
        assert page.evaluate(HIDDEN_CELLS) == []
    with pypdfium2.PdfDocument(printed) as document:
        inked_rows = [(sheet.render(scale=0.5).to_numpy() < 200).any(axis=(1, 2)) for sheet in document]
        first_page = " ".join(document[0].get_textpage().get_text_bounded().split())
    assert min(np.flatnonzero(rows)[-1] / len(rows) for rows in inked_rows[:-1]) > 0.55
    assert "Next:" in first_page and run.result.summary[:30] in first_page


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("name", ["ladder", "systems", "intervals"])
def test_no_label_of_a_figure_is_cut_off(saved, name, narrow):
    figure = draw(saved("ship").result, name, narrow)
    drawn, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
    assert 0 <= drawn.x0 < drawn.x1 <= width and 0 <= drawn.y0 < drawn.y1 <= height


def test_a_figure_keeps_its_layout_under_the_users_own_settings(shop_run):
    figure = shop_run.plot()
    with mpl.rc_context({"figure.constrained_layout.use": True}):
        pictures = [figure._repr_png_() for _ in range(2)]
        figure.savefig(BytesIO(), bbox_inches="tight")  # As a notebook does
        assert figure._repr_png_() == pictures[0] == pictures[1]


def test_the_examples_mark_hits_by_id_among_all_the_targets():
    """Two items share each title here, and each user has eight targets."""
    result = nr.run(*made_log(200, by_taste=0.9, fashions=1), split="random", held=8, budget=0.3)
    targets = result.heldout.query("split == 'test'").groupby("user_id")["item_id"].agg(set)
    lists = result.lists.groupby(["system", "user_id"])["item_id"].agg(list)
    marks, namesakes = 0, 0
    for example in result.info["examples"]:
        own = targets[example["user_id"]]
        before, after = (lists[system, example["user_id"]] for system in ["accurate", "discovery"])
        for entries, items, other in [(example["before"], before, after), (example["after"], after, before)]:
            assert [(entry["hit"], entry["shared"]) for entry in entries] == [(i in own, i in other) for i in items]
            marks += len(own.intersection(items))
            namesakes += sum(item ^ 1 in own and item not in own for item in items)
        assert example["more_targets"] == 3
    assert namesakes and render(result, {}, {}).count("<mark>Thing") == marks > 0


def test_the_hybrid_of_a_log_without_features_is_shown_with_four_signals():
    page = render(nr.run(made_log(40, by_taste=0.6, fashions=1)[0]), {}, {})
    assert "0.25 itemknn, 0.25 popularity, 0.25 svd, 0.25 novelty" in page and "five" not in page.lower()


def test_a_time_split_is_described_in_dates_and_shows_users_without_a_history():
    log, items = made_log(60, by_taste=0.6, fashions=1)
    log = log[(log["user_id"] > "user-2") | (log["timestamp"] > pd.Timestamp("2024-10-01").timestamp())]
    result = nr.run(log, items, split="time", cut="2024-10-01")
    assert "everything from 2024-10-01 on" in render(result, {}, {})
    assert result.plot("groups").axes[0].get_xticklabels()[-1].get_text() == "no\nhistory"

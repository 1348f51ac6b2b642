"""The report of each outcome, as a browser shows it. Its tables are worked out again from the run's CSV files."""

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
from browser import assert_shows, open_page, overflow
from outcomes import CASES, made_log, run_of
from typer.testing import CliRunner

import noverec_nb as nr
from noverec_nb.api.cli import app
from noverec_nb.present.figures import draw
from noverec_nb.present.report import render

NDCG, RECALL, GOALS = "NDCG@10", "Recall@10", ["TailHits@10", "NoveltyPop@10", "ILD@10", "Coverage@10"]
SUBJECTS = {"ship": "discovery", "simple list": "also-chosen", "loss grows": "discovery", "live": "discovery"}
SCREENS = {1280: 800, 390: 844}
READ_TABLES = """() => Object.fromEntries([...document.querySelectorAll("table")].map(
  table => [table.id, [...table.rows].map(row => [...row.cells].map(cell => cell.textContent.trim()))]))"""
HIDDEN_CELLS = """() => [...document.querySelectorAll("tbody th, td")].filter(cell => {
  const box = cell.getBoundingClientRect(), header = cell.closest("table").tHead;
  const labelled = cell.tagName == "TH" || header.offsetHeight || getComputedStyle(cell, "::before").content != "none";
  return !labelled || !box.width || box.right > document.body.getBoundingClientRect().right
    || cell.scrollWidth > cell.clientWidth + 1;
}).map(cell => `${cell.closest("table").id}: ${cell.textContent}`)"""

every_outcome = pytest.mark.parametrize("outcome", [*SUBJECTS, "nothing safe"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """`saved(outcome)` is a run's folder, its CSV files, and what a browser finds in its report."""

    @cache
    def saved(outcome):
        result = run_of(outcome)
        report = result.save(tmp_path_factory.mktemp("run"))
        files = {path.stem: pd.read_csv(path) for path in report.parent.glob("*.csv")}
        with open_page(report.as_uri()) as (page, outside):
            page.goto(report.as_uri())
            tables = {
                name: pd.DataFrame(rows[1:], columns=rows[0]) for name, rows in page.evaluate(READ_TABLES).items()
            }
            texts = {name: page.locator(name).all_inner_texts() for name in [".line", ".fact", ".advice", "pre", "h2"]}
            texts |= {name: " ".join(page.locator(name).all_inner_texts()) for name in ["body", "#exposure"]}
        assert outside == []
        test = files["metrics"].query("split == 'test'").set_index("system")
        rival = test.loc[["popular", "trending", "also-chosen", "itemknn"], NDCG].idxmax()
        return SimpleNamespace(result=result, report=report, test=test, rival=rival, shown=tables, texts=texts, **files)

    return saved


@every_outcome
def test_the_evidence_is_about_the_advised_system_or_says_that_it_is_not(saved, outcome):
    run = saved(outcome)
    subject = SUBJECTS.get(outcome)
    assert run.result.outcome == CASES[outcome][0]
    assert run.texts["h2"][0] == (f'What does "{subject}" change?' if subject else "How far can the setting go?")
    assert ("What changes for users?" in run.texts["h2"]) == bool(subject)
    assert ("The advice is not to use this setting" in run.texts["body"]) == (outcome == "loss grows")
    assert run.texts["h2"][-4:] == ["The systems", "The paper's experiment", "The trials", "The method"]
    assert not re.search(r"\bnan\b|\bNone\b|\de-\d\d\b|\b1\d{9}\b", run.texts["body"].partition("Data checksum")[0])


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
        subject = SUBJECTS[outcome]
        old, new = run.test.loc[["accurate", subject], label]
        if subject == "discovery":
            ends = pairs.loc[(subject, "accurate", label), ["difference", "low", "high"]]
        else:
            ends = -pairs.loc[("accurate", subject, label), ["difference", "high", "low"]]
        assert_shows(" ".join(cells), old, new, *ends / old)
    rungs = run.frontier.query("split == 'test'").set_index("system")
    for name, columns in {"rungs": [NDCG, RECALL, *GOALS], "knobs": run.shown["knobs"].columns[1:]}.items():
        for (_, *cells), values in zip(run.shown[name].to_numpy(), rungs[columns].to_numpy(), strict=True):
            assert_shows(" ".join(cells), *values)
    ladder = run.shown["ladder"].set_index("rung")
    worst = ladder.filter(like="at worst").map(lambda cell: float(cell[:-1]) / 100).max(axis=1)
    assert (worst[ladder["verdict"] == "kept"] <= run.result.certificate.budget).all()
    assert (worst[ladder["verdict"] != "kept"] >= run.result.certificate.budget).all()
    for rung, verdict, ndcg, _, recall, _ in ladder.itertuples() if outcome != "live" else []:
        assert verdict == rungs["verdict"][rung] and abs(worst[rung] - rungs["worst_loss"][rung]) < 0.00051
        assert_shows(f"{ndcg} {recall}", *1 - rungs.loc[rung, [NDCG, RECALL]] / rungs.loc["rung-0", [NDCG, RECALL]])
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
        changes = []
        for label, suffix in [(NDCG, ""), (RECALL, f":{RECALL}")] * (SUBJECTS.get(outcome) == "discovery"):
            ends = rows.loc["discovery", [f"low{suffix}", f"high{suffix}"]].tolist()
            differences = [rows[label]["discovery"] - rows[label]["accurate"], *ends * bool(ends[0] < ends[1])]
            changes += [each / (rows[label]["accurate"] or np.nan) for each in differences]
        assert_shows(" ".join(cells), *rows.loc["accurate", ["users", "requests"]], *accuracies, *changes)


@pytest.mark.parametrize("outcome", SUBJECTS)
def test_the_items_that_gain_and_lose_follow_from_the_lists(saved, outcome):
    run = saved(outcome)
    subject = SUBJECTS[outcome]
    counts = pd.crosstab(run.lists["item_id"], run.lists["system"])[["accurate", subject]]
    moves, users = counts[subject] - counts["accurate"], run.result.data.to_frame()["item_id"].value_counts()
    for name, items in {"gainers": moves.nlargest(5).index, "losers": (-moves).nlargest(5).index}.items():
        for (title, *cells), item in zip(run.shown[name].to_numpy(), items, strict=True):
            assert title == f"Thing {item // 2}"
            assert_shows(" ".join(cells), users[item], *counts.loc[item])
    listed = counts > 0
    only = [(listed[one] & ~listed[other]).sum() for one, other in [(subject, "accurate"), counts.columns]]
    assert_shows(run.texts["#exposure"], *only, len(run.lists.drop_duplicates(["user_id", "timestamp"])))


@every_outcome
def test_the_code_in_the_report_gives_the_advised_lists(saved, outcome):
    run = saved(outcome)
    advised = {"nothing safe": "accurate", "loss grows": "accurate"}.get(outcome) or SUBJECTS[outcome]
    expected = run.result.recommender(advised).recommend()
    assert expected.equals(run.result.recommender().recommend())
    python, shell, later, *_ = run.texts["pre"]
    with chdir(run.report.parent):
        exec(python, names := {})
        assert CliRunner().invoke(app, shlex.split(shell)[1:]).exit_code == 0
        assert names["lists"].equals(expected) and pd.read_csv("new-lists.csv")["item_id"].equals(expected["item_id"])

    taken = expected[:1].filter(["user_id", "item_id"])
    names |= {"new_rows": taken.assign(timestamp=run.result.data.timestamps.max() + 5), "user_id": taken["user_id"][0]}
    exec(later, names)
    assert names["lists"]["user_id"].nunique() == (1 if outcome == "live" else expected["user_id"].nunique())
    assert names["lists"].merge(taken).empty


def test_the_code_in_the_report_reads_an_online_test_and_checks_again(saved):
    run = saved("ship")
    log = run.result.data.to_frame()
    first_day, last = log["timestamp"].quantile([0.8, 1]).astype(int)
    names = {"log": log, "user_ids": log["user_id"].unique(), "first_day": first_day}
    names["new_rows"] = log.assign(
        timestamp=log["timestamp"] + last - first_day, item_id=log["item_id"].to_numpy()[::-1]
    )
    python, _, _, online, check = run.texts["pre"]
    deal, read = online.splitlines()
    with chdir(run.report.parent):
        exec("\n".join([python, deal, f"test = {read}", check]), names)
    choices = names["test"].table.set_index("metric").loc["choices"]
    assert choices["low"] <= 0 <= choices["high"]  # Both arms got the same.
    assert names["checked"].certificate.main.shipped == run.result.certificate.rung


def test_the_code_in_a_tunings_report_gives_its_lists(shop_tuning, tmp_path):
    tuning = shop_tuning[0]
    report = tuning.save(tmp_path / "run")
    with open_page(report.as_uri()) as (page, _):
        page.goto(report.as_uri())
        python, shell = page.locator("#python, #shell").all_inner_texts()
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
    subject = result.default
    targets = result.heldout.query("split == 'test'").groupby("user_id")["item_id"].agg(set)
    lists = result.lists.groupby(["system", "user_id"])["item_id"].agg(list)
    marks, namesakes = 0, 0
    for example in [each for each in result.info["examples"] if (each["system"] or "discovery") == subject]:
        own = targets[example["user_id"]]
        before, after = (lists[system, example["user_id"]] for system in ["accurate", subject])
        for entries, items, other in [(example["before"], before, after), (example["after"], after, before)]:
            assert [(entry["hit"], entry["shared"]) for entry in entries] == [(i in own, i in other) for i in items]
            marks += len(own.intersection(items))
            namesakes += sum(item ^ 1 in own and item not in own for item in items)
        assert example["more_targets"] == 3
    assert namesakes and render(result, {}, {}).count("<mark>Thing") == marks > 0


def test_without_times_the_examples_speak_of_no_order_and_show_all_that_a_long_list_gains():
    log, items = made_log(300, by_taste=0.9, fashions=1)
    result = nr.run(log.drop(columns="timestamp"), items, k=20, budget=0.2)
    page = render(result, {}, {})
    assert result.outcome == "ship" and "held out at random, as the log has no times" in page
    assert not re.search("Latest in|[Ww]ent on to choose|next choices", page)
    after = [entry for each in result.examples if each.system is None for entry in enumerate(each.after, start=1)]
    incoming = [str(rank) for rank, entry in after if not entry.shared]
    assert re.findall(r'<li value="(\d+)" class="new"', page) == incoming and max(map(int, incoming)) > 10


def test_the_hybrid_of_a_log_without_features_is_shown_with_four_signals():
    page = render(nr.run(made_log(40, by_taste=0.6, fashions=1)[0]), {}, {})
    assert "0.25 itemknn, 0.25 popularity, 0.25 svd, 0.25 novelty" in page and "five" not in page.lower()


def test_a_time_split_is_described_in_dates_and_shows_users_without_a_history():
    log, items = made_log(60, by_taste=0.6, fashions=1)
    log = log[(log["user_id"] > "user-2") | (log["timestamp"] > pd.Timestamp("2024-10-01").timestamp())]
    result = nr.run(log, items, split="time", cut="2024-10-01")
    assert "everything from 2024-10-01 on" in render(result, {}, {})
    assert result.plot("groups").axes[0].get_xticklabels()[-1].get_text() == "no\nhistory"

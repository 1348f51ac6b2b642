"""`check` answers for the shipped rung on later rows, and its result serves and saves as a run does."""

import json
import re
import zipfile
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from chapters import ROOT
from outcomes import START, YEAR, made_log, sittings_log
from scipy.stats import binom
from typer.testing import CliRunner
from worlds import world

import noverec_nb as nr
from noverec_nb.api.cli import app
from noverec_nb.core.messages import collect_notes
from noverec_nb.data.splits import split_random
from noverec_nb.scorers.recommend import recommend
from noverec_nb.scorers.svd import SVD


@cache
def tuned(users=6000):
    shop = world(users)
    return nr.tune(shop.candidates, shop.choices(0), shop.train, shop.items)


def checked(seed, power=0.0, run=None, users=6000, **options):
    shop = world(users)
    later = shop.choices(seed, shop.with_taste_for_hits(power))
    return nr.check(run or tuned(users), later, candidates=shop.candidates, **options)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_after_a_planted_change_the_rung_is_lost_and_the_new_one_keeps_the_budget(seed):
    shop = world()
    changed = shop.with_taste_for_hits(0.5)
    assert shop.true_loss(shop.top_of(tuned().reranker())) < 0.05
    assert shop.true_loss(shop.top_of(tuned().reranker()), changed) > 0.09
    result = checked(seed, power=0.5)
    assert (result.verdict, result.outcome) == ("lost", "step down")
    assert 0 < result.certificate.rung < tuned().certificate.rung
    assert shop.true_loss(shop.top_of(result.reranker()), changed) <= 0.05
    assert result.summary.startswith(
        f"Step down from rung {tuned().certificate.rung} to rung {result.certificate.rung}"
    )
    assert result.lists.equals(result.reranker().apply(shop.candidates))


def test_without_a_change_even_the_boldest_rung_within_the_budget_is_seldom_lost():
    shop = world(1000)
    names = [f"rung-{rung}" for rung in range(len(tuned(1000).certificate.rungs))]
    boldest = [name for name in names if shop.true_loss(shop.top_of(tuned(1000).reranker(name))) <= 0.05][-1]
    results = [checked(seed, users=1000, system=boldest) for seed in range(1, 41)]
    assert sum(each.verdict == "lost" for each in results) <= binom.ppf(0.95, 40, 0.025)
    assert all(each.certificate.rung >= names.index(boldest) for each in results if each.verdict != "lost")


def test_a_rung_stays_if_the_rows_cannot_tell_and_rises_if_a_higher_one_passes():
    shop = world()
    few = nr.check(tuned(), shop.choices(1)[:150], candidates=shop.candidates)
    assert (few.verdict, few.outcome, few.certificate.rung) == ("undecided", "cannot tell", tuned().certificate.rung)
    assert few.lists.equals(tuned().lists)
    higher = checked(1, power=-0.3)
    assert (higher.verdict, higher.outcome) == ("kept", "step up")
    assert higher.certificate.rung > tuned().certificate.rung and higher.certificate.rungs == tuned().certificate.rungs
    assert shop.true_loss(shop.top_of(higher.reranker()), shop.with_taste_for_hits(-0.3)) <= 0.05


def test_the_loss_is_that_of_the_shipped_lists_and_the_report_shows_every_period(tmp_path):
    shop = world()
    checked(1).save(tmp_path / "first")
    second = checked(2, power=0.5, run=tmp_path / "first")
    shipped = nr.Result.load(tmp_path / "first").reranker().apply(shop.candidates)
    later = shop.choices(2, shop.with_taste_for_hits(0.5))
    scores = nr.evaluate({"old": shop.candidates, "new": shipped}, later, metrics="NDCG,Recall")
    losses = second.history.query("test == 'check 2'").set_index("metric")["loss"]
    np.testing.assert_allclose(losses, 1 - scores.loc["new"] / scores.loc["old"])
    assert second.history["test"].unique().tolist() == ["run", "check 1", "check 2"]
    page = second.save(tmp_path / "second").read_text(encoding="utf-8")
    table = re.search(r'<table id="checks".*?</table>', page, re.DOTALL)[0]
    assert all(f"{loss:.1%} (at worst" in table for loss in second.history["loss"])
    assert nr.Result.load(tmp_path / "second") == second


def test_the_command_exits_with_1_on_lost_and_its_folder_serves_the_lower_rung(tmp_path):
    shop = world()
    tuned().save(run := tmp_path / "run")
    shop.candidates.rename(columns={"score": "guess"}).to_csv(offered := tmp_path / "offered.csv", index=False)
    arguments = ["--candidates", str(offered), "--columns", "score=guess"]
    for power, status in [(0, 0), (0.5, 1)]:
        shop.choices(1, shop.with_taste_for_hits(power)).to_csv(later := tmp_path / "later.csv", index=False)
        done = CliRunner().invoke(app, ["check", str(run), str(later), *arguments, "--out", str(run)])
        assert done.exit_code == status, done.stderr
    assert done.stdout.startswith("Step down")
    out = tmp_path / "lists.csv"
    done = CliRunner().invoke(app, ["rerank", str(offered), "--run", str(run), *arguments[2:], "--out", str(out)])
    top = pd.read_csv(out)["item_id"].to_numpy().reshape(-1, 10)
    assert done.exit_code == 0 and shop.true_loss(top, shop.with_taste_for_hits(0.5)) <= 0.05


@pytest.mark.parametrize(
    "change, message",
    [
        ({"candidates": None}, "Pass that model's `candidates`"),
        ({"candidates": lambda table: table.assign(score=-(table.index % 60))}, "only ranks"),
        ({"system": "rung-99"}, "`system` is 'rung-99'"),
        ({"columns": "score=nope"}, "names 'nope'"),
    ],
)
def test_a_check_that_cannot_be_right_is_refused(change, message):
    shop = world(1000)
    given = {name: each(shop.candidates) if callable(each) else each for name, each in change.items()}
    with pytest.raises(nr.InputError, match=message):
        nr.check(tuned(1000), shop.choices(1), **{"candidates": shop.candidates, **given})


def test_rows_that_a_tuning_has_seen_are_history_and_deeper_candidates_are_cut():
    shop = world(1000)
    seen = shop.choices(0).assign(timestamp=START + 100)
    run = nr.tune(shop.candidates.groupby("user_id").head(30), seen, shop.train.assign(timestamp=START), shop.items)
    later = shop.choices(1)[:400].assign(timestamp=1000 * (START + 200))
    with pytest.raises(nr.InputError, match="Pass later rows"):
        nr.check(run, seen, candidates=shop.candidates)
    result = nr.check(run, pd.concat([seen.assign(timestamp=1000 * (START + 100)), later]), candidates=shop.candidates)
    new = later.merge(seen, on=["user_id", "item_id"], how="left").query("timestamp_y.isna()")
    assert result.heldout.query("split == 'test'")["user_id"].tolist() == new["user_id"].tolist()
    assert result.certificate.conditions.depth == 30


CUT = START + int(0.8 * YEAR)


@cache
def shipped(kind):
    log, items = sittings_log() if kind == "live" else made_log(400, by_taste=0.6, fashions=4)
    options = {"live": {"refresh": "live"}, "last": {"split": "last"}, "model": {"model": "ease"}}.get(kind, {})
    early = log[log["timestamp"] < CUT]
    early = early.drop(columns="timestamp") if kind == "untimed" else early
    return nr.run(early, items, budget=0.15, requests=None, **options), log


@pytest.mark.parametrize("kind", ["nightly", "live", "last", "untimed", "model"])
def test_only_later_rows_are_tested_and_the_result_saves_and_serves(kind, tmp_path):
    run, log = shipped(kind)
    result = nr.check(run, log[log["timestamp"] > CUT - 30 * 86_400], system="rung-2")
    end = log["timestamp"][log["timestamp"] < CUT].max()
    first = (end // 86_400 + 1) * 86_400 if run.refresh == "1d" else end + 1
    targets = result.heldout.query("split == 'test'")[["user_id", "item_id"]]
    later = log[(log["timestamp"] >= first) & log["user_id"].isin(run.data.user_ids)]
    assert sorted(map(tuple, targets.to_numpy())) == sorted(map(tuple, later[["user_id", "item_id"]].to_numpy()))
    assert any("count as later" in text for text in result.notes) == (kind == "untimed")
    assert result.trials.equals(run.trials) and result.systems["accurate"].combiner == run.systems["accurate"].combiner
    result.save(tmp_path / "checked")
    loaded = nr.Result.load(tmp_path / "checked")
    assert loaded == result and loaded.summary == result.summary
    rung = f"rung-{result.certificate.rung_for('new visit')}"
    served = loaded.recommender().recommend(visit="new")
    assert served["item_id"].equals(result.recommender(rung).recommend(visit="new")["item_id"])


def test_the_checked_lists_are_those_that_a_refit_serves():
    run, log = shipped("nightly")
    result = nr.check(run, log)
    assert result.certificate.shipped
    lists = result.lists.query("system == 'discovery'")
    lists = lists[lists["timestamp"] == (night := lists["timestamp"].min())]
    model = run.recommender(f"rung-{result.certificate.rung}").refit(log[log["timestamp"] < night])
    assert model.recommend(lists["user_id"].unique(), at=night)["item_id"].tolist() == lists["item_id"].tolist()


def test_the_whole_log_or_its_end_in_any_unit_or_names_give_one_answer():
    run, log = shipped("nightly")
    later = log[log["timestamp"] >= CUT]
    dated = later.assign(timestamp=pd.to_datetime(later["timestamp"], unit="s")).rename(columns={"user_id": "Kunde"})
    whole, *others = [
        nr.check(run, log),
        nr.check(run, later.assign(timestamp=1000 * later["timestamp"]).sample(frac=1, random_state=0)),
        nr.check(run, dated, columns="user=Kunde"),
    ]
    for other in others:
        pd.testing.assert_frame_equal(other.history, whole.history)
    untimed = nr.check(run, later.drop(columns="timestamp"))
    assert untimed.about.test_requests == later["user_id"].nunique() and "count as later" in " ".join(untimed.notes)
    with pytest.raises(nr.InputError, match="Pass later rows"):
        nr.check(whole, log)
    with pytest.raises(nr.InputError, match="`candidates` has no use"):
        nr.check(run, log, candidates=log)


def test_a_situation_without_later_requests_keeps_its_rung():
    run, log = shipped("live")
    result = nr.check(run, log[log["timestamp"] >= CUT + 3600][::4], system="rung-3")
    assert result.certificate.ascents["same visit"].requests == 0 and result.certificate.rung_for("same visit") == 3
    assert "no request in the same visit" in result.summary and result.verdict != "kept"
    assert result.plot("ladder").axes and result.plot("history").axes


def test_folders_of_released_formats(tmp_path):
    for number in [1, 2]:
        zipfile.ZipFile(ROOT / f"tests/format-{number}.zip").extractall(tmp_path / str(number))
    folders = sorted(path.parent for path in tmp_path.rglob("run.json"))
    assert len(folders) > 1
    for folder in folders:
        run = nr.Result.load(folder)
        rng = np.random.default_rng(0)
        later = run.data.events.assign(item_id=lambda rows, rng=rng: rng.permutation(rows["item_id"]))
        later = later.drop(columns="timestamp", errors="ignore")
        if json.loads((folder / "run.json").read_text())["format"] == 1:
            with pytest.raises(nr.InputError, match="without a ladder"):
                nr.check(folder, later)
            continue
        result = nr.check(folder, later, candidates=run.candidates, system="rung-1")
        assert result.certificate.rungs == run.certificate.rungs and result.certificate.shipped
        result.save(tmp_path / "checked")
        assert nr.Result.load(tmp_path / "checked") == result


@pytest.mark.parametrize("through", ["tune", "saved", "model"])
def test_apply_names_check_after_a_retraining_and_not_after_a_refit(through, tmp_path):
    data = nr.load(nr.load().to_frame().groupby("item_id").filter(lambda rows: len(rows) > 10), nr.load())
    split = split_random(data, 0.2, validation=False)

    def candidates(factors, rows):
        return recommend(SVD(factors).fit(rows), rows, k=100)

    if through == "model":
        reranker = nr.run(data, model="svd:factors=16", split="random").reranker("rung-2")
    else:
        reranker = nr.tune(candidates(16, split.train), split.test, split.train).reranker()
    reranker = nr.TunedReranker.load(reranker.save(tmp_path / "model")) if through == "saved" else reranker
    same = candidates(16, data)
    batches = [
        same,
        replace(same, scores=100 * same.scores + 7),
        same.top(30),
        same.at(slice(5)),
        candidates(128, data),
    ]
    said = []
    for batch in batches:
        with collect_notes() as notes:
            reranker.apply(batch)
        said.append(any("nr.check" in text for text in notes))
    assert said == [False] * 4 + [True]

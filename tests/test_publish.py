"""Tables for papers, and pooled runs."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import noverec_nb as nr
from noverec_nb.api.cli import app

TEST = pd.DataFrame({"user_id": range(60), "item_id": 1})


def lists(hits):
    """One item a user: the held-out one for the first `hits` users."""
    return pd.DataFrame({"user_id": range(60), "item_id": np.where(np.arange(60) < hits, 1, 2), "rank": 1})


def test_a_mark_needs_the_corrected_p_value():
    """Five more hits among 60 users give p = .024, which is significant alone and not as one of three."""
    alone = nr.evaluate({"old": lists(20), "new": lists(25)}, TEST, metrics="HitRate", k=1)
    assert alone.significance["p"].item() == pytest.approx(stats.ttest_1samp([1] * 5 + [0] * 55, 0).pvalue)
    assert "| new | **0.4167**† |" in alone.to_paper()
    systems = {"old": lists(20), "new": lists(25), "same": lists(20), "again": lists(20)}
    among_three = nr.evaluate(systems, TEST, metrics="HitRate", k=1).round(4).to_paper()
    assert "| new | **0.4167** |" in among_three and "3 comparisons" in among_three


def test_the_lowest_is_best_where_lower_is_better():
    items = pd.DataFrame({"item_id": [1, 2], "genres": "A"})
    table = nr.evaluate({"even": lists(30), "uneven": lists(50)}, items=items, metrics="Gini", k=1).to_paper()
    assert "Gini@1 ↓" in table and "| even | **0.0000** |" in table


def test_names_stay_text(tmp_path):
    scores = nr.evaluate({r"a_b & 5% \x": lists(1), "<b>|*": lists(2)}, TEST, metrics="MRR")
    assert r"a\_b \& 5\% \textbackslash{}x &" in scores.to_paper("latex")
    assert r"| \<b\>\|\* |" in scores.to_paper()
    lists(3).to_csv(tmp_path / "my_model.csv", index=False)
    TEST.to_csv(tmp_path / "test.csv", index=False)
    arguments = ["evaluate", f"{tmp_path}/my_model.csv", "--test", f"{tmp_path}/test.csv", "--table", "latex"]
    assert r"my\_model & \textbf{0.0500}" in CliRunner().invoke(app, arguments).stdout


def test_repeating_a_run_makes_it_no_surer():
    once = nr.evaluate({"old": lists(20), "new": lists(25)}, TEST, metrics="HitRate", k=1)
    pooled = nr.pool([once] * 5)
    for column in ["difference", "low", "high"]:
        assert pooled.comparisons[column].item() == pytest.approx(once.comparisons[column].item())


def test_the_pooled_error_by_hand():
    runs = [nr.evaluate({"old": lists(20), "new": lists(hits)}, TEST, metrics="HitRate", k=1) for hits in [26, 32]]
    among_users, among_runs = np.var([1] * 6 + [0.5] * 6 + [0] * 48, ddof=1) / 60, np.var([0.1, 0.2], ddof=1) / 2
    assert nr.pool(runs).significance["error"].item() == pytest.approx(np.sqrt(among_users + among_runs))
    assert "**0.4833** ± 0.0707" in nr.pool(runs).to_paper()


def test_results_and_their_folders_are_pooled(shop, shop_run, tmp_path):
    other = nr.run(*shop, seed=1)
    pooled = nr.pool([shop_run, other.save(tmp_path / "run")])
    test = pd.concat([shop_run.metrics, other.metrics]).query("split == 'test'").groupby("system")["NDCG@10"].mean()
    assert pooled["NDCG@10"].to_dict() == pytest.approx(test.to_dict())
    row = pooled.comparisons.set_index(["system", "metric"]).loc["popular", "NDCG@10"]
    assert row["difference"] == pytest.approx(test["popular"] - test["accurate"]) and row["high"] < 0


def test_runs_that_differ_are_not_pooled():
    one, other = (nr.evaluate({name: lists(1)}, TEST) for name in "ab")
    for runs, words in [([one, other], "different systems"), ([one], "two or more"), (one, "two or more")]:
        with pytest.raises(nr.InputError, match=words):
            nr.pool(runs)

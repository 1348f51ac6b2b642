"""Folders of Parquet parts give what one table gives."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import noverec_nb as nr
from noverec_nb.api.cli import app
from noverec_nb.core.messages import collect_notes
from noverec_nb.serve import parts


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_parts(table, folder="night", n=4):
    """As Spark does: with a marker, a checksum file and an empty part."""
    Path(folder).mkdir()
    Path(folder, "_SUCCESS").touch()
    Path(folder, ".part-0.parquet.crc").write_text("x")
    table[:0].to_parquet(f"{folder}/part-empty.parquet")
    for number, rows in table.groupby(table["user_id"].factorize()[0] % n):
        rows.sample(frac=1, random_state=0).to_parquet(f"{folder}/part-{number}.parquet", row_group_size=500)
    return folder


def in_order(lists):
    """pandas 2.2 reads text back from Parquet under another of its types of string."""
    return lists.astype({"user_id": object}).sort_values(["user_id", "rank"], ignore_index=True)


@pytest.mark.parametrize("rows_at_once", [10**6, 1500], ids=["whole", "in pieces"])
def test_parts_are_reranked_and_evaluated_as_one_table(shop_tuning, monkeypatch, rows_at_once):
    monkeypatch.setattr(parts, "ROWS_AT_ONCE", rows_at_once)
    result, candidates, test, train = shop_tuning
    folder, reranker = write_parts(candidates), result.reranker("rung-5")
    expected = in_order(reranker.apply(candidates, exclude=[1, 2]))
    assert in_order(nr.rerank_parts(reranker, folder, exclude=[1, 2])).equals(expected)
    nr.rerank_parts(reranker, folder, "lists", exclude=[1, 2])
    assert in_order(pd.read_parquet("lists")).equals(expected)

    by_parts = nr.evaluate([folder, "lists"], write_parts(test, "test"), train)
    whole = nr.evaluate({"night": candidates, "lists": expected}, test, train)
    assert by_parts.equals(whole) and by_parts.comparisons.equals(whole.comparisons)
    assert by_parts.per_user.equals(whole.per_user)


def test_requests_in_parts(shop_run):
    lists, test = shop_run.lists.query("system == 'accurate'"), shop_run.heldout.query("split == 'test'")
    scores = nr.evaluate(write_parts(lists.reset_index(drop=True)), test, metrics="NDCG")
    expected = shop_run.metrics.query("system == 'accurate' and split == 'test'")["NDCG@10"].item()
    assert scores.iloc[0, 0] == pytest.approx(expected)


def test_a_user_in_two_parts_is_refused_and_the_last_night_stays(shop_tuning):
    result, candidates, *_ = shop_tuning
    folder = write_parts(candidates)
    nr.rerank_parts(result.reranker(), folder, "lists")
    before = pd.read_parquet("lists")
    candidates[:1].assign(item_id=399).to_parquet(f"{folder}/late.parquet")
    with pytest.raises(nr.InputError, match="1 user with rows in several parts, such as late.parquet and part-0"):
        nr.rerank_parts(result.reranker(), folder, "lists")
    assert pd.read_parquet("lists").equals(before) and sorted(map(str, Path().iterdir())) == ["lists", "night"]


def test_a_smaller_night_leaves_no_part_of_the_one_before(shop_tuning):
    result, candidates, *_ = shop_tuning
    result.save("run")
    for folder, n in [("monday", 4), ("tuesday", 2)]:
        write_parts(candidates, folder, n)
        assert CliRunner().invoke(app, f"rerank {folder} --run run --out lists".split()).exit_code == 0
    assert in_order(pd.read_parquet("lists")).equals(in_order(result.lists))
    assert CliRunner().invoke(app, "rerank tuesday --run run --out lists.csv".split()).exit_code == 0
    assert len(pd.read_csv("lists.csv")) == len(result.lists)


def test_notes_are_counted_over_all_parts(shop_tuning):
    result, candidates, *_ = shop_tuning
    with collect_notes() as notes:
        nr.rerank_parts(result.reranker(), write_parts(candidates.query("rank <= 4").assign(rank=1, score=1.0)))
    ties, without_scores, short = notes
    assert ties.endswith("Likewise in 3 more parts.")
    assert without_scores.startswith("300 lists without scores") and short.startswith("300 short")


@pytest.mark.parametrize(
    ("spoil", "out", "words"),
    [
        (lambda: Path("night/notes.txt").touch(), "lists", "holds notes.txt"),
        (lambda: Path("night/part-1.parquet").write_text("cut"), "lists", "Cannot read .*part-1.parquet"),
        (lambda: pd.DataFrame({"a": [1]}).to_parquet("night/odd.parquet"), "lists", "odd.parquet has no user_id"),
        (
            lambda: pd.DataFrame({"user_id": "z", "item_id": [1], "score": np.nan}).to_parquet("night/odd.parquet"),
            "lists",
            "odd.parquet has neither scores nor ranks",
        ),
        (lambda: None, "night", "not an earlier folder of lists"),
        (lambda: None, "night/lists", "within each other"),
    ],
)
def test_bad_folders_are_named(shop_tuning, spoil, out, words):
    result, candidates, *_ = shop_tuning
    write_parts(candidates)
    spoil()
    with pytest.raises(nr.InputError, match=words):
        nr.rerank_parts(result.reranker(), "night", out)
    assert [path.name for path in Path().iterdir()] == ["night"]

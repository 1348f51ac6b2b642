"""The benchmarks still run, and their two sides still agree. No test here looks at a time."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_generator_gives_seeded_long_tailed_logs():
    make_log = runpy.run_path(str(ROOT / "benchmarks" / "synthetic.py"))["make_log"]
    log, items = make_log(500, 1000, 20_000)
    assert len(log) == 20_000 and log["user_id"].nunique() == 500 and not log.duplicated(["user_id", "item_id"]).any()
    assert log["item_id"].isin(items["item_id"]).all() and items["genres"].str.len().all()
    assert log.groupby("user_id")["timestamp"].diff().min() > 0
    assert log["item_id"].value_counts().head(100).sum() > len(log) / 3  # A tenth of the items
    assert log.equals(make_log(500, 1000, 20_000)[0]) and not log.equals(make_log(500, 1000, 20_000, seed=1)[0])
    with pytest.raises(ValueError, match="n_rows"):
        make_log(10, 10, 1000)


@pytest.mark.skipif(os.environ.get("NOVEREC_PEERS") != "1", reason="installs the peers; set NOVEREC_PEERS=1 to run")
def test_tiny_jobs_agree_with_their_peers(tmp_path):
    """One job for each function that has a peer. The file keeps the jobs that were not run."""
    jobs = ["knn-fit", "knn-top", "ease", "mmr-embedding", "dpp-frames", "mmr-shuffled", "metrics", "trials", "svd"]
    jobs += ["apply-one"]
    out = tmp_path / "results.json"
    out.write_text('{"run-20m": {"title": "kept"}}')
    command = [sys.executable, "-m", "benchmarks", "--tiny", "--out", out, *jobs, "rerank-10x"]
    subprocess.run(command, cwd=ROOT, check=True)
    results = json.loads(out.read_text())
    assert all(results[job]["agree"] and results[job]["peer"] for job in jobs)
    assert results.keys() == {*jobs, "rerank-10x", "run-20m"}

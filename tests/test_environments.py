"""The package works on the lowest versions that it states, and beside RecTools."""

import os
import re
import subprocess

import pandas as pd
import pytest
from chapters import ROOT, cells_of, source_of
from conftest import require
from peer_envs import peer_python, requirements

import noverec_nb as nr

# pip must find versions that suit both our requirements and those of RecTools.
INSTALLS = {
    "lowest": re.sub(r">=([0-9.]+)\S*", r"==\1", requirements()),
    "beside-rectools": f"{requirements()} rectools==0.19.0",
}
PYTEST = "-m pytest -q --disable-warnings --show-capture=no -o addopts= -p no:cacheprovider".split()
FOR_TESTS = "pytest hypothesis ipywidgets implicit autograd pyversity polars"


def run_in(name, *arguments):
    """Run Python in that environment, with this checkout's package."""
    require(os.environ.get("NOVEREC_PEERS") == "1", "installs another environment; set NOVEREC_PEERS=1 to run")
    python = peer_python(name, [f"{INSTALLS[name]} {FOR_TESTS}"])
    settings = {"PYTHONPATH": str(ROOT), "NUMBA_CACHE_DIR": str(python.parents[1] / "kernels")}
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST")}
    done = subprocess.run([python, *arguments], cwd=ROOT, env=inherited | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]


@pytest.mark.parametrize("name", INSTALLS)
def test_the_main_job_and_the_quick_tests(name, tmp_path):
    run_in(
        name, "-c", "from noverec_nb.api.cli import main; main()", "run", "movielens-small", "--out", tmp_path / "run"
    )
    theirs, ours = nr.Result.load(tmp_path / "run"), nr.run("movielens-small")
    assert theirs.verdict == ours.verdict == "kept"
    accuracy = [each.metrics.query("system == 'accurate'")["NDCG@10"] for each in [theirs, ours]]
    pd.testing.assert_series_equal(*accuracy, rtol=0.03)
    tests = "@tests/quick.txt" if name == "lowest" else "tests/test_reading.py"
    run_in(name, *PYTEST, "--basetemp", tmp_path / "tests", tests)


def test_the_other_readers_the_policies_and_every_scorer_on_the_lowest_versions(tmp_path):
    every_scorer = "tests/test_own_model.py::test_every_named_scorer_loads_without_a_fit"
    more = [f"tests/test_{name}.py" for name in ["doors", "limits", "cases", "parts", "interactive", "publish"]]
    run_in("lowest", *PYTEST, "--basetemp", tmp_path, *more, every_scorer)


def test_the_guides_rectools_model_gives_the_lists_of_our_puresvd():
    sources = map(source_of, cells_of(ROOT / "nbs/02_guides/02_your_lists.ipynb"))
    (shown,) = [source for source in sources if "class RecToolsSVD" in source]
    check = """
ours = nr.run(data, model="svd:factors=32", min_item=30)
theirs, own = (each.lists.query("system == 'accurate'")["item_id"].to_numpy() for each in [from_rectools, ours])
assert (theirs == own).mean() > 0.99
"""
    run_in(
        "beside-rectools",
        "-c",
        f"import numpy as np, pandas as pd, noverec_nb as nr\ndata = nr.load()\n{shown}\n{check}",
    )

"""The code on a page runs as the built site shows it, and the tutorial runs on other logs than its own."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
from chapters import CHAPTERS, ROOT, address, chapters_in, code_of, data_of
from pages import shown_code

# A page's examples are its notebook's cells, which test_notebooks.py runs. In the catalogue the page imports what the
# notebook defines, and readers copy it, so that runs a second time. test_plain_install.py runs the guides.
# Of any other page only the imports do.
CATALOGUE = [chapter for part in ["scorers", "metrics", "rerank", "interactive"] for chapter in chapters_in(part)]
OTHERS = [chapter for chapter in CHAPTERS if chapter not in CATALOGUE]


def run_as_script(code, folder):
    (folder / "copied.py").write_text(code, encoding="utf-8")
    environment = os.environ | {"MPLBACKEND": "agg"}
    done = subprocess.run([sys.executable, "copied.py"], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("chapter", CATALOGUE, ids=address)
def test_a_pages_code_runs_when_copied(chapter, real_data, tmp_path):
    for name in data_of(chapter):
        real_data(name)
    run_as_script(shown_code(chapter), tmp_path)


@pytest.mark.parametrize("chapter", OTHERS, ids=address)
def test_a_page_defines_every_name_that_it_uses(chapter):
    code = shown_code(chapter)
    ruff = [Path(sys.executable).parent / "ruff", "check", "--isolated", "--select", "F821", "-"]
    done = subprocess.run(ruff, input=code, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    for statement in ast.parse(code).body:
        if isinstance(statement, ast.ImportFrom) and statement.module.startswith("noverec_nb"):
            exec(ast.unparse(statement), {})


def test_the_code_is_found_on_the_page():
    code = shown_code(ROOT / "nbs/05_rerank/03_mmr.ipynb")
    assert "import numpy as np" in code and "from noverec_nb.rerank.mmr import MMR" in code and "class MMR" not in code


@pytest.mark.parametrize("timed", [True, False], ids=["times and items", "two columns"])
def test_the_tutorial_works_with_the_readers_own_log(shop, timed, tmp_path):
    log, items = shop
    log = log.assign(item_id="sku-" + log["item_id"].astype(str))
    (log if timed else log[["user_id", "item_id"]]).to_csv(tmp_path / "ratings.csv", index=False)
    items.assign(item_id="sku-" + items["item_id"].astype(str)).to_csv(tmp_path / "items.csv", index=False)
    own = 'nr.read("ratings.csv", items="items.csv")' if timed else 'nr.read("ratings.csv")'
    printed = run_as_script(code_of(chapters_in("start")[0]).replace('nr.load("movietweetings-100k")', own), tmp_path)
    assert ("1. Thing " if timed else "1. sku-") in printed
    assert (tmp_path / "tutorial-run/report.html").exists()

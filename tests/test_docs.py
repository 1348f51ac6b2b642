"""What the README and the guides tell you to type works."""

import base64
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from chapters import CHAPTERS, ROOT, cells_of, chapters_in, outputs_of, prose_of
from conftest import require
from distributed import LocalCluster
from typer.testing import CliRunner

import noverec_nb as nr
from noverec_nb.api.cli import app
from noverec_nb.data.splits import split_last
from noverec_nb.scorers.neighbours import ItemKNN
from noverec_nb.scorers.recommend import recommend

GUIDES = [ROOT / "nbs/index.ipynb", *chapters_in("start", "guides")]
FENCE = re.compile(r"^ *```.*\n([\s\S]*?)^ *```$", re.MULTILINE)
OPEN_TUTORIAL = 'pip install -e ".[lab]" && jupyter lab --notebook-dir nbs nbs/00_start/01_tutorial.ipynb'
BENCHMARKS = "python -m benchmarks"
# Commands that are run elsewhere, and by what.
ELSEWHERE = {
    "python3 -m venv .venv && source .venv/bin/activate && pip install -e .": "tests/test_plain_install.py",
    OPEN_TUTORIAL: "tests/test_jupyterlab.py",
    "noverec run": "tests/test_plain_install.py",
    'python3 -m venv .venv && .venv/bin/pip install -e ".[dev]" && .venv/bin/pytest -n 2 @tests/quick.txt': ".ci/run",
    ".venv/bin/pytest -n 2": ".ci/run",
    "pip install implicit": "tests/test_plain_install.py",
    'pip install -e ".[dask]"': "tests/test_plain_install.py",
    ".ci/site": ".ci/run",
    "pip install rectools": "tests/test_environments.py",
    "nr.run(data, model=...)": "tests/test_own_model.py",
    "dask scheduler --host 127.0.0.1 --no-dashboard &": "tests/test_cluster.py",
    "dask worker tcp://127.0.0.1:8786 --host 127.0.0.1 &": "tests/test_cluster.py",
}


def typed_in(chapter):
    """Each line of a fenced block, and each inline command or call that has arguments."""
    prose = prose_of(chapter)
    lines = [line.strip() for block in FENCE.findall(prose) for line in block.splitlines() if line.strip()]
    command = r"noverec \w+ .+|(python3?|pip|pytest|dask) .+|\.(ci|venv)/\S*\w( .+)?|nr\.\w+\(.+\)"
    inline = [text for text in re.findall("`(.+?)`", FENCE.sub("", prose)) if re.fullmatch(command, text)]
    return [line for line in lines + inline if line not in ELSEWHERE]


def benchmarks_in(chapter):
    """The arguments of its benchmark commands that name jobs, on tiny inputs. test_benchmarks.py runs the rest."""
    lines = [shlex.split(line, comments=True) for line in typed_in(chapter) if line.startswith(BENCHMARKS)]
    return sorted({(*(word for word in words[3:] if word != "--tiny"), "--tiny") for words in lines} - {("--tiny",)})


@pytest.fixture
def names(shop, tmp_path, monkeypatch):
    """Work in a folder with the files that the guides mention; gives the variables that they mention."""
    monkeypatch.chdir(tmp_path)
    log, items = shop
    data = nr.read(log, items=items)
    split = split_last(data)
    lists = recommend(ItemKNN().fit(split.train), split.train, 50).to_frame()
    tables = {"ratings": log, "sales": log, "items": items, "als": lists}
    tables["products"] = items.assign(price=1 + items["item_id"] % 7, brand=items["item_id"] % 20)
    tables["customers"] = log[["user_id"]].drop_duplicates().assign(age=["young", "old"] * 150)
    tables |= {
        "newer": log[log["timestamp"] > 2000],
        "later": lists,
        "tonight": lists,
        "withdrawn": items[["item_id"]][:5],
    }
    tables["orders"] = log.assign(timestamp=pd.Timestamp("2024-04-30") + pd.to_timedelta(log["timestamp"], "min"))
    tables["this-week"] = log.assign(timestamp=log["timestamp"] + 10_000, item_id=(log["item_id"] + 3) % 400)
    Path("rules.toml").write_text("[rules]\nat_most = { genres = 4 }")
    Path("tonight-parts").mkdir()
    lists.to_parquet("tonight-parts/part-0.parquet")
    tables |= {part: getattr(split, part).to_frame() for part in ["train", "validation", "test"]}
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)
    return {"nr": nr, "data": data, "first": lists, "second": lists.query("rank > 5")}


def noverec(line):
    done = CliRunner().invoke(app, shlex.split(line, comments=True)[1:])
    assert done.exit_code == 0, f"{line}\n{done.output}"


@pytest.mark.parametrize("guide", list(filter(typed_in, GUIDES)), ids=lambda path: path.stem)
def test_what_a_guide_says_to_type_works(guide, names, shop_run):
    for line in typed_in(guide):
        if line.startswith("nr."):
            eval(line, names)
        elif "--scheduler" in line:  # On a free port, and on the small log.
            settings = {"host": "127.0.0.1", "protocol": "tcp", "scheduler_port": 0, "dashboard_address": None}
            with LocalCluster(n_workers=1, processes=False, **settings) as cluster:
                noverec(re.sub(r"tcp://\S+", cluster.scheduler_address, line) + " ratings.csv --items items.csv")
        elif line.startswith("noverec "):
            for folder in {"FOLDER", "noverec-run"}.intersection(line.split()):
                shop_run.save(folder)
            noverec(line)
        else:
            assert line.startswith(BENCHMARKS), f"No test runs this: {line}"


@pytest.mark.parametrize("arguments", [each for guide in GUIDES for each in benchmarks_in(guide)], ids=" ".join)
def test_a_guides_benchmark_command_works(arguments):
    require(os.environ.get("NOVEREC_PEERS") == "1", "installs the peers; set NOVEREC_PEERS=1 to run")
    subprocess.run([sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT, check=True)


def test_the_commands_that_are_run_elsewhere_are_still_in_the_guides():
    prose = "\n".join(map(prose_of, GUIDES))
    assert [
        command for command, runner in ELSEWHERE.items() if command not in prose or not (ROOT / runner).exists()
    ] == []


def test_the_readme_is_the_landing_page():
    def words(text):
        return re.findall(r"[^\W_]+", re.sub(r"<!--.*?-->|!\[.*\)|^```.*|^#\|.*", "", text, flags=re.MULTILINE))

    shown, figures = [], []
    for cell in cells_of(ROOT / "nbs/index.ipynb"):
        source = "".join(cell["source"])
        shown += [] if "#| echo: false" in source else [re.sub(r"\]\((?!\w+:|#)", "](nbs/", source)]
        shown += outputs_of(cell, "text/markdown")
        figures += map(base64.b64decode, outputs_of(cell, "image/png"))
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert words(readme) == words("\n".join(shown)), "run nbdev-readme"
    assert [(ROOT / path).read_bytes() for path in re.findall(r"!\[.*\]\((.+)\)", readme)] == figures, (
        "run nbdev-readme"
    )


def test_links_work_in_the_repository():
    pages = {path: path.read_text(encoding="utf-8") for path in ROOT.glob("*.md")}
    pages |= {path: prose_of(path) for path in CHAPTERS}
    links = [(path, link) for path, text in pages.items() for link in re.findall(r"\]\(([^#:)\s]+)[#)]", text)]
    assert links and [(path.name, link) for path, link in links if not (path.parent / link).exists()] == []

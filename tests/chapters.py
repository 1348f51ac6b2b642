"""The book's notebooks, as the tests read them."""

import json
import multiprocessing
import os
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
CHAPTERS = [ROOT / "nbs/index.ipynb", *sorted(ROOT.glob("nbs/[0-9]*/*.ipynb"))]


def chapters_in(*parts):
    """The chapters of the parts with these names, such as "course"."""
    return [chapter for chapter in CHAPTERS if chapter.parent.name.partition("_")[2] in parts]


def cells_of(chapter):
    return json.loads(chapter.read_text(encoding="utf-8"))["cells"]


def source_of(cell):
    return "".join(cell["source"])


def code_of(chapter):
    return "\n".join(source_of(cell) for cell in cells_of(chapter) if cell["cell_type"] == "code")


def outputs_of(cell, kind):
    return ["".join(output["data"][kind]) for output in cell.get("outputs", []) if kind in output.get("data", {})]


def prose_of(chapter):
    """Its Markdown, typed or generated."""
    parts = [
        [source_of(cell)] if cell["cell_type"] == "markdown" else outputs_of(cell, "text/markdown")
        for cell in cells_of(chapter)
    ]
    return "\n\n".join(text for part in parts for text in part)


def data_of(chapter):
    """The data sets that it needs from outside."""
    lines = re.findall(r"^# Needs data: (.+)$", code_of(chapter), re.MULTILINE)
    return [name for line in lines for name in line.split(", ")]


def address(chapter):
    """Its page, from the root of the site."""
    return (chapter.parent.relative_to(ROOT / "nbs") / re.sub(r"^\d+_", "", f"{chapter.stem}.html")).as_posix()


# Importing these takes longer than most chapters do, so each chapter's process is forked from one that has them.
_LIBRARIES = """chapters nbdev.test numba.cpython.listobj numba.np.arraymath pandas pyarrow.parquet pytest rich.progress
scipy.signal scipy.stats seaborn sklearn.decomposition typer.testing""".split()


def _execute(chapter, home, log):
    import numba
    from nbdev.test import test_nb

    if "#| export" not in code_of(chapter):  # The other workers keep the cores busy, so more threads only cost time.
        os.environ["NUMBA_NUM_THREADS"] = "1"
        numba.config.reload_config()
    os.chdir(home)
    with open(log, "w") as file:
        for stream in [sys.__stdout__, sys.__stderr__]:
            os.dup2(file.fileno(), stream.fileno())
    passed, _ = test_nb(chapter, skip_flags=["notest"], force_flags=[], basepath=home, save=True, cell_timeout=None)
    sys.exit(not passed)


def execute(chapter, home, log):
    """Run a chapter in a process of its own, and store its outputs. True if it passed; otherwise `log` says why."""
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    multiprocessing.set_forkserver_preload(_LIBRARIES)
    process = context.Process(target=_execute, args=(chapter, home, log))
    process.start()
    process.join()
    return process.exitcode == 0

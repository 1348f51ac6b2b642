"""Every chapter runs in a process of its own, and the package is what the chapters export."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from chapters import CHAPTERS, ROOT, cells_of, code_of, data_of, execute

TOOLS = Path(sys.executable).parent
# A part's code imports only from those before it here.
PARTS = "core data scorers metrics rerank pipeline experiment search store serve interactive present api _book".split()


def modules_under(root):
    return {path.relative_to(root): path.read_text(encoding="utf-8") for path in root.glob("noverec_nb/**/*.py")}


def printed(chapter):
    """The words and the numbers of the text that a chapter's cells show, apart from notes."""
    outputs = [
        output for cell in cells_of(chapter) for output in cell.get("outputs", []) if output.get("name") != "stderr"
    ]
    shown = [output.get("data", {"text/plain": output.get("text")}) for output in outputs]
    parts = [each.get("text/markdown") or each.get("text/plain", "") for each in shown if "image/png" not in each]
    text = " ".join(part for part in map("".join, parts) if not part.startswith("Note: "))
    text = re.sub(r"( at )?0x[0-9a-f]+|<IPython.*?>", "", text)
    number = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
    return re.sub(number, " ", text).split(), [float(found) for found in re.findall(number, text)]


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_chapter_runs(chapter, real_data, tmp_path):
    for name in data_of(chapter):
        real_data(name)
    copy = tmp_path / chapter.relative_to(ROOT)
    copy.parent.mkdir(parents=True)
    shutil.copy(chapter, copy)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copy(ROOT / "nbs/references.bib", tmp_path / "nbs")
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    assert execute(copy, tmp_path, log := tmp_path / "log.txt"), log.read_text(encoding="utf-8")
    if os.environ.get("NOVEREC_STRICT"):  # Other library versions may print or round otherwise, so only CI compares.
        (words, numbers), (stored_words, stored_numbers) = printed(copy), printed(chapter)
        assert words == stored_words, "the stored outputs are stale: run .ci/chapter on it"
        assert numbers == pytest.approx(stored_numbers, rel=0.01, abs=0.0011), "the stored outputs are stale"


def test_exports_are_current(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([TOOLS / "nbdev-export"], cwd=tmp_path, check=True)
    assert modules_under(ROOT) == modules_under(tmp_path), "run nbdev-export"


def test_each_chapter_exports_its_own_module_into_its_part():
    targets = {chapter: re.findall(r"^#\| default_exp (\S+)", code_of(chapter), re.M) for chapter in CHAPTERS}
    modules = [module for found in targets.values() for module in found]
    assert len(modules) == len(set(modules))
    for chapter, found in targets.items():
        part = chapter.parent.name.partition("_")[2]
        assert all(module == "__init__" or module.lstrip("_").startswith(f"{part}.") for module in found), chapter


def test_a_part_imports_only_from_the_parts_above_it():
    crossings = []
    for path in ROOT.glob("noverec_nb/*/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.level == 2 or (node.module or "").startswith("noverec_nb")):
                crossings.append((path, node.module.removeprefix("noverec_nb.").split(".")[0]))
    assert crossings
    assert [(path, part) for path, part in crossings if PARTS.index(part) > PARTS.index(path.parent.name)] == []

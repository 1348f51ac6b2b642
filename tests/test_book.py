"""The book keeps its shape: numbering, exercises, citations, a whole reference, and code with one thought a line."""

import ast
import inspect
import re
from importlib import import_module

import pytest
from chapters import CHAPTERS, ROOT, cells_of, chapters_in, code_of, outputs_of, prose_of, source_of

import noverec_nb as nr
from noverec_nb._book.source import modules, options, public
from noverec_nb._book.works import works
from noverec_nb.interactive import bandits, policies, reinforcement
from noverec_nb.rerank.names import RERANKERS
from noverec_nb.scorers.names import SCORERS

LIBRARY = {
    name: ast.parse((ROOT / name.replace(".", "/")).with_suffix(".py").read_text(encoding="utf-8"))
    for name in modules()
}


def test_the_numbering_has_no_gaps():
    parts = sorted(ROOT.glob("nbs/[0-9]*"))
    assert [int(part.name[:2]) for part in parts] == list(range(len(parts)))
    for part in parts:
        numbers = [int(chapter.name[:2]) for chapter in sorted(part.glob("*.ipynb"))]
        assert numbers == list(range(1, len(numbers) + 1)), part.name


@pytest.mark.parametrize("chapter", chapters_in("course"), ids=lambda path: path.stem)
def test_a_chapter_of_the_course_ends_with_exercises_whose_answers_are_folded_and_assert(chapter):
    cells = cells_of(chapter)
    start = next(at for at, cell in enumerate(cells) if "## Exercises" in source_of(cell))
    questions = cells[start::2]
    answers = cells[start + 1 :: 2]
    assert len(questions) == len(answers) in (2, 3)
    for number, (question, answer) in enumerate(zip(questions, answers, strict=True), start=1):
        assert f"**{number}.**" in source_of(question)
        assert source_of(answer).startswith("# Answer\n# ") and "assert " in source_of(answer)
        assert answer["metadata"] == {"jupyter": {"source_hidden": True}}, "collapse the cell in JupyterLab"


def test_every_figure_is_stored():
    cells = [(chapter.name, cell) for chapter in CHAPTERS for cell in cells_of(chapter)]
    drawing = [(name, cell) for name, cell in cells if re.search(r"^#\| fig-alt", source_of(cell), re.MULTILINE)]
    assert drawing and [name for name, cell in drawing if not outputs_of(cell, "image/png")] == []


def test_the_tutorial_shows_no_asserts():
    assert "assert" not in code_of(chapters_in("start")[0])


def test_the_bibliography_holds_just_what_is_cited_and_each_citation_names_its_authors_and_year():
    known = {work.key: work for work in works(ROOT / "nbs/references.bib")}
    prose = "\n".join(map(prose_of, CHAPTERS))
    cited = re.findall(r"\[([^][]+)\]\(\S*06_bibliography\.ipynb#(\w+)\)", prose)
    assert {key for _, key in cited} == set(known)
    for text, key in cited:
        assert re.sub("[()]", "", text) == f"{known[key].authors} {known[key].fields.get('year', '')}".strip()
    assert re.findall(rf"@(?:{'|'.join(known)})\b", prose) == []


def test_every_public_name_has_a_docstring():
    def undocumented(body, home):
        for node in public(body):
            yield from [] if ast.get_docstring(node) else [f"{home}.{node.name}"]
            yield from undocumented(node.body, f"{home}.{node.name}") if isinstance(node, ast.ClassDef) else []

    assert [name for home, tree in LIBRARY.items() for name in undocumented(tree.body, home)] == []


def test_every_option_of_a_top_level_function_is_explained():
    functions = [getattr(nr, name) for name in dir(nr) if name.islower()]
    assert [(each.__name__, option.name) for each in functions for option in options(each) if not option.meaning] == []


def test_the_reference_has_whatever_the_course_and_the_guides_import():
    reference = "\n".join(map(prose_of, chapters_in("reference")[:2]))
    shown = [cell for chapter in chapters_in("start", "course", "guides") for cell in cells_of(chapter)]
    code = "\n".join(source_of(cell) for cell in shown if cell["cell_type"] == "code")
    missing = []
    for module, names in re.findall(r"^from (noverec_nb\.[a-z]\w*\.\w+) import (.+)$", code, re.MULTILINE):
        for name in names.split(", "):
            if callable(getattr(import_module(module), name)) and f"#api-{name})" not in reference:
                missing.append(f"{module}.{name}")
    assert missing == []


def test_the_map_has_a_row_for_every_method():
    sections = prose_of(ROOT / "nbs/02_guides/09_map.ipynb").split("\n## ")
    mapped = {}
    for section in sections:
        row_labels = " ".join(re.findall(r"^\| \[(.+?)\]", section, re.MULTILINE))
        mapped[section.partition("\n")[0]] = set(re.findall("`(.+?)`", row_labels))
    classes = [
        item for home in [policies, bandits, reinforcement] for item in inspect.getmembers(home, inspect.isclass)
    ]
    playable = {name for name, kind in classes if issubclass(kind, policies.Policy) and not inspect.isabstract(kind)}
    assert mapped["Scorers"] == {*SCORERS, "Hybrid"}
    assert mapped["Re-rankers"] == set(RERANKERS)
    assert mapped["Interactive policies"] == playable


def test_the_library_does_not_use_the_books_helpers():
    for name, tree in LIBRARY.items():
        imported = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        assert "._book." in name or not any("_book" in module for module in imported), name


def test_an_assignment_does_one_thing():
    packed = [
        f"{chapter.parent.name}/{chapter.stem}: {ast.unparse(node)}"
        for chapter in CHAPTERS
        for node in ast.walk(ast.parse(code_of(chapter)))
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
    ]
    assert packed == []


def test_no_function_needs_over_twenty_names_of_its_own():
    def own_names(function):
        names = {each.id for each in ast.walk(function) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store}
        return len(names - {argument.arg for argument in ast.walk(function.args) if isinstance(argument, ast.arg)})

    functions = [(home, node) for home, tree in LIBRARY.items() for node in ast.walk(tree)]
    sizes = {f"{home}.{node.name}": own_names(node) for home, node in functions if isinstance(node, ast.FunctionDef)}
    assert {name: size for name, size in sizes.items() if size > 20} == {}

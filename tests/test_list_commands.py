"""`evaluate`, `rerank` and `blend`: what they print, what they write and what they refuse."""

import json
import subprocess
import sys
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from typer.testing import CliRunner

import noverec_nb as nr
from noverec_nb.api.cli import app
from noverec_nb.data import ranked
from noverec_nb.present.files import write_table

FILES = {
    "good.csv": "user_id,item_id,score\nu1,a,3\nu1,b,2\nu1,c,1\nu2,b,2\nu2,a,1\n",
    "poor.csv": "user_id,item_id,rank\nu1,b,0\nu1,a,1\nu2,c,0\n",
    "test.csv": "user_id,item_id\nu1,a\nu2,b\n",
    "items.csv": "item_id,genres\na,A\nb,A\nc,B\n",
    "strangers.csv": "user_id,item_id,rank\n0,a,1\n",
    "bare.csv": "u1,a,1\nu1,b,2\n",
    "positions.csv": "user_id,item_id,rank\nu1,0,1\n",
}
ODD = ["<script>", "$x^$", "[red]", "=1+1", "007"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        Path(name).write_text(content)


def noverec(line):
    return CliRunner().invoke(app, line.split())


def test_help_imports_no_numerical_library():
    code = "import sys, noverec_nb.api.cli; print(sys.modules.keys() & {'numpy', 'pandas', 'numba'})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_rerank_is_the_function_even_after_its_namesake_package_is_imported():
    code = "from noverec_nb.rerank.mmr import MMR; import noverec_nb as nr; assert callable(nr.rerank)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_several_files_are_measured_and_compared():
    done = noverec("evaluate good.csv poor.csv --test test.csv --metrics MRR --json --comparisons pairs.csv")
    assert json.loads(done.stdout) == {"good": {"MRR@10": 1}, "poor": {"MRR@10": 0.25}}
    assert pd.read_csv("pairs.csv").iloc[0, :4].tolist() == ["poor", "good", "MRR@10", -0.75]
    printed = noverec("evaluate good.csv poor.csv --test test.csv").stdout
    assert "Difference from good" in printed and "-0.7500" in printed and "undecided" in printed


def test_default_metrics_are_those_that_the_inputs_allow():
    accuracy = ["NDCG@10", "MRR@10", "Precision@10", "Recall@10", "HitRate@10", "MAP@10"]
    assert list(nr.evaluate("good.csv", "test.csv")) == accuracy
    assert list(nr.evaluate("good.csv", items="items.csv")) == ["ILD@10", "Coverage@10"]
    table = nr.evaluate("good.csv", train="test.csv")
    assert list(table) == ["NoveltyPop@10", "ILD@10", "Coverage@10"] and "no item features" in " ".join(table.notes)


def test_systems_come_from_a_column_or_from_files_with_one_stem():
    both = pd.concat([pd.read_csv("poor.csv").assign(system=name) for name in ["x", "y"]])
    assert nr.evaluate(both, "test.csv")["MRR@10"].to_dict() == {"x": 0.25, "y": 0.25}
    Path("old").mkdir()
    Path("old/good.csv").write_text(FILES["poor.csv"])
    assert nr.evaluate(["good.csv", "old/good.csv"], "test.csv")["MRR@10"].to_dict() == {
        "good.csv": 1,
        "old/good.csv": 0.25,
    }


def test_ranks_win_over_scores_that_contradict_them():
    distances = pd.DataFrame({"user_id": "u1", "item_id": list("abc"), "score": [0.1, 0.2, 0.9], "rank": [1, 2, 3]})
    assert "".join(nr.rerank(distances, "items.csv", diversity=0.01)["item_id"]) == "abc"
    assert "contradict" in nr.evaluate(distances, "test.csv").notes[0]


def test_columns_gives_the_ranks_of_a_file_without_a_header():
    assert nr.evaluate("bare.csv", "test.csv", columns="rank=3")["MRR@10"].item() == 0.5


def test_lists_without_a_hit_score_zero():
    assert nr.evaluate("positions.csv", "test.csv").iloc[0].tolist() == [0] * 6


@pytest.mark.parametrize(
    "line, message",
    [
        ("evaluate strangers.csv --test test.csv", "strangers shares no user with test.csv"),
        ("evaluate positions.csv --test test.csv --items items.csv", "No item of positions is in the catalogue"),
        ("evaluate good.csv", "Pass `test` (--test)"),
        ("evaluate good.csv --test test.csv --metrics ILD", "ILD@10 needs item features"),
        ("evaluate good.csv --test test.csv --metrics NCDG", "no metric named 'NCDG'"),
        ("evaluate good.csv good.csv --test test.csv", "given twice"),
        ("evaluate test.csv --test test.csv", "neither scores nor ranks"),
        ("evaluate bare.csv --test test.csv", "user=1,item=2,rank=3"),
        ("evaluate missing.csv --test test.csv", "missing.csv does not exist"),
        ("evaluate good.csv --test . --per-user out.csv", "parts of one table"),
        ("evaluate good.csv --test test.csv --per-user test.csv", "one of the inputs"),
        ("rerank positions.csv --items items.csv --out out.csv", "No item of positions is in the catalogue"),
        ("rerank good.csv --out out.csv", "Pass `items`"),
        ("rerank good.csv --items items.csv --diversity 1.5 --out out.csv", "`diversity` is 1.5"),
        ("rerank good.csv --items items.csv --method mmr:colour=red", "the options are"),
        ("rerank good.csv --items items.csv --out ./good.csv", "one of the inputs"),
        ("rerank good.csv --items items.csv --out out.docx", ".csv, .parquet or .xlsx"),
        ("rerank good.csv --items items.csv --out test.csv/out.csv", "test.csv"),
        ("blend good.csv poor.csv --weights 1", "for each of: good, poor"),
        ("blend good.csv poor.csv --weights 1,x", "--weights is '1,x'"),
    ],
)
def test_bad_input_gets_one_message_and_status_2_and_writes_nothing(line, message):
    done = noverec(line)
    assert done.exit_code == 2 and not done.stdout
    assert done.stderr.count("error:") == 1 and message in done.stderr.splitlines()[-1]
    assert {path.name: path.read_text() for path in Path().iterdir()} == FILES


def test_lists_too_large_to_hold_are_refused(monkeypatch):
    monkeypatch.setattr(ranked, "MAX_CELLS", 5)
    with pytest.raises(nr.InputError, match="2 lists of up to 3 items, over the size limit"):
        nr.rerank("good.csv", "items.csv")


def test_rerank_takes_options_and_a_diversity_for_each_user():
    def order(**options):
        return "".join(nr.rerank("good.csv", "items.csv", **options)["item_id"])

    assert order(diversity=pd.Series({"u2": 0, "u1": 1, "u3": 0})) == order(method="mmr:diversity=1") == "acbba"
    assert order(diversity=1, aggregate="mean", k=2) == "acba"
    for options, message in [({"diversity": {"u1": 1}}, "such as 'u2'"), ({"colour": 1}, "no option `colour`")]:
        with pytest.raises(nr.InputError, match=message):
            order(**options)


def test_blend_weights_go_by_order_or_by_name():
    blended = nr.blend(["good.csv", "poor.csv"], [1, 3], k=1)
    assert blended.to_numpy().tolist() == [["u1", "b", 0.875, 1], ["u2", "c", 0.75, 1]]
    assert blended.equals(nr.blend(["good.csv", "poor.csv"], {"poor": 3, "good": 1}, k=1))


def test_odd_ids_come_back_as_typed_in_every_format():
    pd.DataFrame({"user_id": "=u", "item_id": ODD, "rank": range(5)}).to_csv("[red].csv", index=False)
    pd.DataFrame({"item_id": ODD, "genres": "A"}).to_csv("odd.csv", index=False)
    for suffix in ["csv", "parquet", "xlsx"]:
        noverec(f"rerank [red].csv --items odd.csv --out new/out.{suffix}")
        assert nr.rerank(f"new/out.{suffix}", "odd.csv")["item_id"].tolist() == ODD
    assert "[red]" in noverec("evaluate [red].csv --items odd.csv").stdout


def test_free_text_is_never_a_formula():
    table = pd.DataFrame({"item_id": [2**60, 1, 2, 3], "title": ["=1+1", "@x", "#N/A", "\x1b[2J"], "score": -1.5})
    write_table(table, "out.csv")
    assert pd.read_csv("out.csv")["title"][:2].tolist() == ["'=1+1", "'@x"]
    write_table(table, "out.xlsx")
    cells = list(openpyxl.load_workbook("out.xlsx").active.iter_rows(min_row=2))
    assert [[cell.data_type for cell in row] for row in cells] == [["s", "s", "n"]] * 4
    assert [cell.value for cell in cells[0]] == [str(2**60), "=1+1", -1.5]


def test_an_interrupted_write_leaves_the_earlier_file_whole(monkeypatch):
    def interrupted(frame, path, **options):
        path.write_text("half")
        raise KeyboardInterrupt

    Path("out.parquet").write_text("earlier")
    monkeypatch.setattr(pd.DataFrame, "to_parquet", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_table(pd.DataFrame({"a": [1]}), "out.parquet")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {**FILES, "out.parquet": "earlier"}

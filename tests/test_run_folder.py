"""The commands around a run, and the folder that it writes."""

import json
import shutil
from io import StringIO
from pathlib import Path

import pandas as pd
import pytest
from openpyxl import load_workbook
from typer.testing import CliRunner

import noverec_nb as nr
from noverec_nb.api import result as result_module
from noverec_nb.api.cli import app
from noverec_nb.core.ids import TEXT
from noverec_nb.serve.served import FITTED
from noverec_nb.store.runs import write_run

ODD_IDS = ["<script>", "$x^$", "[red]", "=1+1", "007", "NA", 'a,"b"', "crème"]


def noverec(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def contents(folder):
    """Every file but the fitted state, which `recommend` leaves behind to start faster."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != FITTED]
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def made(shop, tmp_path_factory):
    """A run on files in which the most popular items, and some users, have ids and titles that look like markup."""
    home, odd = tmp_path_factory.mktemp("made"), dict(enumerate(ODD_IDS))
    log, items = (table.assign(item_id=table["item_id"].map(lambda item: odd.get(item, f"i{item}"))) for table in shop)
    log["user_id"] = log["user_id"].replace({f"u{280 + at}": text for at, text in odd.items()})
    log.to_csv(home / "[red]$x^$<b>.csv", index=False)
    items.assign(title="=<script>$x^$" + items["title"]).to_csv(home / "items.csv", index=False)
    done = noverec("run", home / "[red]$x^$<b>.csv", "--items", home / "items.csv", "--out", home / "run")
    assert done.exit_code == 0, done.output
    return home / "run", done


def test_the_folder_has_the_promised_files_and_columns(made):
    folder, done = made
    columns = {
        "comparisons": "system reference metric difference low high verdict",
        "lists": "system user_id item_id score rank timestamp",
        "heldout": "split user_id item_id timestamp",
        "metrics": "system split NDCG@10 MRR@10 Precision@10 Recall@10 HitRate@10 MAP@10 NoveltyPop@10 ILD@10 "
        "Coverage@10 Gini@10 TailHits@10",
    }
    assert {name: " ".join(pd.read_csv(folder / f"{name}.csv")) for name in columns} == columns
    assert json.loads((folder / "run.json").read_text())["format"] == 3
    assert len(list(folder.glob("figures/*.png"))) == 13
    assert done.stdout.startswith(nr.Result.load(folder).summary) and "note:" in done.stderr


def test_users_text_stays_text(made, tmp_path):
    folder, done = made
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page and "[red]$x^$&lt;b&gt;" in page
    assert "[red]$x^$<b>" in done.stdout
    assert set(ODD_IDS) <= set(nr.Result.load(folder).lists["user_id"])
    printed = pd.read_csv(StringIO(noverec("recommend", folder).stdout), dtype=str, keep_default_na=False)
    assert {"'" * (text == "=1+1") + text for text in ODD_IDS} <= set(printed["user_id"]) and printed[
        "title"
    ].str.startswith("'=").all()
    noverec("recommend", folder, "--user", "=1+1", "--explain", "--out", tmp_path / "why.xlsx")
    cells = [cell for row in load_workbook(tmp_path / "why.xlsx").active for cell in row]
    assert "=1+1" in [cell.value for cell in cells] and {cell.data_type for cell in cells} == {"s", "n"}


def test_a_loaded_run_saves_to_the_same_bytes_and_keeps_added_files(made, tmp_path):
    folder = shutil.copytree(made[0], tmp_path / "run")
    (folder / "mine").mkdir()
    (folder / "mine" / "notes.txt").write_text("keep me")
    before = contents(folder)
    nr.Result.load(folder).save(folder)
    assert contents(folder) == before and list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("where", [(result_module, "render"), (Path, "rename")], ids=["writing", "swapping"])
def test_an_interrupted_save_leaves_the_earlier_run_whole(made, shop_run, tmp_path, monkeypatch, where):
    folder, original = shutil.copytree(made[0], tmp_path / "run"), getattr(*where)

    def interrupted(first, *others):
        if isinstance(first, Path) and first.name != "new":
            return original(first, *others)
        raise KeyboardInterrupt

    monkeypatch.setattr(*where, interrupted)
    monkeypatch.setattr(result_module, "figures_of", lambda run: ["exposure"])
    with pytest.raises(KeyboardInterrupt):
        shop_run.save(folder)
    assert contents(folder) == contents(made[0]) and list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["run", "nowhere.csv"], "nowhere.csv does not exist"),
        (["run", "--k", "0"], "`k` is 0"),
        (["run", "few.csv"], "too small"),
        (["run", "few.csv", "--split", "time"], "no timestamps"),
        (["run", "--out", "few.csv"], "not an earlier run"),
        (["run", "--out", "few.csv/run"], "is a file"),
        (["recommend", "."], "not a saved run"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    Path("few.csv").write_text("user_id,item_id\nann,a\nann,b\n")
    done = noverec(*arguments)
    assert (done.exit_code, done.stdout, done.stderr.count("error:")) == (2, "", 1) and words in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["few.csv"]


def test_a_damaged_or_newer_run_is_refused(made, tmp_path):
    folder = shutil.copytree(made[0], tmp_path / "run")
    (folder / "data.npz").write_bytes(b"PK\x03\x04cut short")
    assert "damaged" in noverec("recommend", folder).stderr
    (folder / "run.json").write_text((folder / "run.json").read_text().replace('"format": 3', '"format": 4'))
    assert "Upgrade" in noverec("recommend", folder).stderr


@pytest.mark.parametrize("name", ["lists.csv", "metrics.csv", "data.npz", "data.json"])
def test_a_cut_or_swapped_file_is_noticed(made, shop_run, tmp_path, name):
    folder = shutil.copytree(made[0], tmp_path / "run")
    (other := tmp_path / "other").mkdir()
    write_run(other, shop_run)
    lines = (folder / name).read_bytes().splitlines(keepends=True)
    (folder / name).write_bytes(b"".join(lines[:-3]) if name.endswith("csv") else (other / name).read_bytes())
    with pytest.raises(nr.InputError, match=f"damaged.*{name}"):
        nr.Result.load(folder)


def test_saving_over_another_kind_of_run_leaves_none_of_its_files_and_all_of_yours(made, tmp_path):
    folder, result = shutil.copytree(made[0], tmp_path / "run"), nr.Result.load(made[0])
    (folder / "tuned.csv").write_text("mine")
    lists, targets = result.lists.query("system == 'accurate'"), result.heldout.query("split == 'test'")
    tuning = nr.tune(lists, targets, result.data.before(lists["timestamp"].min()), k=3)
    assert nr.Result.load(tuning.save(folder)) == tuning and not (folder / "figures/hybrid.png").exists()
    result.save(folder)
    assert contents(folder) == contents(made[0]) | {Path("tuned.kept.csv"): b"mine"}


def test_tune_prints_json_and_saves_lists(made, tmp_path):
    result = nr.Result.load(made[0])
    result.lists.query("system == 'accurate'").to_csv(tmp_path / "mine.csv", index=False)
    result.heldout.query("split == 'test'").to_csv(tmp_path / "held.csv", index=False)
    log = result.data.to_frame()
    log[log["timestamp"] < result.lists["timestamp"].min()].to_csv(tmp_path / "train.csv", index=False)
    files = ["--validation", tmp_path / "held.csv", "--train", tmp_path / "train.csv", "--out", tmp_path / "out.csv"]
    outcome = json.loads(noverec("tune", tmp_path / "mine.csv", *files, "--k", 3, "--json").stdout)
    assert f"is {outcome['verdict']}" in outcome["summary"]
    assert len(pd.read_csv(tmp_path / "out.csv")) == 3 * result.info["data"]["test_requests"]


@pytest.fixture
def format_1(tmp_path):
    """A run folder, less its report and figures, and the lists that its systems served. Commit 412764c wrote both."""
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    return tmp_path / "run", pd.read_csv(tmp_path / "served.csv", dtype={"user_id": TEXT})


def test_a_folder_of_format_1_opens_whole_and_is_not_changed(format_1, tmp_path):
    folder, before = format_1[0], contents(format_1[0])
    result, written = nr.Result.load(folder), json.loads((folder / "run.json").read_text())
    assert written["format"] == 1 and result.notes == written["notes"]
    for name in written["columns"]:
        assert getattr(result, name).to_csv(index=False, lineterminator="\r\n").encode() == before[Path(f"{name}.csv")]
    assert result.summary.startswith("These figures look ahead") and result.roles.baseline == "itemknn"
    assert nr.Result.load(result.save(tmp_path / "again")) == result and contents(folder) == before
    shown = result.explore(system="accurate").values
    stored = result.metrics.query("system == 'accurate' and split == 'validation'").iloc[0]
    assert shown == pytest.approx(stored[list(shown)].to_dict())


@pytest.mark.parametrize("option", ["min_user", "min_item"])
def test_a_folder_of_format_1_with_minimum_counts_opens(format_1, option):
    """Such a folder holds the thinned data, and the checksum of the whole log."""
    path = format_1[0] / "run.json"
    written = json.loads(path.read_text())
    written["options"][option], written["data"]["checksum"] = 2, "0" * 64
    path.write_text(json.dumps(written))
    assert nr.Result.load(path.parent).info["options"][option] == 2


def test_a_folder_of_format_1_serves_the_lists_that_it_served(format_1):
    folder, served = format_1
    result = nr.Result.load(folder)
    assert all(result.chosen[knob] for knob in ["novelty", "correction", "diversity"])
    for system, expected in served.groupby("system"):
        lists = result.recommender(system).recommend().drop(columns="title")
        pd.testing.assert_frame_equal(lists, expected.drop(columns="system").reset_index(drop=True), rtol=1e-5)

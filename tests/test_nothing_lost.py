"""Saving harms nothing of the user's, and a finished run is kept."""

import os
import signal
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib as mpl
import pandas as pd
import pytest
from threadpoolctl import threadpool_info
from typer.testing import CliRunner

import noverec_nb as nr
from noverec_nb.api import result as result_module
from noverec_nb.api.cli import app
from noverec_nb.core.kernels import in_parallel
from noverec_nb.present.figures import png
from noverec_nb.present.files import write_table
from noverec_nb.store.runs import RUN

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions and signals")


def noverec(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.fixture
def folder(shop_run, tmp_path, monkeypatch):
    """A saved run in the working directory. Runs are saved with one figure, to be quick."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(result_module, "figures_of", lambda run: ["exposure"])
    monkeypatch.setattr(result_module, "render", lambda *parts: "report")
    return shop_run.save(tmp_path / "noverec-run").parent


@posix
def test_a_folder_keeps_its_mode_and_an_open_file_goes_on(folder, shop_run):
    folder.chmod(0o700)
    (folder / "metrics.csv").write_text("edited")
    with open(folder / "figures" / "log.txt", "w") as log:
        shop_run.save(folder)
        log.write("later")
    assert (folder / "figures/log.txt").read_text() == "later" and folder.stat().st_mode & 0o777 == 0o700
    assert (folder / "metrics.kept.csv").read_text() == "edited" and nr.Result.load(folder) == shop_run


def test_a_file_that_appears_in_an_empty_folder_during_a_save_is_kept(tmp_path):
    (folder := tmp_path / "run").mkdir()
    with RUN.replacing(folder):
        (folder / "notes.txt").write_text("mine")
    assert (folder / "notes.txt").read_text() == "mine"


KILLED = """
import os, pathlib, sys
from noverec_nb.store.runs import RUN

rename, left = pathlib.Path.rename, [int(sys.argv[1])]

def dying(*paths):
    left[0] -= 1
    return rename(*paths) if left[0] else os._exit(9)

pathlib.Path.rename = dying
with RUN.replacing("noverec-run") as draft:
    RUN.seal(draft, {"format": 2, "versions": {"noverec_nb": ""}, "data": {"checksum": ""}})
"""


@pytest.mark.parametrize("rename", [1, 2, 3])
def test_the_next_save_tidies_up_after_a_killed_one(folder, shop_run, rename):
    (folder / "notes.txt").write_text("mine")
    assert subprocess.run([sys.executable, "-c", KILLED, str(rename)]).returncode == 9
    shop_run.save(folder)
    assert list(folder.parent.iterdir()) == [folder] and (folder / "notes.txt").read_text() == "mine"


def test_a_result_stays_if_it_cannot_take_its_place(folder, shop_run, monkeypatch):
    def refuse(*paths):
        raise PermissionError("in use")

    Path("lists.csv").write_text("old")
    monkeypatch.setattr(Path, "rename", refuse)
    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(nr.InputError, match="in use.*noverec-run-1"):
        shop_run.save(folder)
    assert nr.Result.load(folder) == nr.Result.load("noverec-run-1") == shop_run
    with pytest.raises(nr.InputError, match="lists-1.csv"):
        write_table(pd.DataFrame({"new": [1]}), "lists.csv")
    assert [Path(name).read_text() for name in ["lists.csv", "lists-1.csv"]] == ["old", "new\n1\n"]


def test_the_tables_stay_if_the_report_fails(folder, shop_run, monkeypatch):
    monkeypatch.setattr(result_module, "render", lambda *parts: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="noverec-run-1"):
        shop_run.save(folder)
    assert nr.Result.load("noverec-run-1") == shop_run and (folder / "report.html").exists()


def test_no_input_and_no_run_on_other_data_is_replaced(folder, shop, shop_run):
    assert "is an input" in noverec("run", folder / "heldout.csv").stderr
    shop[0].iloc[::2].to_csv("half.csv", index=False)
    assert "now in noverec-run-1" in noverec("run", "half.csv").stderr
    assert nr.Result.load("noverec-run-1") == shop_run
    assert noverec("run", "half.csv", "--k", "5").exit_code == 0 and not Path("noverec-run-2").exists()
    assert "one of the inputs" in noverec("recommend", folder, "--out", "half.csv").stderr
    assert len(pd.read_csv("half.csv")) == len(shop[0].iloc[::2])


def test_a_place_that_cannot_be_written_is_found_before_the_work(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "mkdir", refuse)  # Permissions would not stop an administrator.
    for arguments in [["run", "no.csv", "--out", tmp_path / "a/run"], ["blend", "no.csv", "--out", tmp_path / "a.csv"]]:
        assert "Cannot write in" in noverec(*arguments).stderr


def test_a_changed_report_is_noted(folder, caplog):
    (folder / "report.html").write_text("cut")
    nr.Result.load(folder)
    assert "report.html is missing or not as it was written" in caplog.text


@pytest.mark.parametrize("name, size", [("lists.csv", 50_003), ("lists.csv", None), ("data.npz", None)])
def test_damage_to_a_folder_of_format_1_is_noticed(folder, name, size):
    zipfile.ZipFile(Path(__file__).parent / "format-1.zip").extractall("old")
    path = Path("old/run", name)
    lines = path.read_bytes().splitlines(keepends=True)
    cut = path.read_bytes()[:size] if size else b"".join(lines[:-30])
    path.write_bytes((folder / name).read_bytes() if name == "data.npz" else cut)
    with pytest.raises(nr.InputError, match="damaged"):
        nr.Result.load("old/run")


def test_an_id_that_is_a_formula_is_written_as_text_and_read_back(tmp_path):
    formulas, others = ["=1+1", "+SUM(A1)", "-2|cmd", "@a!b", "'=1"], ["-5", "+49", "@ann", "'a", "a=b"]
    write_table(pd.DataFrame({"user_id": 1, "item_id": formulas + others}), tmp_path / "log.csv")
    written = [line[2:] for line in (tmp_path / "log.csv").read_text().splitlines()[1:]]
    assert written == ["'" + text for text in formulas] + others
    assert set(nr.read(tmp_path / "log.csv").item_ids) == {*formulas, *others}


def test_calls_from_several_threads_leave_the_settings_as_they_were(shop_run):
    def settings():
        return [each["num_threads"] for each in threadpool_info()], dict(mpl.rcParams)

    in_parallel(abs, [1])
    before, second_inside, first_left = settings(), threading.Event(), threading.Event()
    first_inside = threading.Event()
    with ThreadPoolExecutor(2) as threads:  # The call that began first ends first.
        first = threads.submit(in_parallel, lambda _: (first_inside.set(), second_inside.wait()), [0])
        first_inside.wait()
        threads.submit(in_parallel, lambda _: (second_inside.set(), first_left.wait()), [0])
        first.result()
        first_left.set()
        assert len(set(threads.map(lambda _: png(shop_run, "exposure"), range(4)))) == 1
    assert settings() == before


@posix
def test_ctrl_c_does_not_wait_for_a_job():
    release, ended = threading.Event(), []

    def long_job(_):
        release.wait(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        ended.append(release.wait(20))

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        in_parallel(long_job, [0])
    signal.signal(signal.SIGINT, usual)
    assert not ended
    release.set()

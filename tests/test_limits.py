"""Input past a limit is refused before it takes the memory, and faults outside the package get a clear answer."""

import ast
import configparser
import importlib
import os
import pkgutil
import re
import subprocess
import sys
import threading
import tracemalloc
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chapters import ROOT
from numba.extending import is_jitted
from threadpoolctl import ThreadpoolController

import noverec_nb as nr
from noverec_nb.core import kernels
from noverec_nb.data import files
from noverec_nb.store import folders
from noverec_nb.store.config import read_config


def test_a_small_file_takes_little_memory(save):
    path = save("user_id,item_id\n" + "1,2\n" * 6)
    nr.read(path)
    tracemalloc.start()
    nr.read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000


def test_feather_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    batch = pa.record_batch({"user_id": np.zeros(10**6, np.int8), "item_id": np.zeros(10**6, np.int8)})
    with pa.ipc.new_file(
        tmp_path / "log.feather", batch.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as file:
        for _ in range(51):
            file.write(batch)
    monkeypatch.setattr(pa.ipc.RecordBatchFileReader, "get_batch", lambda *_: pytest.fail("a batch was unpacked"))
    with pytest.raises(nr.InputError, match="size limit of 50,000,000 rows"):
        nr.read(tmp_path / "log.feather")


def test_a_table_that_is_huge_only_once_decoded_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_DECODED", 10_000_000)
    table = pa.table({"user_id": np.arange(100_000), "item_id": pa.repeat("x" * 200, 100_000)})
    pq.write_table(table, tmp_path / "log.parquet")
    for source in [tmp_path / "log.parquet", table.to_reader(1000)]:
        with pytest.raises(nr.InputError, match="size limit of 0.01 GB decoded"):
            nr.read(source)
    monkeypatch.setattr(files, "MAX_ROWS", 5)
    with pytest.raises(nr.InputError, match="size limit of 5 rows"):
        nr.read(pa.table({"user_id": [1], "item_id": [list(range(6))]}))


@pytest.mark.parametrize("depth", [101, 5000, 50_000])
def test_deep_nesting_is_refused(save, depth):
    for nested in ["[" * depth + "]" * depth, '{"a":' * depth + "1" + "}" * depth]:
        with pytest.raises(nr.InputError, match="nested over the limit of 100 levels"):
            nr.read(save(f'{{"user_id": 1, "item_id": 2, "more": {nested}}}\n', "log.jsonl"))
    key = "a." * depth + "a"
    for text in [f"k = {'[' * depth}{']' * depth}", f"k = {'{a=' * depth}1{'}' * depth}", f"{key} = 1", f"[{key}]"]:
        with pytest.raises(nr.InputError, match="nested over the limit of 100 levels"):
            read_config(save(text, "config.toml"), ["k"])
    with pytest.raises(nr.InputError, match="is not a saved"):
        nr.Recommender.load(save("[" * depth, "model/model.json").parent)


def test_json_lines_that_share_no_field_are_refused(save):
    with pytest.raises(nr.InputError, match="5,000 different fields"):
        nr.read(save("".join(f'{{"user {number}": 1}}\n' for number in range(5000)), "log.jsonl"))


def test_a_nul_byte_is_named(save):
    with pytest.raises(nr.InputError, match="line 2, column 'item_id'.*NUL byte"):
        nr.read(save("user_id,item_id\n1,a\0b\n"))
    with pytest.raises(nr.InputError, match="NUL bytes from byte 2 on"):
        nr.read(save("user_id,item_id\n1,2\n".encode("utf-16-le")))


def test_workers_keep_to_one_blas_thread_where_the_limit_is_each_threads_own(monkeypatch):
    class OpenMP:
        """A BLAS that remembers its limit for each thread, as an OpenMP build does."""

        user_api = "blas"
        threading_layer = "openmp"
        prefix = filepath = "libopenblas"
        own = threading.local()

        @property
        def num_threads(self):
            return getattr(self.own, "limit", 2)

        def set_num_threads(self, limit):
            self.own.limit = limit

        def info(self, **options):
            return {"user_api": "blas", "prefix": self.prefix, "filepath": self.prefix, "num_threads": self.num_threads}

    blas = OpenMP()
    monkeypatch.setattr(kernels, "_blas", lambda: ThreadpoolController._from_controllers([blas]))
    monkeypatch.setattr(kernels, "_per_thread", kernels._per_thread.__wrapped__)
    assert kernels.in_parallel(lambda _: blas.num_threads, range(8)) == [1] * 8 and blas.num_threads == 2


@pytest.mark.parametrize("kept", [0, 20])
def test_a_damaged_cache_of_kernels_is_made_again(tmp_path, kept):
    def run():
        code = "from noverec_nb.core.ids import find; import pandas as pd; print(find(pd.Index([1, 2]), [2]))"
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)

    run()
    for path in (cached := list(tmp_path.rglob("*.nbi" if kept else "*.nb?"))):
        path.write_bytes(path.read_bytes()[:kept])
    assert run().stdout == "[1]\n" and cached and all(path.stat().st_size > kept for path in cached)


def test_a_killed_save_is_undone_even_if_its_lock_file_is_gone(tmp_path):
    drawer = folders.Folder("drawer", "drawer.json", format=1, maker="this test")
    (old := tmp_path / ".top-killed/old").mkdir(parents=True)
    (old.parent / "noverec.saving").touch()
    drawer.seal(old, {"format": 1, "versions": {"noverec_nb": "any"}})
    (old / "mine.txt").write_text("kept")
    with drawer.replacing(tmp_path / "top") as draft:
        assert (draft.parent / "noverec.saving").exists()
    assert [path.name for path in tmp_path.iterdir()] == ["top"] and (tmp_path / "top/mine.txt").read_text() == "kept"


def test_a_denied_folder_is_tried_once(tmp_path, monkeypatch):
    tries = []

    def denied(*arguments):
        tries.append(arguments)
        raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(Path, "mkdir", denied)
    with pytest.raises(nr.InputError, match="Access is denied"):
        folders.check_writable(tmp_path / "run")
    assert len(tries) == 1


def test_a_kernel_calls_only_kernels_of_its_own_module_or_of_core():
    """A greedy re-ranker's gain is no kernel: its loop is cached under a hash of every module that it can call."""
    crossings = set()
    for found in [each for each in pkgutil.walk_packages(nr.__path__, "noverec_nb.") if "._" not in each.name]:
        module = importlib.import_module(found.name)
        foreign = {
            name
            for name, each in vars(module).items()
            if is_jitted(each) and each.__module__ != found.name and ".core." not in each.__module__
        }
        for node in ast.walk(ast.parse(Path(module.__file__).read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef):
                if any("kernel" in ast.unparse(each) for each in node.decorator_list):
                    crossings |= {
                        (found.name, each.id) for each in ast.walk(node) if getattr(each, "id", "") in foreign
                    }
    assert crossings == set()


def test_every_library_that_is_imported_is_declared():
    def plain(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    settings = configparser.ConfigParser()
    settings.read(ROOT / "settings.ini")
    lines = [line for key, line in settings["DEFAULT"].items() if "requirements" in key and "dev" not in key]
    declared = set(map(plain, " ".join(lines).split()))
    imported = set()
    for path in [path for path in ROOT.glob("noverec_nb/**/*.py") if "_book" not in path.parts]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            imported |= {alias.name for alias in node.names} if isinstance(node, ast.Import) else set()
            imported |= {node.module} if isinstance(node, ast.ImportFrom) and not node.level else set()
    outside = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names - {"noverec_nb"}
    outside -= {"IPython"}  # Imported only where it already runs
    homes = packages_distributions()
    assert "numpy" in outside
    assert {name for name in outside if not declared & set(map(plain, homes.get(name, [name])))} == set()

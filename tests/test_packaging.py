"""The package works when installed, away from the checkout, and starts lightly."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import noverec_nb as nr

ROOT = Path(__file__).parents[1]
OFFLINE_RUN = """
import sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError("the network was used")

sys.addaudithook(refuse)
from importlib.metadata import entry_points
import noverec_nb

assert noverec_nb.__file__.startswith(sys.argv.pop(1))
entry_points(group="console_scripts")["noverec"].load()()
"""


def test_a_read_only_wheel_install_runs_offline(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "noverec_nb", source / "noverec_nb", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["pyproject.toml", "setup.py", "settings.ini", "MANIFEST.in", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, source)
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    installed = sorted(site.rglob("*"))
    for name in ["movielens-small", "movietweetings-100k"]:
        assets = list(site.glob(f"noverec_nb/assets/{name}/*"))
        assert "TERMS.md" in [path.name for path in assets] and sum(path.stat().st_size for path in assets) < 1.5e6
    environment = os.environ | {"PYTHONPATH": str(site), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-B", "-c", OFFLINE_RUN, site, "run"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    said = nr.Result.load(tmp_path / "noverec-run").summary
    assert said.startswith("Ship the setting") and "Lists made each night" in said
    assert sorted(site.rglob("*")) == installed and list(tmp_path.glob("cache/**/*.nbi"))


def test_compiled_kernels_are_reused_by_the_next_process():
    code = (
        "import numpy as np, noverec_nb.core.lists as m; m.top_k(np.eye(3), 1); print(len(m._top_k.stats.cache_hits))"
    )
    runs = [subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True) for _ in range(2)]
    assert runs[1].stdout == "1\n"


def test_help_loads_no_heavy_library():
    code = "from noverec_nb.api.cli import main; main()"
    done = subprocess.run([sys.executable, "-X", "importtime", "-c", code, "--help"], capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "recommend" in done.stdout and "typer" in loaded
    assert not loaded & {"numpy", "pandas", "numba", "matplotlib", "nbdev"}

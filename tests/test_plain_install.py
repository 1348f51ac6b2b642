"""The README, the tutorial and the guides run as the site shows them, with only what each says to install.

The package is installed from a wheel, away from the checkout. There is no folder of data, and no network.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest
from chapters import ROOT, address, chapters_in
from conftest import require
from filelock import FileLock
from pages import page_of, shown_code
from peer_envs import peer_python, requirements

import noverec_nb as nr

README = ROOT / "nbs/index.ipynb"
OFFLINE = """
import sys

def refuse(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", "localhost", None):
        raise RuntimeError(f"the network was used: {arguments}")

sys.addaudithook(refuse)
"""


def asked_for(chapter):
    """What a page says to install beside the package. The tutorial is opened by the README's line for JupyterLab."""
    if chapter in chapters_in("start"):
        return requirements("lab")
    said = [code.get_text() for code in page_of(chapter).select("p code")]
    found = [re.fullmatch(r'pip install (?:-e "\.\[(\w+)\]"|(?!rectools)(\w+))', text) for text in said]
    return " ".join(each[2] or requirements(each[1]) for each in found if each)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that holds the installed package alone. All workers share it, and its compiled kernels."""
    require(os.environ.get("NOVEREC_PEERS") == "1", "installs other environments; set NOVEREC_PEERS=1 to run")
    base = tmp_path_factory.getbasetemp()
    home = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "plain"
    with FileLock(f"{home}.lock"):
        if not home.exists():
            source = home / "source"
            shutil.copytree(ROOT / "noverec_nb", source / "noverec_nb", ignore=shutil.ignore_patterns("__pycache__"))
            for name in ["pyproject.toml", "setup.py", "settings.ini", "MANIFEST.in", "README.md", "LICENSE"]:
                shutil.copy(ROOT / name, source)
            install = "install --quiet --no-deps --no-index --no-build-isolation --target".split()
            subprocess.run([sys.executable, "-m", "pip", *install, home / "site", source], check=True)
    return home / "site"


def run_plainly(site, more, folder, *arguments):
    """Run Python with the package, its requirements and `more`."""
    python = peer_python("plain", [f"{requirements()} {more}"])
    (folder / "sitecustomize.py").write_text(OFFLINE)
    settings = {name: value for name, value in os.environ.items() if not name.startswith(("NOVEREC", "PYTEST"))}
    settings |= {"PYTHONPATH": f"{site}{os.pathsep}{folder}", "MPLBACKEND": "agg", "NUMBA_NUM_THREADS": "1"}
    settings |= {"NUMBA_CACHE_DIR": str(site.parent / "kernels"), "XDG_CACHE_HOME": str(site.parent / "cache")}
    installed = sorted(site.rglob("*"))
    done = subprocess.run([python, *arguments], cwd=folder, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sorted(site.rglob("*")) == installed, "an install may be read-only"
    return done.stdout


def test_the_readmes_commands_and_code(site, tmp_path):
    for name in ["movielens-small", "movietweetings-100k"]:
        assets = list(site.glob(f"noverec_nb/assets/{name}/*"))
        assert "TERMS.md" in [path.name for path in assets] and sum(path.stat().st_size for path in assets) < 1.5e6
    for command in ["noverec run", "noverec recommend noverec-run --out lists.csv"]:
        assert command in page_of(README).get_text()
        run_plainly(site, "", tmp_path, site / "bin/noverec", *command.split()[1:])
    said = nr.Result.load(tmp_path / "noverec-run").summary
    assert said.startswith("Ship the setting") and "made each night" in said
    assert (tmp_path / "lists.csv").stat().st_size and list(site.parent.glob("kernels/**/*.nbi"))
    assert run_plainly(site, "", tmp_path, "-c", f"{shown_code(README)}\nprint(result.summary)").strip() == said


@pytest.mark.parametrize("chapter", chapters_in("start", "guides"), ids=address)
def test_a_guide_runs_as_it_is_shown(chapter, site, tmp_path):
    (tmp_path / "copied.py").write_text(shown_code(chapter), encoding="utf-8")
    run_plainly(site, asked_for(chapter), tmp_path, "copied.py")


def test_what_a_page_does_not_ask_for_is_not_there(site, tmp_path):
    assert asked_for(ROOT / "nbs/02_guides/03_production.ipynb") == "implicit"
    lacking = "from importlib.util import find_spec; print(any(map(find_spec, ['implicit', 'IPython', 'distributed'])))"
    assert run_plainly(site, "", tmp_path, "-c", lacking) == "False\n"

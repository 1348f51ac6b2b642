"""Environments for peer libraries whose requirements clash with ours. The benchmarks use them too.

Each is built on first use, in the user's cache folder. `python tests/peer_envs.py NAME...` builds some ahead of time.
"""

import configparser
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

# For each peer, the arguments of each `pip install`. pip is used because it honours a machine's local wheels.
PEERS = {
    "ranx": [
        "numpy==2.2.6 pandas==2.3.3 numba==0.61.2 scipy==1.15.3 seaborn rich tabulate orjson lz4 cbor2 ir-datasets",
        "--no-deps ranx==0.3.21",
    ],
    "rectools": ["rectools==0.19.0 pandas==2.3.3"],
    "tea-tasting": ["tea-tasting==1.14.0"],
    "lenskit": ["torch==2.13.0 lenskit==2025.8.1 pandas==2.3.3"],
}


def requirements(extra=""):
    """What the package needs, or one of its extras."""
    settings = configparser.ConfigParser()
    settings.read(Path(__file__).parents[1] / "settings.ini")
    return " ".join(settings["DEFAULT"][f"{extra}_requirements".lstrip("_")].split())


def _environment(**settings):
    """Our variables, without those that would put our packages on the peer's path."""
    return {name: value for name, value in os.environ.items() if name not in {"PYTHONPATH", "PYTHONHOME"}} | settings


def peer_python(peer, installs=None):
    """The interpreter of the environment that holds `peer`. `installs` describes a peer that `PEERS` lacks."""
    installs = installs or PEERS[peer]
    recipe = hashlib.sha256(repr((installs, sys.version)).encode()).hexdigest()[:12]
    home = user_cache_path("noverec_nb") / "peers" / f"{peer}-{recipe}"
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{home}.lock"):  # Parallel test workers wait for the one that builds.
        if not (home / "ready").exists():
            venv.create(home, clear=True, symlinks=os.name != "nt")
            pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
            for arguments in installs:
                subprocess.run([*pip, *arguments.split()], check=True, env=_environment())
            (home / "ready").touch()
    return python


def run_peer(peer, script, *arguments, **settings):
    """Run `script` in the peer's environment, with these environment `settings`, and return what it prints."""
    command = [peer_python(peer), Path(script), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=_environment(**settings)).stdout


if __name__ == "__main__":
    for name in sys.argv[1:] or PEERS:
        print(peer_python(name))

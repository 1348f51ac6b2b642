"""The package starts lightly."""

import subprocess
import sys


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

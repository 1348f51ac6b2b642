"""Time one side of one job in this process: `python -m benchmarks.worker MODULE FUNCTION INPUT OUTPUT SECONDS`.

The function takes the input arrays, prepares what is not timed, and returns the call to time. It runs in the peers'
environments too, so it needs only NumPy and pandas.
"""

import json
import re
import sys
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

Arrays = Mapping[str, Any]
Call = Callable[[], Any]


def table(given: Arrays, name: str) -> pd.DataFrame:
    """The arrays named `name.column`, as a DataFrame."""
    return pd.DataFrame({key.split(".")[1]: given[key] for key in given if key.startswith(f"{name}.")}, copy=False)


def measure(call: Call, seconds: float) -> tuple[Any, dict[str, float]]:
    """Call twice, and on until `seconds` have passed; only once if that takes twice `seconds`. The quickest counts."""
    runs: list[tuple[float, float]] = []
    while sum(wall for wall, _ in runs) <= seconds * (2 if len(runs) == 1 else 1):
        output, wall, cpu = None, time.perf_counter(), time.process_time()
        output = call()
        runs.append((time.perf_counter() - wall, time.process_time() - cpu))
    # `getrusage` would count the memory of the parent process too.
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
    return output, {"seconds": min(runs)[0], "cpu_seconds": min(runs)[1], "first_seconds": runs[0][0], "peak_mb": peak}


if __name__ == "__main__":
    module, function, source, target, seconds = sys.argv[1:]
    with np.load(source) as arrays:
        call = getattr(import_module(f"benchmarks.{module}"), function)(dict(arrays))
    output, figures = measure(call, float(seconds))
    np.save(f"{target}.npy", np.asarray(output, float))
    Path(f"{target}.json").write_text(json.dumps(figures))

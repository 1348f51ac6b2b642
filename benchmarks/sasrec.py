"""RecTools' SASRec beside `accurate`, on the last window of the replay: `python -m benchmarks.sasrec [DATA ...]`.

SASRec's dropout and epochs are chosen on the second validation window. Both sides are then fitted on all rows before
the last window, serve the same requests from the same histories, and are judged by `nr.evaluate`.
"""

import argparse
import json
import os
import subprocess
import time
from dataclasses import replace
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import noverec_nb as nr
from noverec_nb.data.folds import Fold
from noverec_nb.data.replay import Replay
from noverec_nb.search.choices import targets_table

from .__main__ import ROOT, hardware, peer_python

INSTALLS = ["torch==2.13.0 rectools[torch]==0.19.0 pandas==2.3.3"]
RESULTS = ROOT / "benchmarks" / "sasrec.json"


def as_arrays(fold: Fold, name: str) -> dict[str, Any]:
    """A fold's training rows, histories and targets, each as user and item codes in order of time."""
    served = np.isin(np.arange(len(fold.asked)), fold.users)
    tables = {"train": fold.train, "asked": fold.asked.past, "targets": fold.targets}
    arrays = {}
    for role, data in tables.items():
        rows = slice(None) if role == "train" else served[data.users]
        arrays |= {f"{name}_{role}.user_id": data.users[rows], f"{name}_{role}.item_id": data.items[rows]}
    return arrays


def run_sasrec(validation: Fold, test: Fold) -> tuple[pd.DataFrame, dict[str, float]]:
    """SASRec's lists for the test fold, and its epochs and processor times."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        owners = {"validation_users": validation.asked.askers}
        np.savez(folder / "input.npz", **as_arrays(validation, "validation"), **as_arrays(test, "test"), **owners)
        command = [peer_python("sasrec", INSTALLS), "-m", "benchmarks.sasrec_peer", folder]
        subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True)
        rows = pd.read_csv(folder / "lists.csv")
        figures = json.loads((folder / "figures.json").read_text())
    asked = test.asked
    lists = {
        "user_id": asked.user_ids[rows["user_id"]],
        "timestamp": asked.asked_at[rows["user_id"]],
        "item_id": asked.item_ids[rows["item_id"]],
        "rank": rows["rank"],
    }
    return pd.DataFrame(lists), figures


def compare_on(name: str) -> dict[str, Any]:
    """One data set's row of results."""
    data = nr.load(name)
    start = time.process_time()
    result = nr.run(data, refresh="live")
    choosing = time.process_time() - start
    replay = Replay(result.data)
    *_, validation = replay.folds("validation")
    *_, test = replay.folds("test")

    lists = {}
    figures = {}
    pipeline = result.pipeline("accurate")
    following = pipeline.components.under(replay)
    for system, components in {"accurate": following, "accurate, counters stopped": pipeline.components}.items():
        start = time.process_time()
        fitted = replace(pipeline, components=components.fit(test.train))
        lists[system] = test.asked.table(fitted(test.asked, test.users))
        figures[system] = {"choosing_cpu_seconds": choosing, "cpu_seconds": time.process_time() - start}
    lists["SASRec"], figures["SASRec"] = run_sasrec(validation, test)

    targets = targets_table(test, test.users)
    table = nr.evaluate(lists, targets, metrics="NDCG", reference="SASRec")
    for row in table.comparisons.itertuples():
        figures[row.system] |= {"low": row.low, "high": row.high}
    systems = {system: {"NDCG@10": table.loc[system, "NDCG@10"], **figures[system]} for system in lists}
    about = {"users": targets["user_id"].nunique(), "hardware": hardware(), "date": str(date.today())}
    return about | {"installed": " ".join(INSTALLS), "systems": systems}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sasrec", description=__doc__)
    parser.add_argument("data", nargs="*", default=["ml-100k", "movielens-small"], help="known data sets or folders")
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in parser.parse_args().data:
        results[Path(name).name] = compare_on(name)
        rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
        RESULTS.write_text(json.dumps(rounded, indent=1) + "\n")
        print(pd.DataFrame(results[Path(name).name]["systems"]).T.to_string(), flush=True)


if __name__ == "__main__":
    main()

"""Live requests and a nightly job. The requests to a recommender also run on the package of commit 412764c."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import noverec_nb as nr

from .worker import Arrays, Call, peak_mb, table

IS_OLD = not hasattr(nr, "Recommender")
CLICKS = [1, 260, 1214]


def _saved_run(given: Arrays) -> Path:
    """A default run, saved by another process so that this one starts cold. That one also compiles the kernels."""
    folder = Path(str(given["folder"]), "old" if IS_OLD else "new")
    save = "result.save(folder)" if IS_OLD else "result.recommender().save(folder)"
    result = f"nr.run('movielens-small', min_item={int(given['min_item'])})"
    script = f"result = {result}; {save}; result.recommender().recommend(1)"
    subprocess.run([sys.executable, "-c", f"import noverec_nb as nr; folder = {str(folder)!r}; {script}"], check=True)
    return folder


def _loader() -> Any:
    """What opens a saved model, with its imports done."""
    kind = nr.Result if IS_OLD else nr.Recommender
    return (lambda folder: kind.load(folder).recommender()) if IS_OLD else kind.load


def request(given: Arrays) -> list[Call]:
    recommender = _loader()(_saved_run(given))
    kinds = {
        "user": [{"users": user} for user in range(1, 101)],
        "history": [{"history": CLICKS[turn:] + CLICKS[:turn]} for turn in range(3)] * 30,
    }

    def one(**options: Any) -> int:
        return len(recommender.recommend(**options))

    return [partial(one, **options) for options in kinds[str(given["kind"])]]


def observing(given: Arrays) -> list[Call]:
    """Each call takes in one row, and makes its user's next list."""
    recommender = nr.Recommender.load(_saved_run(given))
    start = recommender.data.sorted_times[-1]
    items = recommender.data.item_ids

    def one(step: int) -> int:
        row = {"user_id": [step % 100 + 1], "item_id": [items[7 * step % len(items)]], "rating": [4.0]}
        recommender.observe(pd.DataFrame(row).assign(timestamp=start + next(seconds)))
        return len(recommender.recommend(step % 100 + 1))

    seconds = count(1)
    return [partial(one, step) for step in range(100)]


def first_request(given: Arrays) -> Call:
    folder = _saved_run(given)
    load = _loader()
    return lambda: [len(load(folder).recommend(1))]


def default_run(given: Arrays) -> Call:
    folder = Path(str(given["folder"]), "old" if IS_OLD else "new")
    run = nr.run
    return lambda: [int(run("movielens-small", min_item=int(given["min_item"])).save(folder).exists())]


def run(given: Arrays) -> Call:
    """The whole command, from the CSV files to the run folder. Its output is the NDCG of `discovery`."""
    app = import_module("noverec_nb.present.cli" if IS_OLD else "noverec_nb.api.cli").app
    folder = Path(str(given["folder"]))
    out = folder / ("old" if IS_OLD else "new")
    arguments = ["run", folder / "log.csv", "--out", out]
    arguments += ["--items", folder / "items.csv"] if given["with_items"] else []

    def call() -> Any:
        app([str(argument) for argument in arguments], standalone_mode=False)
        return pd.read_csv(out / "metrics.csv").query("system == 'discovery'")["NDCG@10"]

    return call


def _tuned(given: Arrays) -> Any:
    """A setting with MMR, the correction for popularity, and all four kinds of rule."""
    from noverec_nb.pipeline.components import Components, Recipe

    items = table(given, "items")
    items = items.assign(brand=items["item_id"] % 50, is_new=items["item_id"] % 10 == 0)
    rules = nr.Rules(exclude=range(1, len(items), 50), at_most={"brand": 2}, at_least={"is_new": 1}, pin={2: 3})
    result = nr.tune(table(given, "recs"), table(given, "test"), table(given, "train"), items, rules=rules)
    components = Components.of({}, {"mmr": "mmr"}, Recipe(rules=rules))
    setting = replace(result.pipeline("rung-0"), components=components)
    setting = setting.turned(novelty=0.2, correction=0.3, method="mmr", diversity=0.3)
    return nr.TunedReranker.of(setting, result.data)


def apply_one(given: Arrays) -> list[Call]:
    apply = _tuned(given).apply_one
    ids, scores = (given[name].reshape(-1, 100) for name in ["recs.item_id", "recs.score"])
    return [partial(apply, own.tolist(), own_scores) for own, own_scores in zip(ids, scores, strict=True)]


def _checksums(folder: Path) -> Any:
    files = json.loads((folder / "_noverec.json").read_text())["files"]
    return np.array([[int(digest[:12], 16)] for digest in files.values()])


def parts(given: Arrays) -> Call:
    reranker = _tuned(given)
    folder = Path(str(given["folder"]))

    def call() -> Any:
        nr.rerank_parts(reranker, folder / "night", folder / "local")
        return _checksums(folder / "local")

    return call


def parts_on_a_cluster(given: Arrays) -> Call:
    """Two workers, of which one is killed a third of the way through."""
    import os
    import signal

    from distributed import Client

    from noverec_nb.core.messages import on_progress

    reranker = _tuned(given)
    folder = Path(str(given["folder"]))

    def call() -> Any:
        with Client(host="127.0.0.1", n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
            peaks = []

            def kill_one(task: str, done: int, total: int) -> None:
                if task == "Re-ranking" and done == total // 3 + 1:
                    peaks.extend(client.run(peak_mb).values())
                    os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)

            with on_progress(kill_one):
                nr.rerank_parts(reranker, folder / "night", folder / "spread", client=client)
            assert peaks, "No worker was killed."
            peaks.extend(client.run(peak_mb, on_error="ignore").values())  # The dead worker may still be listed.
            call.peak_mb = max(peaks)  # type: ignore[attr-defined]
        return _checksums(folder / "spread")

    return call

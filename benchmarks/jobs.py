"""The jobs: the input that both sides get, and what it means for their outputs to agree."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

import noverec_nb as nr
from noverec_nb.data.splits import split_random
from noverec_nb.scorers.neighbours import ItemKNN

from .ours import dataset
from .synthetic import make_log
from .worker import Arrays

PAIR = ["user_id", "item_id"]


def _arrays(**tables: pd.DataFrame) -> dict[str, Any]:
    """Each column as an array named `table.column`; see `worker.table`."""
    return {
        f"{name}.{column}": cells.to_numpy(str if cells.dtype == "str" else None)
        for name, frame in tables.items()
        for column, cells in frame.items()
    }


@lru_cache
def _films() -> dict[str, Any]:
    """The real genres of the films of movielens-small, as a table and as a matrix."""
    data = nr.load("movielens-small")
    flags = data.features.toarray()
    flags = flags[flags.any(axis=1)]
    genres = ["|".join(np.array(data.feature_names)[row > 0]) for row in flags]
    items = pd.DataFrame({"item_id": range(len(flags)), "genres": genres})
    return {**_arrays(items=items), "features": flags, "n_items": len(flags)}


def _distinct(rng: np.random.Generator, among: Any, users: int, n: int) -> Any:
    """For each user, `n` distinct items from all over `among`."""
    places = rng.integers(1, len(among) // n, (users, n)).cumsum(axis=1) + rng.integers(len(among), size=(users, 1))
    return rng.permutation(among)[rng.permuted(places % len(among), axis=1)]


def _recs(rng: np.random.Generator, items: Any) -> pd.DataFrame:
    users, n = items.shape
    scores = -np.sort(-rng.random(items.shape))
    columns = np.arange(users).repeat(n), items.ravel(), scores.ravel(), np.tile(np.arange(1, n + 1), users)
    return pd.DataFrame(dict(zip([*PAIR, "score", "rank"], columns, strict=True)))


def big_log(tiny: bool, folder: Path) -> Arrays:
    size = (300, 400, 15_000) if tiny else (138_000, 27_000, 15_000_000)
    return {**_arrays(train=make_log(*size)[0][PAIR]), "n_items": size[1]}


def fitted_knn(tiny: bool, folder: Path) -> Arrays:
    """Both sides score from the same neighbours, since the two fits may settle a tie for the last one differently."""
    given = big_log(tiny, folder)
    similarity = ItemKNN(100).fit(dataset(given)).similarity_
    parts = similarity.data, similarity.indices.astype(np.int32), similarity.indptr.astype(np.int32)
    return {**given, **dict(zip(["values", "columns", "starts"], parts, strict=True))}


def movielens_1m(tiny: bool, folder: Path) -> Arrays:
    if tiny:
        return big_log(tiny, folder)
    data = nr.load("ml-1m-first2999")
    return {"train.user_id": data.users, "train.item_id": data.items, "n_items": data.n_items}


def candidates(tiny: bool, folder: Path, method: str = "mmr", embedding: bool = False, times: int = 1) -> Arrays:
    rng = np.random.default_rng(0)
    films = _films()
    recs = _recs(rng, _distinct(rng, np.arange(films["n_items"]), times * (200 if tiny else 10_000), 100))
    given = {**films, **_arrays(recs=recs), "method": method}
    # pyversity clips negative cosines, so the embedding has none.
    return given | ({"features": rng.random((films["n_items"], 64), np.float32) ** 3} if embedding else {})


def exported(
    tiny: bool,
    folder: Path,
    method: str = "mmr",
    ties: bool = False,  # Are the scores float32, with a tie in every tenth list?
    text: bool = False,  # Are the ids text?
    shuffled: bool = False,  # Are the rows in no order?
) -> Arrays:
    """Candidates as a model's export has them: no rank column, and an items table of 20,000 with titles."""
    rng = np.random.default_rng(0)
    users, n_items = (200, 1000) if tiny else (10_000, 20_000)
    items = make_log(10, n_items, 50)[1]
    recs = _recs(rng, _distinct(rng, np.arange(n_items), users, 100)).drop(columns="rank")
    if ties:
        scores = recs["score"].to_numpy(np.float32, copy=True)
        scores[51::1000] = scores[50::1000]
        recs["score"] = scores
    if text:
        recs["user_id"] = recs["user_id"].map("customer-{:07}".format)
        recs["item_id"], items["item_id"] = (table["item_id"].map("SKU-{:06}".format) for table in [recs, items])
    return {**_arrays(recs=recs.sample(frac=1, random_state=0) if shuffled else recs, items=items), "method": method}


def _held_out(users: int, n: int) -> tuple[dict[str, Any], Any]:
    """A log of 20 rows a user, with the last 2 of each held out; and `n` items for each user, some of them hits."""
    rng = np.random.default_rng(0)
    films = _films()
    log = make_log(users, films["n_items"], 20 * users)[0][PAIR].astype("int64")
    held = log.groupby("user_id").cumcount(ascending=False) < 2
    known = log["item_id"][~held].unique()
    last = log["item_id"][held].to_numpy()[1::2]
    items = _distinct(rng, known, users, n)
    hits = np.flatnonzero((rng.random(users) < 0.5) & np.isin(last, known) & (items != last[:, None]).all(axis=1))
    items[hits, rng.integers(n, size=len(hits))] = last[hits]
    return {**films, **_arrays(train=log[~held], test=log[held])}, items


def judged_lists(tiny: bool, folder: Path, times: int = 1) -> Arrays:
    given, items = _held_out(times * (200 if tiny else 100_000), 10)
    return given | _arrays(recs=_recs(np.random.default_rng(1), items))


def pool(tiny: bool, folder: Path) -> Arrays:
    rng = np.random.default_rng(1)
    users, trials = (200, 3) if tiny else (1000, 200)
    given, items = _held_out(users, 300)
    hit = items == given["test.item_id"][1::2, None]
    return given | {
        "pool": items.astype(np.int32),
        "values": (rng.random((users, 4, 300)) + 0.3 * hit[:, None]).astype(np.float32),
        "weights": rng.dirichlet(np.ones(4), trials),
        "diversities": rng.uniform(0.05, 0.6, trials),
    }


def ratings(tiny: bool, folder: Path, plus: bool = False) -> Arrays:
    data = nr.load("movielens-small")
    split = split_random(data.take(data.users < 60) if tiny else data, 0.25, validation=False)
    train, test = (part.to_frame()[[*PAIR, "rating"]] for part in [split.train, split.test])
    return {**_arrays(train=train, test=test), "plus": plus}


def shaped(
    tiny: bool,
    folder: Path,
    n_items: int = 2000,
    dimensions: int = 0,  # Of an embedding that takes the place of the genres
    unlogged: int = 0,  # Items that are in the table and never in the log
    longest: int = 0,  # The number of items of one more user
    k: int = 10,
) -> Arrays:
    """A log of 1,000 users and 50,000 rows, with its items table, made awkward in one way."""
    rng = np.random.default_rng(0)
    shrink = 30 if tiny else 1
    log, items = make_log(1000 // shrink, n_items // shrink, 50_000 // shrink**2 + 300 * tiny)
    if more := max(unlogged, longest - len(items)) // shrink:
        extra = items.sample(more, replace=True, random_state=0).assign(item_id=len(items) + np.arange(more))
        items = pd.concat([items, extra], ignore_index=True)
    if longest:
        times = np.sort(rng.integers(log["timestamp"].min(), log["timestamp"].max(), len(items)))
        own = {"user_id": len(log), "item_id": rng.permutation(len(items)), "rating": 3, "timestamp": times}
        log = pd.concat([log, pd.DataFrame(own)], ignore_index=True)
    embedding = {"embedding": rng.normal(size=(len(items), dimensions)).astype(np.float32)} if dimensions else {}
    return {**_arrays(log=log, items=items), **embedding, "k": max(k // shrink, 2)}


def files(tiny: bool, folder: Path, size: tuple[int, int, int], times: int = 1, with_items: bool = True) -> Arrays:
    users, items, rows = (30, 200, 600) if tiny else size
    for name, frame in zip(["log", "items"], make_log(times * users, items, times * rows), strict=True):
        csv.write_csv(pa.Table.from_pandas(frame), folder / f"{name}.csv")
    return {"folder": str(folder), "with_items": with_items}


def tuning(tiny: bool, folder: Path) -> Arrays:
    given, items = _held_out(200 if tiny else 1000, 100)
    return given | _arrays(recs=_recs(np.random.default_rng(1), items))


def night(tiny: bool, folder: Path) -> Arrays:
    """A tuning's tables, and a folder of parts with 100 candidates a user."""
    rng = np.random.default_rng(2)
    n_parts, users = (3, 100) if tiny else (100, 20_000)
    (folder / "night").mkdir(exist_ok=True)
    for part in range(n_parts):
        recs = _recs(rng, _distinct(rng, np.arange(_films()["n_items"]), users, 100)).drop(columns="rank")
        recs["user_id"] += part * users
        recs.astype({"score": "float32"}).to_parquet(folder / "night" / f"part-{part:03d}.parquet")
    return {**tuning(tiny, folder), "folder": str(folder)}


def embedded(tiny: bool, folder: Path, kind: str = "") -> Arrays:
    return {"folder": str(folder), "min_item": 100 if tiny else 1, "kind": kind}


def same_size(ours: Any, theirs: Any) -> tuple[bool, str]:
    """For two sides that do the same job with other models."""
    return ours.shape == theirs.shape and bool(np.isfinite(ours).all()), "other models, so not compared"


def same_files(ours: Any, theirs: Any) -> tuple[bool, str]:
    equal = np.array_equal(ours, theirs)
    return equal, "the same bytes" if equal else "the files differ"


def same_lists(ours: Any, theirs: Any) -> tuple[bool, str]:
    """A few lists may differ: scores tie, or differ by less than float32 can tell."""
    share = (ours == theirs).all(axis=1).mean()
    return bool(share >= 0.99), f"{share:.2%} of lists equal"


def within(tolerance: float) -> Callable[[Any, Any], tuple[bool, str]]:
    """Outputs agree if no number differs by more than this share."""

    def agree(ours: Any, theirs: Any) -> tuple[bool, str]:
        gap = np.max(np.abs(ours - theirs) / np.where(theirs == 0, 1, np.abs(theirs)))
        return bool(gap <= tolerance), f"within {gap:.0e}"

    return agree


@dataclass(frozen=True)
class Job:
    """One row of the table."""

    title: str
    function: str  # Its name in `ours` and in `peers`
    make: Callable[..., Arrays]  # The input, from `tiny` and a folder to write in
    peer: str | None = None  # The environment of the other side
    agree: Callable[[Any, Any], tuple[bool, str]] = same_lists
    goal: float | None = None  # The ratio to reach; with `harder`, the one to stay under
    harder: Mapping[str, int] | None = None  # If the other side is ours too: the options of `make` for its input
    times_compiling: bool = True  # False if another job has the same kernels
    long: bool = False  # Run it only when it is named?
    module: str = "ours"  # Where our side's function is
    versus: str | None = None  # Another function of that module, as the other side
    busy: bool = False  # Do other processes keep every core busy meanwhile?
    once: bool = False  # Does only the first call count?


OLD = "commit 412764c"
against_old = partial(Job, peer=OLD, agree=same_size, module="serving", times_compiling=False)

JOBS = {
    "knn-fit": Job("ItemKNN fit, 100 neighbours, 15M interactions", "knn_fit", big_log, "implicit", within(1e-4), 3),
    "knn-top": Job("ItemKNN top 10, 138,000 users", "knn_top", fitted_knn, "implicit", goal=6),
    "ease": Job("EASE fit and top 10, half of MovieLens 1M", "ease", movielens_1m, "RecTools", goal=2),
    "ease-busy": Job(
        "The same, with every core busy", "ease", movielens_1m, "RecTools", goal=1, busy=True, times_compiling=False
    ),
}
for method, on_arrays, on_frames in [("mmr", 60, 25), ("dpp", 40, 17)]:
    title = f"{method.upper()}, 100 to 10, 10,000 users"
    make = partial(candidates, method=method)
    JOBS |= {
        method: Job(f"{title}, genres", "rerank_arrays", make, "pyversity", goal=on_arrays),
        f"{method}-embedding": Job(
            f"{title}, embedding",
            "rerank_arrays",
            partial(make, embedding=True),
            "pyversity",
            goal=30,
        ),
        f"{method}-frames": Job(
            f"{title}, genres, from DataFrames",
            "rerank_frames",
            make,
            "pyversity",
            goal=on_frames,
            times_compiling=False,
        ),
    }
for name, (title, goal, form) in {
    "sorted": ("sorted float64 scores", 15, {}),
    "ties": ("float32 scores with ties", 15, {"ties": True}),
    "text": ("ties and text ids", 15, {"ties": True, "text": True}),
    "shuffled": ("ties, text ids and shuffled rows", 10, {"ties": True, "text": True, "shuffled": True}),
}.items():
    JOBS[f"mmr-{name}"] = Job(
        f"MMR from DataFrames, 20,000 items, {title}",
        "rerank_frames",
        partial(exported, **form),
        "pyversity",
        goal=goal,
        times_compiling=False,
    )
tenfold = partial(Job, harder={"times": 10}, goal=11)
awkward = partial(Job, function="run_frames", make=shaped, goal=2, times_compiling=False)
JOBS |= {
    "metrics": Job(
        "Seven metrics, 100,000 users, from DataFrames", "evaluate", judged_lists, "RecTools", within(1e-5), 15
    ),
    "trials": Job("200 trials, 1,000 users", "trials", pool, "RecTools and pyversity", within(0.01), 100),
    "svd": Job("SVD fit and RMSE, movielens-small", "factorise", ratings, "Surprise", within(0.03)),
    "svdpp": Job("SVD++ fit and RMSE, the same", "factorise", partial(ratings, plus=True), "Surprise", within(0.03)),
    "apply-one": Job(
        "One request, 100 to 10, with four rules", "apply_one", tuning, "pyversity", same_size, 1, module="serving"
    ),
    "request-user": against_old("One request for a known user", "request", partial(embedded, kind="user"), goal=10),
    "request-history": against_old(
        "One request for three clicks", "request", partial(embedded, kind="history"), goal=10
    ),
    "observe": Job(
        "Observing one row, and its user's next list", "observing", embedded, module="serving", times_compiling=False
    ),
    "request-first": against_old("Loading, and a first request", "first_request", embedded, goal=5, once=True),
    "run-default": against_old("A run on movielens-small, with its report", "default_run", embedded, goal=1 / 1.5),
    "parts-2m": Job(
        "rerank_parts, 2M users with 100 candidates",
        "parts",
        night,
        "Dask, losing a worker",
        same_files,
        long=True,
        module="serving",
        versus="parts_on_a_cluster",
    ),
    "evaluate-10x": tenfold(
        "evaluate: 100,000 users, and ten times as many", "evaluate", judged_lists, times_compiling=False
    ),
    "rerank-10x": tenfold(
        "rerank: 10,000 users, and ten times as many", "rerank_frames", candidates, times_compiling=False
    ),
    "run-10x": tenfold(
        "noverec run: 1,000 users, and ten times as many",
        "run",
        partial(files, size=(1000, 2000, 50_000)),
        module="serving",
    ),
    "run-embedding": awkward(
        "run: 10,000 items with genres, and with embeddings of 768 numbers",
        make=partial(shaped, n_items=10_000),
        harder={"dimensions": 768},
    ),
    "run-unlogged": awkward("run: a table of the 2,000 logged items, and one of 500,000", harder={"unlogged": 498_000}),
    "run-crawler": awkward("run: as it is, and with one more user of 100,000 items", harder={"longest": 100_000}),
    "run-k": awkward("run: k = 100, and k = 1000", make=partial(shaped, k=100), harder={"k": 1000}, goal=12, long=True),
}
for name, (title, size) in {
    "run-20m": ("138,000 users, 27,000 items, 20M rows", (138_000, 27_000, 20_000_000)),
    "run-wide": ("50,000 users, 200,000 items, 3M rows", (50_000, 200_000, 3_000_000)),
}.items():
    large = partial(against_old, function="run", long=True, goal=1)
    JOBS[name] = large(f"{title}, with genres", make=partial(files, size=size))
    JOBS[f"{name}-bare"] = large(f"{title}, without an items table", make=partial(files, size=size, with_items=False))

"""Each job with noverec_nb. A function prepares what is not timed, and returns the call to time."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

import noverec_nb as nr
from noverec_nb.core.requests import Requests
from noverec_nb.data.folds import Fold
from noverec_nb.metrics.names import get_metrics
from noverec_nb.metrics.rating_error import rating_error
from noverec_nb.pipeline.combiners import Blend
from noverec_nb.pipeline.components import Components
from noverec_nb.pipeline.pipeline import Pipeline
from noverec_nb.pipeline.sources import Block, Candidates
from noverec_nb.rerank.names import get_reranker
from noverec_nb.scorers.ease import EASE
from noverec_nb.scorers.factorisation import BiasedMF, SVDpp
from noverec_nb.scorers.neighbours import ItemKNN
from noverec_nb.scorers.recommend import recommend
from noverec_nb.search.validation import Validation

from .worker import Arrays, Call, table

SEVEN = "NDCG,MRR,Precision,Recall,EIP,ILD,Coverage"
METHODS = {"mmr": "mmr:scale=raw", "dpp": "dpp"}  # pyversity's MMR takes the scores as they are.


def dataset(given: Arrays, name: str = "train") -> nr.Dataset:
    """A table that is sorted by user, with its ids as the codes."""
    users, items = (given[f"{name}.{role}_id"].astype(np.int32) for role in ["user", "item"])
    ids = pd.RangeIndex(users[-1] + 1), pd.RangeIndex(int(given["n_items"]))
    features = sparse.csr_array(given["features"], dtype=float) if "features" in given else None
    listed = None if features is None else np.ones(len(ids[1]), bool)
    return nr.Dataset(*ids, users, items, np.arange(len(users)), features=features, listed=listed)


def knn_fit(given: Arrays) -> Call:
    data = dataset(given)
    _ = data.matrix  # The peer, too, starts from a sparse matrix.
    return lambda: ItemKNN(100).fit(data).similarity_.sum(axis=1)


def knn_top(given: Arrays) -> Call:
    data = dataset(given)
    model = ItemKNN(100)
    model.factors_ = None
    model.similarity_ = sparse.csr_array((given["values"], given["columns"], given["starts"]), (data.n_items,) * 2)
    return lambda: recommend(model, data).items


def ease(given: Arrays) -> Call:
    data = dataset(given)
    return lambda: recommend(EASE(ridge=300).fit(replace(data)), data).items  # A copy has no cached matrix.


def rerank_arrays(given: Arrays) -> Call:
    data = dataset(given, "recs")
    reranker = get_reranker(METHODS[str(given["method"])], 0.5)
    rows = data.items.reshape(-1, 100), given["recs.score"].reshape(-1, 100)
    candidates = nr.Lists(np.arange(data.n_users), *rows, data.user_ids, data.item_ids)
    return lambda: reranker(candidates, data).items


def rerank_frames(given: Arrays) -> Call:
    recs = table(given, "recs")
    items = table(given, "items")
    method = METHODS[str(given["method"])]
    return lambda: nr.rerank(recs, items, method=method, diversity=0.5)


def evaluate(given: Arrays) -> Call:
    recs, train, test = (table(given, name) for name in ["recs", "train", "test"])
    return lambda: nr.evaluate(recs, test, train, given["features"], metrics=SEVEN).iloc[0]


def trials(given: Arrays) -> Call:
    train = dataset(given)
    test = dataset(given, "test")
    items = given["pool"]
    signals = ("a", "b", "c", "d")
    lists = nr.Lists(np.arange(len(items)), items, np.zeros(items.shape), train.user_ids, train.item_ids)
    parts = Components(rerankers={"mmr": get_reranker(METHODS["mmr"])})
    metrics = get_metrics(SEVEN, 10)
    values = dict(zip(signals, given["values"].swapaxes(0, 1), strict=True))
    pool = Block(parts, Requests.of(train), lists.users).pool(lists, values)
    validation = Validation([Fold.of(Requests.of(train), lists.users, test)], [pool], [parts], metrics)
    pipelines = [
        Pipeline(Candidates(), Blend(dict(zip(signals, weights, strict=True)))).turned(
            method="mmr", diversity=diversity
        )
        for weights, diversity in zip(given["weights"], given["diversities"], strict=True)
    ]
    return lambda: validation.run("trials", pipelines, "Trying").table[[metric.label for metric in metrics]]


def factorise(given: Arrays) -> Call:
    train = nr.read(table(given, "train"))
    test = table(given, "test")
    model = SVDpp if given["plus"] else BiasedMF
    return lambda: rating_error(model().fit(train).predict(test), test).rmse


def run_frames(given: Arrays) -> Call:
    """`nr.run` on DataFrames, without the report. Its output is the NDCG of each system."""
    log = table(given, "log")
    items = table(given, "items")
    if "embedding" in given:
        items = items.drop(columns="genres").assign(embedding=list(given["embedding"]))
    return lambda: nr.run(log, items, k=int(given["k"])).metrics.iloc[:, 2]

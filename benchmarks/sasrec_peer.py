"""SASRec's side of `benchmarks.sasrec`. It runs in RecTools' environment, on the folder that is its argument."""

import json
import logging
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from pytorch_lightning import seed_everything
from rectools.dataset import Dataset
from rectools.models import SASRecModel

from .worker import Arrays, table

# About the sizes of the MovieLens model of Kang and McAuley (2018), with a full softmax for their sampled loss.
SETTINGS = {"n_blocks": 2, "n_heads": 1, "n_factors": 64, "session_max_len": 200, "dropout_rate": 0.2}
TRAINING = {"loss": "softmax", "lr": 0.003, "batch_size": 32, "deterministic": True}
STEP, PATIENCE, MOST = 10, 3, 300  # Epochs between looks at the validation; looks without a gain; epochs in all


def dataset(given: Arrays, name: str) -> Dataset:
    """The rows are in order of time, so their positions serve as times."""
    rows = table(given, name)
    return Dataset.construct(rows.assign(weight=1.0, datetime=pd.to_datetime(np.arange(len(rows)), unit="s")))


def new_model(epochs: int) -> SASRecModel:
    seed_everything(0, verbose=False)
    return SASRecModel(**SETTINGS, **TRAINING, epochs=epochs)


def lists(model: SASRecModel, asked: Dataset) -> pd.DataFrame:
    users = asked.user_id_map.external_ids
    return model.recommend(users, asked, k=10, filter_viewed=True, on_unsupported_targets="ignore")


def ndcg(recs: pd.DataFrame, targets: pd.DataFrame, owners: np.ndarray) -> float:
    """The mean over users of the mean over their requests."""
    ideal = np.cumsum(1 / np.log2(np.arange(2, 12)))[targets.groupby("user_id").size().clip(upper=10) - 1]
    found = (1 / np.log2(recs.merge(targets).set_index("user_id")["rank"] + 1)).groupby("user_id").sum()
    requests = np.unique(targets["user_id"])
    return float((found.reindex(requests, fill_value=0) / ideal).groupby(owners[requests]).mean().mean())


def best_epochs(given: Arrays) -> int:
    train, asked = dataset(given, "validation_train"), dataset(given, "validation_asked")
    model, scores = new_model(STEP), []
    while STEP * len(scores) < MOST and (not scores or len(scores) - 1 - np.argmax(scores) < PATIENCE):
        model.fit_partial(train, min_epochs=STEP, max_epochs=STEP)
        scores.append(ndcg(lists(model, asked), table(given, "validation_targets"), given["validation_users"]))
        print(f"{STEP * len(scores)} epochs: validation NDCG@10 {scores[-1]:.4f}", file=sys.stderr, flush=True)
    return STEP * (1 + int(np.argmax(scores)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    folder, start = Path(sys.argv[1]), time.process_time()
    with np.load(folder / "input.npz") as arrays:
        given = dict(arrays)
    epochs = best_epochs(given)
    chosen = time.process_time()
    recs = lists(new_model(epochs).fit(dataset(given, "test_train")), dataset(given, "test_asked"))
    figures = {"epochs": epochs, "choosing_cpu_seconds": chosen - start, "cpu_seconds": time.process_time() - chosen}
    recs.to_csv(folder / "lists.csv", index=False)
    (folder / "figures.json").write_text(json.dumps(figures))

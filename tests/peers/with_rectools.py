"""Save a RecTools model's output frame as it is, and print RecTools's metrics for it and for recs.csv."""

import json
import sys
from pathlib import Path

import pandas as pd
from rectools.dataset import Dataset
from rectools.metrics import MAP, MRR, NDCG, HitRate, Precision, Recall, calc_metrics
from rectools.models import PureSVDModel

folder = Path(sys.argv[1])
recs, train, test = (pd.read_csv(folder / f"{name}.csv") for name in ["recs", "train", "test"])
dataset = Dataset.construct(train.assign(weight=1.0, datetime=pd.to_datetime(train["timestamp"], unit="s")))
frame = PureSVDModel(factors=8).fit(dataset).recommend(train["user_id"].unique(), dataset, k=10, filter_viewed=True)
frame.to_pickle(folder / "rectools.pickle")

metrics = {}
for k in json.loads(sys.argv[2]):
    metrics |= {f"{kind.__name__}@{k}": kind(k) for kind in [MRR, Precision, Recall, HitRate, MAP]}
    metrics |= {f"NDCG@{k}": NDCG(k, divide_by_achievable=True), f"DefaultNDCG@{k}": NDCG(k)}
tables = {"recs": recs, "model": frame}
print(json.dumps({name: calc_metrics(metrics, table, test) for name, table in tables.items()}))

"""Print ranx's metrics for recs.csv and test.csv in the folder given."""

import json
import sys
from pathlib import Path

import pandas as pd
from ranx import Qrels, Run, evaluate

folder = Path(sys.argv[1])
recs, test = (pd.read_csv(folder / name, dtype={"user_id": str, "item_id": str}) for name in ["recs.csv", "test.csv"])


def nested(frame, column):
    return {user: dict(zip(rows["item_id"], rows[column], strict=True)) for user, rows in frame.groupby("user_id")}


def scores(grades, names):
    qrels, run = Qrels(nested(test.assign(grade=grades), "grade")), Run(nested(recs, "score"))
    labels = [f"{name}@{k}" for name in names for k in json.loads(sys.argv[2])]
    return evaluate(qrels, run, labels, make_comparable=True)


binary = scores(1, ["ndcg", "mrr", "precision", "recall", "hit_rate", "map"])
print(json.dumps(binary | scores(test["rating"].astype(int), ["ndcg_burges"])))

"""Save a LensKit model's output frame as it is, and print LensKit's mean reciprocal rank for it."""

import sys
from pathlib import Path

import pandas as pd
from lenskit.basic import PopScorer
from lenskit.batch import recommend
from lenskit.data import ItemListCollection, from_interactions_df
from lenskit.metrics import RecipRank, RunAnalysis
from lenskit.pipeline import topn_pipeline

folder = Path(sys.argv[1])
train, test = (pd.read_csv(folder / f"{name}.csv") for name in ["train", "test"])
pipeline = topn_pipeline(PopScorer(), n=10)
pipeline.train(from_interactions_df(train))
lists = recommend(pipeline, test["user_id"].unique().tolist(), n=10, n_jobs=1)
lists.to_df().to_pickle(folder / "lenskit.pickle")

analysis = RunAnalysis(RecipRank())
print(analysis.measure(lists, ItemListCollection.from_df(test, "user_id")).list_metrics().iloc[:, 0].mean())

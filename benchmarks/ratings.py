"""Train SVD and SVD++ beside Surprise, on the same split of movielens-small with the same settings.

    python benchmarks/ratings.py [--tiny]

Times are of `fit` alone, after our loops are compiled. Both libraries train on one core.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import surprise

from noverec_nb.data.known import load
from noverec_nb.data.splits import split_random
from noverec_nb.metrics.rating_error import rating_error
from noverec_nb.scorers.factorisation import BiasedMF, SVDpp


def timed(fit: Callable[[object], object], data: object) -> dict[str, float]:
    """The CPU and wall seconds of one fit."""
    cpu, wall = time.process_time(), time.perf_counter()
    fit(data)
    return {"CPU s": time.process_time() - cpu, "wall s": time.perf_counter() - wall}


def compare(tiny: bool = False) -> pd.DataFrame:
    """Test RMSE and training time of each model in each library, and Surprise's over ours."""
    data = load("movielens-small")
    split = split_random(data.take(data.users < 12) if tiny else data, 0.25, validation=False)
    train, test = (part.to_frame()[["user_id", "item_id", "rating"]] for part in [split.train, split.test])
    trainset = surprise.Dataset.load_from_df(train, surprise.Reader(rating_scale=(0.5, 5))).build_full_trainset()
    BiasedMF(epochs=1).fit(split.train)  # Compiles the loop, or loads it from the cache.

    rows = {}
    # `cache_ratings` is Surprise's faster setting for SVD++.
    for name, ours, peer, options in [
        ("SVD", BiasedMF(), surprise.SVD, {}),
        ("SVD++", SVDpp(), surprise.SVDpp, {"cache_ratings": True}),
    ]:
        theirs = peer(ours.factors, ours.epochs, lr_all=ours.rate, reg_all=ours.penalty, random_state=0, **options)
        our_row, their_row = timed(ours.fit, split.train), timed(theirs.fit, trainset)
        our_row["RMSE"] = rating_error(ours.predict(test), test).rmse
        their_row["RMSE"] = rating_error(np.array([guess.est for guess in theirs.test(test.to_numpy())]), test).rmse
        rows[name, "noverec_nb"], rows[name, "Surprise"] = our_row, their_row
        rows[name, "Surprise / noverec_nb"] = {column: their_row[column] / our_row[column] for column in our_row}
    return pd.DataFrame(rows).T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train SVD and SVD++ beside Surprise.")
    parser.add_argument("--tiny", action="store_true", help="twelve users, to check that it runs")
    print(f"Surprise {surprise.__version__}\n{compare(parser.parse_args().tiny).round(4).to_string()}")

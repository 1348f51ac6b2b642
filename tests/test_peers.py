"""Accuracy agrees with ranx and RecTools, and the frames of RecTools and LensKit are read as they are."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from peer_envs import run_peer

import noverec_nb as nr
from noverec_nb.data.splits import split_random

pytestmark = pytest.mark.skipif(
    os.environ.get("NOVEREC_PEERS") != "1", reason="installs ranx, RecTools and LensKit; set NOVEREC_PEERS=1 to run"
)
SCRIPTS = Path(__file__).parent / "peers"
CUTOFFS = [1, 5, 10]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Real ratings, with lists of uneven length. Some users have no list, and some nothing held out."""
    folder, rng = tmp_path_factory.mktemp("peers"), np.random.default_rng(0)
    ratings = nr.load().to_frame().query("user_id <= 120")
    split = split_random(nr.read(ratings.assign(rating=np.ceil(ratings["rating"]))), 0.1, validation=False)
    train, test = split.train.to_frame(), split.test.to_frame()
    pool = pd.concat([test.groupby("user_id").head(4), train.groupby("user_id").head(12)]).sample(
        frac=0.7, random_state=0
    )
    recs = pool[["user_id", "item_id"]].assign(score=rng.random(len(pool))).query("user_id > 5")
    recs["rank"] = recs.groupby("user_id")["score"].rank(ascending=False).astype(int)
    for name, frame in {"recs": recs, "train": train, "test": test.query("user_id <= 115")}.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    return folder


def ours(recs, folder, k):
    """Our means, under the options of the guide's table; and RecTools' default NDCG, from ours."""
    names = "NDCG,MRR,Precision,Recall,HitRate,MAP:divisor=relevant,NDCG:gain=graded"
    table = nr.evaluate(recs, folder / "test.csv", k=k, metrics=names)
    users = table.per_user.set_index("user_id").dropna()
    n = pd.read_csv(folder / "test.csv").groupby("user_id").size()
    assert n.min() < 5 and n.max() > 10
    ideal = np.cumsum(1 / np.log2(np.arange(k) + 2))
    return table.iloc[0].to_dict() | {
        f"MAP@{k}": table[f"MAP@{k}:divisor=relevant"].item(),
        f"DefaultNDCG@{k}": (users[f"NDCG@{k}"] * ideal[n.clip(upper=k) - 1] / ideal[-1]).mean(),
    }


def test_accuracy_agrees_with_ranx(folder):
    # Compiling ranx takes minutes, and changes no result.
    theirs = json.loads(run_peer("ranx", SCRIPTS / "with_ranx.py", folder, CUTOFFS, NUMBA_DISABLE_JIT="1"))
    names = {"ndcg": "NDCG@{}", "mrr": "MRR@{}", "precision": "Precision@{}", "recall": "Recall@{}"}
    names |= {"hit_rate": "HitRate@{}", "map": "MAP@{}", "ndcg_burges": "NDCG@{}:gain=graded"}
    for k in CUTOFFS:
        values = ours(folder / "recs.csv", folder, k)
        for name, label in names.items():
            assert 0 < values[label.format(k)] == pytest.approx(theirs[f"{name}@{k}"], abs=1e-9), (name, k)


def test_accuracy_agrees_with_rectools_on_our_lists_and_its_own(folder):
    theirs = json.loads(run_peer("rectools", SCRIPTS / "with_rectools.py", folder, CUTOFFS))
    frame = pd.read_pickle(folder / "rectools.pickle")
    for name, recs in {"recs": folder / "recs.csv", "model": frame}.items():
        for k in CUTOFFS:
            values = ours(recs, folder, k)
            for metric in ["NDCG", "DefaultNDCG", "MRR", "Precision", "Recall", "HitRate", "MAP"]:
                label = f"{metric}@{k}"
                assert 0 < values[label] == pytest.approx(theirs[name][label], abs=1e-9), (name, label)
    assert_order_is_kept(frame)


def test_a_lenskit_frame_is_read_as_it_is(folder):
    theirs = float(run_peer("lenskit", SCRIPTS / "with_lenskit.py", folder).splitlines()[-1])
    frame = pd.read_pickle(folder / "lenskit.pickle")
    assert 0 < nr.evaluate(frame, folder / "test.csv")["MRR@10"].item() == pytest.approx(theirs, abs=1e-9)
    assert_order_is_kept(frame)


def assert_order_is_kept(frame):
    columns = ["user_id", "rank", "item_id"]
    back = nr.rerank(frame, nr.load(), diversity=0)
    assert back[columns].to_numpy().tolist() == sorted(frame[columns].to_numpy().tolist())

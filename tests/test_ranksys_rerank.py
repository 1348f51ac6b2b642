"""Every re-ranked list of RankSys's reference output, through `nr.rerank`."""

import json

import pandas as pd
import pytest

import noverec_nb as nr

# RankSys divides by the scores as they are; our default rescales them first.
METHODS = {
    "mmr": "mmr",
    "xquad": "xquad:scores=raw",
    "rxquad": "rxquad:scores=raw",
    "binomial": "binomial",
    "pm2": "pm2:scores=raw",
    "novelty_pc": "novelty:measure=pc",
    "novelty_fd": "novelty:measure=fd",
    "novelty_pd": "novelty:measure=pd",
    "bayes": "bayes:scale=raw",
}


@pytest.fixture(scope="module")
def reference(real_data):
    return json.loads(real_data("../reference/ranksys.json").read_text())


@pytest.fixture(scope="module")
def tables(reference):
    rows = [(user, item, score) for user, pairs in enumerate(reference["candidates"]) for item, score in pairs]
    genres = ["|".join(f"g{genre:03}" for genre in own) for own in reference["item_genres"]]
    return {
        "candidates": pd.DataFrame(rows, columns=["user_id", "item_id", "score"]),
        "items": pd.DataFrame({"item_id": range(len(genres)), "genres": genres}),
        "train": pd.DataFrame(reference["train"], columns=["user_id", "item_id", "rating"]),
    }


def test_every_method_of_the_file_is_compared(reference):
    assert {name.split("|")[0] for name in reference["reranked"]} == set(METHODS)


@pytest.mark.parametrize("method", METHODS)
def test_lists_equal_those_of_ranksys(method, reference, tables):
    for name, expected in reference["reranked"].items():
        family, *settings = name.split("|")
        if family == method:
            options = dict(setting.split("=") for setting in settings)
            k = int(options.pop("k"))
            spec = ":".join([METHODS[method], *(f"{option}={value}" for option, value in options.items())])
            lists = nr.rerank(**tables, method=spec, k=k).groupby("user_id")["item_id"].agg(list)
            assert [lists.get(user, []) for user in range(len(expected))] == expected, name

"""The metrics give RankSys's values on its reference file, apart from the differences named here."""

import json

import numpy as np
import pandas as pd
import pytest

import noverec_nb as nr
from noverec_nb.metrics.names import get_metrics


@pytest.fixture(scope="module")
def reference(real_data):
    return json.loads(real_data("../reference/ranksys.json").read_text())


def spec_of(name, params):
    """Our name for `name|key=value`, with the options that RankSys leaves implicit."""
    method = name.partition("|")[0]
    implicit = {"ndcg": ":gain=graded", "err_ia": ":top=5"}.get(method, "")
    if method in {"epc", "efd", "epd", "eild"}:
        implicit = f":exp_base={params['exp_base']}:background={params['background']}"
    return f"{name.replace('|', ':')}{implicit}:threshold={params['threshold']}"


def may_be_undefined(name, reference):
    """Per user: is this a case in which RankSys gives a number and we give NaN?"""
    method, users = name.partition("|")[0], range(reference["n_users"])
    lengths = np.array([len(ranking) for ranking in reference["lists"]])
    liked = [row for row in reference["test"] if row[2] >= reference["params"]["threshold"]]
    allowed = np.zeros(len(users), bool)
    if method in {"precision", "recall", "mrr", "map", "ndcg", "alpha_ndcg", "err_ia"} or "=binary" in name:
        allowed |= ~np.isin(users, [row[0] for row in liked])
    if method == "alpha_ndcg":
        allowed |= ~np.isin(users, [row[0] for row in liked if reference["item_genres"][row[1]]])
    if method in {"epc", "efd", "epd", "eild", "cpr"} or method.startswith("binomial"):
        allowed |= lengths < (2 if method == "eild" else 1)
    if method == "epd":
        allowed |= ~np.isin(users, [row[0] for row in reference["train"]])
    return allowed


def evaluate(reference, rankings, specs):
    """The result of `nr.evaluate`, and the label of each of `specs`."""
    rows = [(user, item, rank) for user, ranking in enumerate(rankings) for rank, item in enumerate(ranking, 1)]
    recs = pd.DataFrame(rows, columns=["user_id", "item_id", "rank"])
    train, test = (
        pd.DataFrame(reference[part], columns=["user_id", "item_id", "rating"]) for part in ["train", "test"]
    )
    genres = ["|".join(map(str, genres)) for genres in reference["item_genres"]]
    items = pd.DataFrame({"item_id": range(len(genres)), "genres": genres})
    result = nr.evaluate(recs, test=test, train=train, items=items, metrics=specs)
    return result, [get_metrics(spec)[0].label for spec in specs]


def test_values_per_user(reference):
    # At alpha = 1 RankSys counts only the history's genres.
    names = [name for name in reference["per_user"] if not (name.startswith("binomial") and "alpha=1" in name)]
    assert names
    result, labels = evaluate(reference, reference["lists"], [spec_of(name, reference["params"]) for name in names])
    values = result.per_user.set_index("user_id").reindex(range(reference["n_users"]))
    unjudged = ~values.index.isin([row[0] for row in reference["test"]])
    for name, label in zip(names, labels, strict=True):
        ours, theirs = values[label].to_numpy(), np.array(reference["per_user"][name], float)
        # RankSys's stand-ins for "undefined" are 0, null, and 1 for the coverage of an empty list.
        stand_in = np.isnan(theirs) | (theirs == 0) | ((theirs == 1) & name.startswith("binomial_coverage"))
        # It also scores users who have no held-out item at all.
        excused = np.isnan(ours) & (stand_in & may_be_undefined(name, reference) | unjudged)
        compared = ~excused & ~values.index.isin(reference["skip_users"].get(name, []))
        np.testing.assert_allclose(ours[compared], theirs[compared], rtol=0, atol=1e-9, err_msg=name)


def test_values_of_the_system(reference):
    rankings = [[item for item, _ in candidates] for candidates in reference["candidates"]]
    assert reference["system"]
    result, labels = evaluate(reference, rankings, [name.replace("|", ":") for name in reference["system"]])
    np.testing.assert_allclose(result.iloc[0][labels], list(reference["system"].values()), rtol=0, atol=1e-9)

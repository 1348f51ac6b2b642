"""The metrics give RankSys's values on its reference file, apart from the differences named here."""

import json

import numpy as np
import pandas as pd
import pytest

from noverec_nb.core.lists import Lists
from noverec_nb.data.assemble import assemble, item_table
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
    if "=background" in name:
        allowed |= ~np.isin(users, [row[0] for row in reference["test"]])
    if method in {"epc", "efd", "epd", "eild", "cpr"} or method.startswith("binomial"):
        allowed |= lengths < (2 if method == "eild" else 1)
    if method == "epd":
        allowed |= ~np.isin(users, [row[0] for row in reference["train"]])
    return allowed


def measure(reference, rankings, specs):
    genres = ["|".join(map(str, genres)) for genres in reference["item_genres"]]
    items = item_table(pd.DataFrame({"item_id": range(len(genres)), "genres": genres}))
    data = assemble(
        pd.DataFrame(reference["train"] + reference["test"], columns=["user_id", "item_id", "rating"]), items
    )
    train, test = data.take(data.rows < len(reference["train"])), data.take(data.rows >= len(reference["train"]))
    width = max(map(len, rankings))
    codes = np.array([ranking + [-1] * (width - len(ranking)) for ranking in rankings], np.int32)
    lists = Lists(np.arange(len(codes)), codes, np.ones(codes.shape), data.user_ids, data.item_ids)
    return [get_metrics(spec)[0](lists, train, test) for spec in specs]


def test_values_per_user(reference):
    names = list(reference["per_user"])
    assert names
    specs = [spec_of(name, reference["params"]) for name in names]
    for name, ours in zip(names, measure(reference, reference["lists"], specs), strict=True):
        theirs = np.array(reference["per_user"][name], float)
        compared = ~np.isin(np.arange(len(ours)), reference["skip_users"].get(name, []))
        # Only RankSys's stand-ins for "undefined" are excused: 0, null, and 1 for the coverage of an empty list.
        stand_in = np.isnan(theirs) | (theirs == 0) | ((theirs == 1) & name.startswith("binomial_coverage"))
        compared &= ~(np.isnan(ours) & stand_in & may_be_undefined(name, reference))
        np.testing.assert_allclose(ours[compared], theirs[compared], rtol=0, atol=1e-9, err_msg=name)


def test_values_of_the_system(reference):
    rankings = [[item for item, _ in candidates] for candidates in reference["candidates"]]
    assert reference["system"]
    ours = measure(reference, rankings, [name.replace("|", ":") for name in reference["system"]])
    np.testing.assert_allclose(ours, list(reference["system"].values()), rtol=0, atol=1e-9)

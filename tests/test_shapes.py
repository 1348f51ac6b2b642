"""Data of an awkward shape takes a quicker route, which gives what the plain one gives. No test looks at a time."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from outcomes import made_log
from sklearn.metrics.pairwise import cosine_similarity

import noverec_nb as nr
from noverec_nb.core.lists import top_k
from noverec_nb.data.gather import gather
from noverec_nb.pipeline import components as sources
from noverec_nb.pipeline.columns import Columns, LoggedColumns, columns_for
from noverec_nb.scorers.content import Content
from noverec_nb.scorers.ease import ridge_inverse
from noverec_nb.scorers.next_item import _product


@pytest.mark.parametrize(
    "options",
    [{}, {"repeats": True, "min_rating": 2, "rules": {"exclude": [0, 1], "at_least": {"new": 1}, "pin": {9: 2, 4: 3}}}],
)
def test_a_table_of_mostly_unlogged_items_gives_the_run_of_scoring_them_all(options, monkeypatch):
    log, _ = made_log(150, by_taste=0.6, fashions=4)
    log = pd.concat([log, log[::7].assign(timestamp=log["timestamp"] + 86_400)], ignore_index=True)
    log = log.assign(item_id=3 * log["item_id"], rating=1 + log.index % 5)
    items = pd.DataFrame({"item_id": range(1200)})
    items = items.assign(genres=[f"G{item // 90}|H{item % 4}" for item in range(1200)], new=items["item_id"] % 5 == 0)
    assert isinstance(columns_for(nr.read(log, items)), LoggedColumns)
    narrow = nr.run(log, items, budget=0.3, **options)
    monkeypatch.setattr(sources, "columns_for", lambda log: Columns())
    whole = nr.run(log, items, budget=0.3, **options)
    for name in ["lists", "metrics", "frontier"]:
        pd.testing.assert_frame_equal(getattr(narrow, name), getattr(whole, name), rtol=1e-4, atol=1e-6)
    assert narrow.info["examples"] == whole.info["examples"]
    listed = narrow.lists.query("system == 'accurate'")["item_id"].nunique()
    assert narrow.metrics.query("system == 'accurate' and split == 'test'")["Coverage@10"].item() == listed / 1200


def test_long_lists_are_searched_on_a_sample_and_tested_on_all(monkeypatch):
    monkeypatch.setattr("noverec_nb.search.validation.searched_requests", lambda k: 100)
    log, items = made_log(100, by_taste=0.6, fashions=4)
    long, short = nr.run(log, items, k=101), nr.run(log, items, k=5)
    sizes = [result.heldout["split"].value_counts() for result in [long, short]]
    assert sizes[0]["test"] == sizes[1]["test"] and 100 <= sizes[0]["validation"] < 130 < sizes[1]["validation"]
    assert any("The lists are long" in text for text in long.notes)
    shown, stored = long.explore().values, long.metrics.query("system == 'discovery' and split == 'validation'")
    assert shown == pytest.approx(stored[list(shown)].iloc[0].to_dict())


@given(st.integers(0, 999), st.sampled_from([["score"], ["rank"], ["rank", "score"]]), st.integers(1, 300))
def test_rows_in_any_order_make_the_lists_that_pandas_sorts(seed, keys, n):
    rng = np.random.default_rng(seed)
    columns = {"user_id": 3, "item_id": 200, "rank": 50, "score": 20}
    rows = pd.DataFrame({name: rng.integers(1, 1 + most, n) for name, most in columns.items()})
    rows = rows[["user_id", "item_id", *keys]]
    order = ["user_id", *keys, "item_id"]
    expected = rows.sort_values(order, ascending=[name != "score" for name in order])
    expected = expected.drop_duplicates(["user_id", "item_id"])[["user_id", "item_id"]]
    lists = gather({"rows": rows}).only_lists().to_frame()
    assert lists[["user_id", "item_id"]].to_numpy().tolist() == expected.to_numpy().tolist()
    assert (lists.groupby("user_id")["score"].diff().dropna() <= 0).all()


def test_text_ids_in_long_runs_are_read_as_the_same_ids_shuffled():
    rows = pd.DataFrame({"user_id": np.repeat(["b", " a", "c", "a"], 3000), "item_id": range(12_000)})
    rows["score"] = np.random.default_rng(0).random(len(rows))
    in_runs, shuffled = (
        gather({"rows": each}).only_lists().to_frame() for each in [rows, rows.sample(frac=1, random_state=0)]
    )
    assert in_runs.equals(shuffled) and in_runs["user_id"].value_counts().to_dict() == {"a": 6000, "b": 3000, "c": 3000}


@pytest.mark.parametrize("scale", [1, 1e300, 1e-300])
def test_scores_that_float32_cannot_tell_apart_keep_their_order(scale):
    rng = np.random.default_rng(0)
    scores = scale * (rng.integers(-2, 3, (50, 300)) + 1e-12 * rng.integers(40, size=(50, 300)))
    assert np.array_equal(top_k(scores, 100)[0], np.argsort(-scores, axis=1, kind="stable")[:, :100])


def test_a_very_long_top_begins_as_a_shorter_one():
    scores = np.random.default_rng(0).choice([-np.inf, np.nan, 1, 2, 2.5], (2, 6000))
    for long, short in zip(top_k(scores, 5000), top_k(scores, 4000), strict=True):
        np.testing.assert_array_equal(long[:, :4000], short)
        assert long.shape == (2, 5000) and not (long[:, 4000:] >= 0).any()


def test_an_inverse_in_bands_and_a_sparse_product_are_numpys():
    rng = np.random.default_rng(0)
    flags = rng.random((900, 700)) < 0.1
    gram = flags.T.astype(float) @ flags
    inverse = ridge_inverse(gram, 0.5)
    np.testing.assert_allclose(inverse, np.linalg.inv(gram + 0.5 * np.eye(700)), rtol=1e-6, atol=1e-10)
    cross = flags.T.astype(np.float32, order="C")
    np.testing.assert_allclose(_product(inverse, cross), inverse @ cross, atol=1e-5)


def test_an_embedding_in_cells_scores_by_the_cosine_with_the_profile(shop):
    vectors = np.random.default_rng(0).normal(size=(400, 8)).astype(np.float32)
    data = nr.read(shop[0], pd.DataFrame({"item_id": range(400), "embedding": list(vectors)}))
    scores = Content().fit(data).score(data.histories())
    np.testing.assert_allclose(scores, cosine_similarity(data.matrix @ vectors, vectors), atol=1e-5)
    vectors[7, 2] = np.nan
    with pytest.raises(nr.InputError, match="finite"):
        nr.read(shop[0], pd.DataFrame({"item_id": range(400), "embedding": list(vectors)}))

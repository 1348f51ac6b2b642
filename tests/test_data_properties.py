"""What must hold for any log and any lists."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import noverec_nb as nr
from noverec_nb.data.splits import split_folds, split_last, split_random, split_time
from noverec_nb.rerank.names import RERANKERS

USERS, ITEMS = st.sampled_from(["ann", "bob", "7", "08"]), st.sampled_from(list("abcdefgh"))
CATALOGUE = pd.DataFrame({"item_id": list("abcdefgh"), "genres": ["A", "A|B", "B", "C", "A|C", None, "A", "B|C"]})

TO_TEST, TO_TRAIN = dict(zip("efgh", "abcd", strict=True)), dict(zip("abcd", "efgh", strict=True))  # No pair in both.


def tables(columns, *values):
    """Tables with repeats and ties. Ann is in each, so that any two share a user."""
    rows = st.lists(st.tuples(USERS, ITEMS, *values), min_size=1, max_size=25)
    return rows.map(lambda rows: pd.DataFrame([("ann", *rows[0][1:]), *rows], columns=["user_id", "item_id", *columns]))


LOGS = tables(["rating", "timestamp"], st.integers(1, 5), st.integers(0, 6))
SCORES = st.sampled_from([-3.5, 0, 0.25, 0.5, 1000])
RECS = (
    tables(["score"], SCORES)
    | tables(["rank"], st.integers(0, 9))
    | tables(["score", "rank"], SCORES, st.integers(1, 4))
)


def shuffled(frame):
    return frame.sample(frac=1, random_state=0)


def bag(*parts):
    """The rows, without ratings: a pair's rating is the latest so far, which depends on where the log is cut."""
    return Counter(row for part in parts for row in part.to_frame().drop(columns="rating").itertuples(index=False))


@given(RECS, LOGS, LOGS, st.integers(1, 9))
def test_metrics_stay_in_range_and_ignore_row_order(recs, test, train, k):
    test, train = (
        log.assign(item_id=log["item_id"].replace(swap)) for log, swap in [(test, TO_TEST), (train, TO_TRAIN)]
    )
    table = nr.evaluate(recs, test, train, CATALOGUE, k=k)
    values = np.append(table, table.per_user.iloc[:, 2:])
    assert table.shape == (1, 9) and table.drop(columns=f"ILD@{k}").notna().all(axis=None)
    assert not ((values < -1e-12) | (values > 1 + 1e-12)).any()
    assert table.equals(nr.evaluate(*map(shuffled, [recs, test, train, CATALOGUE]), k=k))


@given(LOGS, st.integers(1, 3), st.integers(0, 5), st.booleans())
def test_a_split_loses_and_repeats_nothing_and_ignores_row_order(log, n, seed, validation):
    def splits(data):
        options = {"seed": seed, "validation": validation}
        timed = [split_time(data, data.timestamps.max(), **options)] if np.ptp(data.timestamps) else []
        by_user = [split_last(data, n, **options), split_random(data, n, **options), split_random(data, 0.4, **options)]
        return [*timed, *by_user, *split_folds(data, 3, **options)]

    data = nr.read(log)
    assert len(data) == len(log.drop_duplicates(["user_id", "item_id"]))
    made = splits(data)
    for split, again in zip(made, splits(nr.read(shuffled(log))), strict=True):
        assert bag(split.train, split.validation, split.test) == bag(data) == bag(split.known, split.test)
        assert split.train.to_frame().equals(again.train.to_frame()) and bag(split.test) == bag(again.test)
    assert all(split.train.activity.all() for split in made[-6:])
    assert bag(*(fold.test for fold in made[-3:])) == bag(data.take(data.activity[data.users] > 1))


@pytest.mark.parametrize("method", RERANKERS)
@settings(max_examples=6)
@given(recs=RECS, train=LOGS, diversity=st.sampled_from([0.3, 0.7, 1.0]), k=st.integers(1, 9))
def test_rerankers_return_distinct_candidates_and_are_off_at_zero(method, recs, train, diversity, k):
    def lists(recs, diversity):
        frame = nr.rerank(recs, CATALOGUE, train, method=method, diversity=diversity, k=k)
        return frame.groupby("user_id")["item_id"].agg(list).to_dict()

    keys = [key for key in ["rank", "score", "item_id"] if key in recs]
    ordered = recs.sort_values(keys, ascending=[key != "score" for key in keys]).drop_duplicates(["user_id", "item_id"])
    candidates = ordered.groupby("user_id")["item_id"].agg(list).to_dict()
    assert lists(recs, 0) == {user: items[:k] for user, items in candidates.items()}
    varied = lists(recs, diversity)
    assert varied == lists(shuffled(recs), diversity)
    for user, items in candidates.items():
        assert len(varied[user]) == len({*varied[user]} & {*items}) == min(k, len(items))


@given(RECS, RECS)
def test_a_blend_keeps_every_pair_and_ignores_row_order(first, second):
    blended = nr.blend([first, second])
    pairs = pd.concat([first, second])[["user_id", "item_id"]].drop_duplicates()
    assert sorted(blended[["user_id", "item_id"]].to_numpy().tolist()) == sorted(pairs.to_numpy().tolist())
    assert blended["score"].between(0, 1).all() and blended.equals(nr.blend([shuffled(first), shuffled(second)]))

"""Splits that hold out users, and recommenderlab's published figures on its own split."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import noverec_nb as nr
from noverec_nb.core.interfaces import average
from noverec_nb.data.protocols import split_users, user_folds
from noverec_nb.data.read import read
from noverec_nb.metrics.accuracy import Precision
from noverec_nb.metrics.novelty import NoveltyPop
from noverec_nb.metrics.rating_error import rating_error
from noverec_nb.metrics.top_n import RaterDiversity, TailSerendipity
from noverec_nb.scorers.imputed_svd import ImputedSVD
from noverec_nb.scorers.predictors import RatingPopularity
from noverec_nb.scorers.rating_neighbours import RatingUserKNN
from noverec_nb.scorers.recommend import recommend

LOG = pd.DataFrame([(user, item) for user in range(20) for item in range(user + 1)], columns=["user_id", "item_id"])
DATA = read(LOG)  # User u has u + 1 items.


@pytest.mark.parametrize("given", [1, 5, -1, -3])
def test_folds_test_each_user_once_and_lose_no_row(given):
    folds = user_folds(DATA, given, folds=3)
    assert sorted(np.concatenate([fold.users for fold in folds])) == list(range(abs(given), 20))
    for fold in folds:
        assert sorted([*fold.train.rows, *fold.shown.rows, *fold.test.rows]) == list(range(len(LOG)))
        assert sorted(fold.known.rows) == sorted([*fold.train.rows, *fold.shown.rows])
        assert (
            set(fold.shown.users) == set(fold.test.users) == set(fold.users) == set(range(20)) - set(fold.train.users)
        )
        assert ((fold.shown if given > 0 else fold.test).activity[fold.users] == abs(given)).all()


def test_the_seed_decides_and_row_order_does_not():
    shown = split_users(DATA, 3).shown.to_frame()
    assert shown["user_id"].nunique() == 4  # A fifth of 17, rounded up
    assert shown.equals(split_users(read(LOG[::-1]), 3).shown.to_frame())
    assert not shown.equals(split_users(DATA, 3, seed=1).shown.to_frame())


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: split_users(DATA, 0), "`given` is 0"),
        (lambda: split_users(DATA, 20), "No user"),
        (lambda: split_users(DATA, share=0), "no test user"),
        (lambda: split_users(DATA.take(DATA.users > 0), 1, share=1), "no training user"),
        (lambda: user_folds(DATA, folds=1), "`folds` is 1"),
        (lambda: user_folds(DATA, 18), "no test user"),
    ],
)
def test_an_impossible_split_is_refused(call, message):
    with pytest.raises(nr.InputError, match=message):
        call()


def r_sampler(seed):
    """R's `sample(n, size) - 1` after `set.seed(seed)`, for n up to 65,536."""
    values = [seed]
    for _ in range(675):
        values.append((69069 * values[-1] + 1) % 2**32)
    twister = np.random.MT19937()
    twister.state = {"bit_generator": "MT19937", "state": {"key": np.array(values[52:], np.uint32), "pos": 624}}

    def sample(n, size):
        pool, drawn = list(range(n)), []
        while len(drawn) < size:
            index = (twister.random_raw() >> 16) % 2 ** (len(pool) - 1).bit_length()
            if index < len(pool):
                drawn.append(pool[index])
                pool[index] = pool[-1]
                pool.pop()
        return drawn

    return sample


def test_recommenderlab_figures_on_its_own_split(real_data):
    """Run A1 of the study chapter with R's random draws and misplaced flags. Novelty and RMSE are as published."""
    data = nr.load(real_data("ml-100k"))
    films = ~pd.Index(data.titles).duplicated()
    data, sample = replace(data.take(films[data.items]), listed=films), r_sampler(123)
    drawn, shown = sample(943, 754), np.empty(len(data), bool)
    flags = [np.isin(np.arange(count), sample(count, 10)) for count in data.activity]
    shown[np.lexsort([data.users, data.items])] = np.concatenate(flags)
    # Equally similar users are taken in the order drawn, so that becomes the order of the codes.
    order = np.concatenate([drawn, np.setdiff1d(np.arange(943), drawn)])
    codes = order.argsort()[data.users]
    rows = codes.argsort(kind="stable")
    data = replace(data, user_ids=data.user_ids[order], **vars(replace(data.interactions, users=codes).at(rows)))
    shown = shown[rows]
    train, known, test = (data.take(part) for part in [data.users < 754, shown, (data.users >= 754) & ~shown])
    users = 754 + np.flatnonzero(known.activity[754:])

    metrics = [metric(5) for metric in [Precision, NoveltyPop, RaterDiversity, TailSerendipity]]
    ubcf = RatingUserKNN(25, among="all")
    for model, expected, tolerance in [
        (RatingPopularity(), [0.4391, 0.2219, 0.5031, 0], 5e-5),
        (ImputedSVD(20), [0.0033, 0.9969, 0.9, 0.0033], 5e-5),
        (ubcf, [0.0957, 0.87, 0.9013, 0.0522], 0.006),  # In R, rounding noise settles many ties.
    ]:
        lists = recommend(model.fit(train), known, 5, users)
        np.testing.assert_allclose([average(metric(lists, data, test)) for metric in metrics], expected, atol=tolerance)
    error = rating_error(ubcf.predict(test, known, clip=False), test)
    np.testing.assert_allclose(error[:2], [1.2108, 0.9530], atol=0.003)

"""A made-up shop in which every chance is known, so that the true loss of any lists is a sum."""

from functools import cache

import numpy as np
import pandas as pd

N_ITEMS = 500
DEPTH = 60
DISCOUNTS = 1 / np.log2(np.arange(2, 12))


class World:
    """Each user has `DEPTH` candidates, and in each period chooses one of them by its `chances`."""

    def __init__(self, users=6000, seed=0):
        rng = np.random.default_rng(seed)
        self.users = np.arange(users)
        self.appeal = 1 / np.arange(5, N_ITEMS + 5)
        self.margins = rng.lognormal(0, 0.7, N_ITEMS).round(2)
        liking = np.log(self.appeal) + rng.gumbel(size=(users, N_ITEMS))
        order = np.argsort(-liking + 1.5 * rng.gumbel(size=liking.shape), axis=1)
        self.train = pd.DataFrame({"user_id": self.users.repeat(3), "item_id": order[:, :3].ravel()})
        own = np.take_along_axis(liking, order[:, 3 : 3 + DEPTH], axis=1)
        best = np.argsort(-own, axis=1)
        self.offered = np.take_along_axis(order[:, 3 : 3 + DEPTH], best, axis=1)
        self.scores = np.exp(0.8 * np.take_along_axis(own, best, axis=1))
        self.chances = self.scores / self.scores.sum(axis=1, keepdims=True)
        genres = [f"G{item % 12}" for item in range(N_ITEMS)]
        self.items = pd.DataFrame({"item_id": range(N_ITEMS), "genres": genres, "margin": self.margins})
        self.candidates = pd.DataFrame(
            {"user_id": self.users.repeat(DEPTH), "item_id": self.offered.ravel(), "score": self.scores.ravel()}
        )

    def with_taste_for_hits(self, power):
        """The chances of users who lean towards the popular items. `power` is one number, or one for each user."""
        leaning = self.chances * self.appeal[self.offered] ** np.reshape(power, (-1, 1))
        return leaning / leaning.sum(axis=1, keepdims=True)

    def choices(self, seed, chances=None):
        chances = self.chances if chances is None else chances
        luck = np.random.default_rng([1, seed]).random((len(self.users), 1))
        places = (chances.cumsum(axis=1) < luck).sum(axis=1).clip(max=DEPTH - 1)
        return pd.DataFrame({"user_id": self.users, "item_id": self.offered[self.users, places]})

    def expected(self, top, chances=None):
        """For each user, what the lists `top` (users by ranks) truly score."""
        by_item = np.zeros((len(self.users), N_ITEMS))
        np.put_along_axis(by_item, self.offered, self.chances if chances is None else chances, axis=1)
        hits = np.take_along_axis(by_item, top, axis=1)
        value = (hits * self.margins[top]).sum(axis=1)
        return pd.DataFrame({"NDCG": hits @ DISCOUNTS, "Recall": hits.sum(axis=1), "Value": value})

    def top_of(self, reranker):
        return reranker.apply(self.candidates).sort_values(["user_id", "rank"])["item_id"].to_numpy().reshape(-1, 10)

    def true_loss(self, top, chances=None, among=slice(None)):
        """The larger of the losses in NDCG and in recall."""
        new, old = (self.expected(each, chances)[among].mean() for each in [top, self.offered[:, :10]])
        return (1 - new / old)[["NDCG", "Recall"]].max()


world = cache(World)

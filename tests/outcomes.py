"""Made-up logs, and the options with which each gives one outcome of a run."""

from functools import cache

import numpy as np
import pandas as pd

import noverec_nb as nr

N_ITEMS = 400
START = 1_700_000_000
YEAR = 365 * 86_400


def made_log(users, by_taste, fashions, late_rush=0.0):
    """A year of 24 choices a user. A share `by_taste` lies near the user's taste; the rest follow what sells.

    What sells changes `fashions` times a year. In the last tenth, a share `late_rush` goes to old best-sellers.
    """
    rng, rows = np.random.default_rng(0), []
    sales = [rng.permutation(1 / np.arange(1, N_ITEMS + 1)) for _ in range(fashions)]
    best_sellers = sales[0] >= 1 / 12
    for user in range(users):
        taste = np.exp(-np.abs(np.arange(N_ITEMS) - rng.integers(N_ITEMS)) / 10)
        unseen = np.ones(N_ITEMS, bool)
        for moment in np.sort(rng.random(24)):
            selling = sales[int(moment * fashions)]
            chances = unseen * (by_taste * taste / taste.sum() + (1 - by_taste) * selling / selling.sum())
            if moment > 0.9 and rng.random() < late_rush:
                chances *= best_sellers
            item = rng.choice(N_ITEMS, p=chances / chances.sum())
            unseen[item] = False
            rows.append((f"user-{user}", item, START + int(moment * YEAR)))
    items = pd.DataFrame({"item_id": range(N_ITEMS)})
    items["title"] = [f"Thing {item // 2}" for item in range(N_ITEMS)]  # Two items share each title.
    items["genres"] = [f"G{item // 30}|H{item % 4}" for item in range(N_ITEMS)]
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"]), items


def news_log(days=120, users=400, per_day=12, seed=0):
    """Articles that are read for two days. Each has a topic and an appeal, and each reader likes two topics."""
    rng, rows = np.random.default_rng(seed), []
    born = np.sort(rng.random(days * per_day)) * days
    topic, appeal = rng.integers(8, size=len(born)), rng.lognormal(size=len(born))
    for user in range(users):
        liking = np.where(np.isin(topic, rng.choice(8, 2, replace=False)), 6.0, 1.0) * appeal
        for visit in 1 + np.sort(rng.random(rng.poisson(days / 4))) * (days - 1):
            chances = liking * ((born < visit) & (born > visit - 2))
            for step in range(min(rng.integers(1, 4), np.count_nonzero(chances))):
                item = rng.choice(len(born), p=chances / chances.sum())
                liking[item] = chances[item] = 0
                rows.append(
                    (f"reader-{user}", f"story-{item * 7919 % 10_007}", START + int(visit * 86_400) + 90 * step)
                )
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"]).sort_values("timestamp", ignore_index=True)


def sittings_log():
    """As `made_log`, but each user's choices come in fours, a minute apart. Few items are on offer."""
    log, items = made_log(400, by_taste=0.7, fashions=4)
    log["timestamp"] = log["timestamp"].to_numpy()[log.index // 4 * 4] + 60 * (log.index % 4)
    return log, items.assign(offer=items["item_id"] % 200 == 0)


CASES = {  # Each has its outcome, the log with its items, and the options.
    "ship": ("ship", lambda: made_log(400, by_taste=0.6, fashions=4), {}),
    "nothing safe": ("nothing safe", lambda: made_log(25, by_taste=0.6, fashions=4), {}),
    "simple list": ("simple list", lambda: made_log(400, by_taste=0.85, fashions=1, late_rush=0.55), {"budget": 0.15}),
    "loss grows": ("loss grows", lambda: made_log(600, by_taste=0.85, fashions=1, late_rush=0.25), {"budget": 0.15}),
    "nothing over": ("simple list", lambda: made_log(400, by_taste=0.0, fashions=1), {"goals": "MRR"}),
    "weak spot": ("ship", lambda: made_log(800, by_taste=0.6, fashions=4), {"budget": 0.15, "goals": "NoveltyPop"}),
    "live": ("ship", sittings_log, {"refresh": "live", "rules": {"at_least": {"offer": 2}}}),
}


@cache
def run_of(case):
    _, tables, options = CASES[case]
    return nr.run(*tables(), **options)

"""Fixtures for real and made-up data, and settings for property tests."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from outcomes import run_of

import noverec_nb as nr
from noverec_nb.data.splits import split_last
from noverec_nb.scorers.neighbours import ItemKNN
from noverec_nb.scorers.recommend import recommend

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if "NOVEREC_DATA" in os.environ:  # Tests and notebooks run in other folders.
    os.environ["NOVEREC_DATA"] = str(Path(os.environ["NOVEREC_DATA"]).resolve())


def data_path(name):
    """The file or folder `name` under $NOVEREC_DATA. Without it the test is skipped; in CI it fails."""
    path = Path(os.environ.get("NOVEREC_DATA", "")) / name
    reason = f"needs {name} under $NOVEREC_DATA; it may not be redistributed, so it is not in the repository"
    require("NOVEREC_DATA" in os.environ and path.exists(), reason)
    return path


@pytest.fixture(scope="session")
def real_data():
    """`real_data("ml-100k")` is that folder's path."""
    return data_path


@pytest.fixture(scope="session")
def shop():
    """A small seeded log and its items. Users stay near a taste of their own, and many times tie."""
    rng, rows = np.random.default_rng(0), []
    for user in range(300):
        chances = np.exp(-np.abs(np.arange(400) - rng.integers(400)) / 15) + 0.3 / np.arange(1, 401)
        items = rng.choice(400, rng.integers(6, 25), replace=False, p=chances / chances.sum())
        rows += [
            (f"u{user}", item, rng.integers(1, 6), 1000 + 3 * user + step // 2 * 50) for step, item in enumerate(items)
        ]
    genres = [f"G{item // 50}|H{item % 3}" for item in range(400)]
    items = pd.DataFrame({"item_id": range(400), "title": [f"Thing {item}" for item in range(400)], "genres": genres})
    return pd.DataFrame(rows, columns=["user_id", "item_id", "rating", "timestamp"]), items


@pytest.fixture(scope="session")
def shop_run(shop):
    return nr.run(*shop)


@pytest.fixture(scope="session")
def blend_run():
    """A run whose reference weighs many signals. That of `shop_run` needs only one."""
    return run_of("ship")


@pytest.fixture(scope="session")
def shop_tuning(shop):
    """A tuning of ItemKNN's candidates, with those candidates, the held-out rows and the training data."""
    split = split_last(nr.read(*shop), validation=False)
    candidates = recommend(ItemKNN().fit(split.train), split.train, 50).to_frame()
    inputs = candidates, split.test.to_frame(), split.train
    return nr.tune(*inputs), *inputs


@pytest.fixture
def save(tmp_path):
    """`save(content, name)` writes text or bytes to a file under `tmp_path`, and gives its path."""

    def save(content, name="log.csv"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def require(condition, reason):
    """Skip a test whose outside needs are not met; in CI, fail it."""
    if not condition:
        (pytest.fail if os.environ.get("NOVEREC_STRICT") else pytest.skip)(reason)

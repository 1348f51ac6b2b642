"""Fixtures for real data, which is not in the repository, and settings for property tests."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if "NOVEREC_DATA" in os.environ:  # Tests and notebooks run in other folders.
    os.environ["NOVEREC_DATA"] = str(Path(os.environ["NOVEREC_DATA"]).resolve())


def data_path(name):
    """The file or folder `name` under $NOVEREC_DATA. Without it the test is skipped; in CI it fails."""
    path = Path(os.environ.get("NOVEREC_DATA", "")) / name
    if "NOVEREC_DATA" not in os.environ or not path.exists():
        stop = pytest.fail if os.environ.get("NOVEREC_REQUIRE_DATA") else pytest.skip
        stop(f"needs {name} under $NOVEREC_DATA; it may not be redistributed, so it is not in the repository")
    return path


@pytest.fixture(scope="session")
def real_data():
    """`real_data("ml-100k")` is that folder's path."""
    return data_path

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=20,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference"


@pytest.fixture
def reference():
    """The folder of outside answers, which is not part of the repository."""
    if not REFERENCE.is_dir():
        reason = "the reference fits in ../shared/reference are absent"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return REFERENCE


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def small():
    """Six rows with a count c and a binary b, whose fits R gives as stated where they are used."""
    return pd.DataFrame({"x": np.arange(6.0), "c": [1, 0, 2, 4, 3, 7], "b": [0, 1, 0, 0, 1, 1]})

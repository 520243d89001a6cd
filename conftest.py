import os
import sys
import tempfile

import pytest

os.environ["MPLBACKEND"] = "Agg"
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"  # or idle threads spin on the other workers' cores


def pytest_configure(config):
    """Let the workers, and the processes that tests start, share what this run has compiled."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    # One worker may read an entry that another is writing, and then compiles it itself.
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")


@pytest.fixture(autouse=True)
def figures_are_closed():
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")

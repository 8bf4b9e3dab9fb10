import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public question sets, which are not part of the repository."""
    if "PROBESTACK_DATA" not in os.environ:
        pytest.skip("PROBESTACK_DATA does not name the folder of public question sets")
    return Path(os.environ["PROBESTACK_DATA"]).resolve()

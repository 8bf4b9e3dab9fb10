import pytest

from probestack import Detector
from tests.support.serving import serving


@pytest.fixture(scope="module")
def detector(detector_folder):
    return Detector.load(detector_folder)


@pytest.fixture(scope="module")
def served(detector):
    with serving(detector, max_body_bytes=100_000, max_queue=40) as server:
        yield server

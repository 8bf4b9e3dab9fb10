import gc
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from probestack.cluster.resources import MALLOC_SETTINGS, thread_settings
from probestack.flows.server import quiet_prefect

quiet_prefect()
# A shell's background job ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)
# At its usual threshold, the collector takes a third of the time that the imports take.
gc.set_threshold(100_000)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=5000)
settings.load_profile("seeded")


def pytest_xdist_setupnodes():
    """Set up the test processes before they start, since pytest's plugins import numpy early.

    Threads that spin while they wait would take the other test process's core. Huge pages save a
    few percent of the time.
    """
    os.environ.update(thread_settings(1) | MALLOC_SETTINGS, OMP_WAIT_POLICY="PASSIVE")
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public question sets, which are not part of the repository."""
    if "PROBESTACK_DATA" not in os.environ:
        pytest.skip("PROBESTACK_DATA does not name the folder of public question sets")
    return Path(os.environ["PROBESTACK_DATA"]).resolve()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def scheduler():
    """The address of a real Dask scheduler with two worker processes."""
    import dask

    from probestack.cluster.local import local_cluster
    from tests.support.forking import fork_server

    forking = {"distributed.worker.multiprocessing-method": fork_server().get_start_method()}
    with ExitStack() as stack:
        with dask.config.set(forking):
            address = stack.enter_context(local_cluster([thread_settings(1)] * 2))
        yield address


@pytest.fixture
def no_scheduler():
    """An address at which nothing listens, and which no other program can take."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory):
    """The address of a real `prefect server`, which this process's flows then report to."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import temporary_settings

    from tests.support.servers import prefect_server_start

    with (
        prefect_server_start(tmp_path_factory.mktemp("prefect")) as url,
        temporary_settings({"api.url": url}),
    ):
        yield url
        # Or they would wait, at exit, for a server that has gone.
        EventsWorker.drain_all(timeout=5)
        APILogWorker.drain_all(timeout=5)


@pytest.fixture(scope="session")
def trained_store(tmp_path_factory, tiny_model):
    """Not to be changed: tests that write take `store_copy`."""
    from probestack.train import train_probes
    from tests.support.stores import extract_here, labelled_questions

    folder = tmp_path_factory.mktemp("trained")
    positions = ("last", "prompt_last", "least_likely", "max", "tokens")
    extract_here(tiny_model, labelled_questions(240), folder / "store", 64, positions=positions)
    train_probes(folder / "store", name="first", workers=1)
    return folder / "store"


@pytest.fixture(scope="session")
def detector_folder(tmp_path_factory, trained_store):
    from probestack.detector.export import export_detector
    from probestack.store.snapshot import Snapshot

    folder = tmp_path_factory.mktemp("exported") / "detector"
    export_detector(Snapshot.open(trained_store), str(folder))
    return folder


@pytest.fixture(scope="session")
def span_folder(tmp_path_factory, tiny_model):
    """A `store` with a span run, and its `detector`. Not to be changed."""
    from tests.support.long_answers import exported, long_answers

    return exported(tiny_model, long_answers(160), tmp_path_factory.mktemp("spans"))


@pytest.fixture
def store_copy(trained_store, tmp_path):
    return Path(shutil.copytree(trained_store, tmp_path / "store"))


@pytest.fixture
def compiler(request, monkeypatch):
    """Build the kernels with the compiler that the test is parametrised with."""
    from probestack.kernels import library
    from tests.support.kernels import NO_COMPILER

    if request.param != NO_COMPILER and not shutil.which("g++"):
        pytest.skip("GCC is not installed")
    monkeypatch.setenv("CXX", request.param)
    library.load_library.cache_clear()
    assert (library.load_library() is None) == (request.param == NO_COMPILER)
    yield
    library.load_library.cache_clear()


SERVER_FIXTURES = {"scheduler", "prefect_url", "dask", "demo", "s3_url", "page", "browser"}
MODEL_FOLDERS = {"detector", "engine", "extract", "flows", "models", "release_1"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that need a server or a model, and order them for two processes."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item).replace("/", "-")))
        if SERVER_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.servers)
        if "tiny_model" in item.fixturenames or item.path.parent.name in MODEL_FOLDERS:
            item.add_marker(pytest.mark.models)
    # Servers start late, since they poll until the end. The quick groups come last, so that neither
    # process then waits long for the other.
    stages = {
        _group_of(item): stage
        for stage, marker in [(0, "models"), (1, "servers")]
        for item in items
        if item.get_closest_marker(marker)
    }
    items.sort(key=lambda item: (stages.get(_group_of(item), 2), _group_of(item)))


def _group_of(item):
    """Name the tests that share slow fixtures with this one, and so run in the same process."""
    if "demo" in item.fixturenames:
        return "0-demo"
    if "prefect_url" in item.fixturenames or item.path.parent.name == "flows":
        return "1-flows"
    return item.nodeid.partition("::")[0]


@pytest.fixture(scope="module", autouse=True)
def _old_objects_are_frozen():
    """The imported libraries hold millions of objects, which every full collection would visit."""
    gc.collect()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=10, help="how often to SIGKILL a single command")
    parser.addoption("--run-kills", type=int, default=2, help="how often to SIGKILL a whole run")


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """`make demo`, run once in a folder of its own with this environment's probestack."""
    folder = tmp_path_factory.mktemp("demo")
    for name in "Makefile", "examples":
        (folder / name).symlink_to(Path(__file__).parents[1] / name)
    command = ["make", "-s", "-o", ".venv/installed", "demo", f"BIN={Path(sys.executable).parent}"]

    def make(**environment):
        result = subprocess.run(
            command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result

    store = folder / "runs/demo/SmolLM2-135M/facts"
    return SimpleNamespace(folder=folder, store=store, first_run=make(), make=make)

"""Interruptions and errors in a run whose only worker is the calling process."""

import gc
import os
import signal
import sys
import threading
import time
import traceback

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from transformers import PreTrainedModel

from probestack.cluster.worker_state import release
from probestack.engine.batch import Batch
from probestack.errors import UnfinishedError
from probestack.flows import run_experiment
from probestack.store.files import LocalFiles, files_at
from probestack.store.verify import find_faults
from tests.support.runs import STORE, n_committed
from tests.support.stores import LABELLED, labelled_questions, questions


def process_state():
    return {
        "environment": dict(os.environ),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "streams": (sys.stdout, sys.stderr),
        "collector": gc.isenabled(),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "random": torch.get_rng_state().tolist(),
    }


def n_models():
    gc.collect()
    return sum(issubclass(type(thing), PreTrainedModel) for thing in gc.get_objects())


def test_ctrl_c_stops_the_model_at_once_and_leaves_the_process_as_it_was(experiment, tmp_path):
    store, threads = tmp_path / "out" / STORE, []

    def interrupt_in_the_second_shard(*_):
        if n_committed(store, "commits"):
            threads.append(threading.current_thread())
            if len(threads) == 1:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    release()
    before, models_before, n_frozen = process_state(), n_models(), gc.get_freeze_count()
    with (
        register_module_forward_hook(interrupt_in_the_second_shard),
        pytest.raises(KeyboardInterrupt),
    ):
        run_experiment(experiment)
    # No module ran after the one during which the signal came.
    assert threads == [threading.main_thread()]
    assert process_state() == before
    assert gc.get_freeze_count() <= n_frozen
    assert n_models() <= models_before
    assert (find_faults(files_at(store)), n_committed(store, "commits")) == ([], 1)
    assert not list(store.glob(".running*"))


def test_one_worker_decodes_two_shards_in_one_batch_and_ctrl_c_stops_both(
    experiment, tmp_path, monkeypatch
):
    experiment |= {"cluster": {"workers": 1}, "data": {"sums": {"path": questions(400)}}}
    experiment["extract"] |= {"shard_size": 20, "shots": 0, "max_new_tokens": 20}
    store, forward, sizes = tmp_path / "out" / STORE, Batch.forward, []

    def interrupt_once_shards_share(batch, new_rows):
        sizes.append(len(batch.rows) + len(new_rows))
        if sizes[-1] > 20 and max(sizes[:-1], default=0) <= 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)  # Real steps take longer than it takes to start the next shard.
        return forward(batch, new_rows)

    release()
    models_before = n_models()
    monkeypatch.setattr(Batch, "forward", interrupt_once_shards_share)
    with pytest.raises(KeyboardInterrupt):
        run_experiment(experiment)
    assert max(sizes) > 20
    assert n_committed(store, "commits") < 10
    assert n_models() <= models_before
    assert find_faults(files_at(store)) == []


def test_a_bug_in_one_of_several_stores_is_shown_whole_and_not_retried(
    experiment, monkeypatch, capsys
):
    write, failures = LocalFiles.write, []

    def write_with_a_bug(files, path, data):
        if files.location.endswith("/sums") and path.startswith("shards/"):
            failures.append(path)
            raise TypeError("a bug")
        write(files, path, data)

    monkeypatch.setattr(LocalFiles, "write", write_with_a_bug)
    experiment["data"]["more"] = {"path": labelled_questions(40), "splits": "test", **LABELLED}
    with pytest.raises(UnfinishedError, match=r"1 of 2 stores failed.*TypeError: a bug") as raised:
        run_experiment(experiment)
    assert len(failures) == 1
    assert "in write_with_a_bug" in capsys.readouterr().err
    assert "in write_with_a_bug" in "".join(traceback.format_exception(raised.value))


def test_an_interrupted_report_leaves_the_earlier_one(experiment, tmp_path, monkeypatch):
    write, report = LocalFiles.write, tmp_path / "out/report.html"

    def write_half_of_the_report(files, path, data):
        if path.startswith(report.name):
            write(files, path, data[: len(data) // 2])
            raise KeyboardInterrupt
        write(files, path, data)

    report.parent.mkdir()
    report.write_text(earlier := "<html>An earlier report.</html>")
    monkeypatch.setattr(LocalFiles, "write", write_half_of_the_report)
    with pytest.raises(KeyboardInterrupt):
        run_experiment(experiment | {"train": {"components": "mlp", "layers": 0}})
    assert [path.read_text() for path in report.parent.glob("report*")] == [earlier]

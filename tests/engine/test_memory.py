"""Running out of memory, by an injected error, and spreading a model over devices."""

from itertools import count

import numpy as np
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

from probestack import open_store
from probestack.cluster.worker_state import release
from probestack.engine.batch import Batch
from probestack.engine.memory import default_budget
from probestack.engine.requests import Request
from probestack.errors import ModelError
from probestack.models import loading
from probestack.models.checkpoint import is_out_of_memory
from tests.support.engine import assert_equals_plain_pass, make_engine, random_prompts
from tests.support.plain import load_plain
from tests.support.stores import assert_same_rows, extract_here, questions

POSITIONS = ("last", "least_likely", "max", "tokens")


@pytest.fixture(autouse=True)
def fresh_model():
    """A worker's runner remembers the prefix that it has read, which would change the counts."""
    release()
    yield
    release()


def limit_batches(monkeypatch, fits):
    """Fail each pass for which `fits(rows, pass number)` is false. Return the failed sizes."""
    forward, passes, failed = Batch.forward, count(1), []

    def limited(batch, new_rows):
        if not fits(n_rows := len(batch.rows) + len(new_rows), next(passes)):
            failed.append(n_rows)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        return forward(batch, new_rows)

    monkeypatch.setattr(Batch, "forward", limited)
    return failed


def test_a_batch_is_split_until_it_fits_and_recovers_for_the_next_shard(
    tiny_model, tmp_path, monkeypatch
):
    settings = {"shots": 0, "positions": POSITIONS, "batch_size": 16}
    extract_here(tiny_model, questions(80), tmp_path / "whole", 40, **settings)
    release()
    # The first failure comes when some rows are done and others are halfway.
    failed = limit_batches(monkeypatch, lambda n_rows, number: number < 11 or n_rows <= 5)
    extract_here(tiny_model, questions(80), tmp_path / "split", 40, **settings)
    assert_same_rows(tmp_path / "split", tmp_path / "whole", exactly=False)
    # Each of the two shards starts with the full batch, and stays small once it has been split.
    assert failed == [16, 8, 16, 8]
    lengths = open_store(tmp_path / "split").samples()["response_ids"].list.len()
    assert np.all(lengths.to_numpy() <= 6)


def test_a_row_that_does_not_fit_alone_is_explained(tiny_model, tmp_path, monkeypatch):
    limit_batches(monkeypatch, lambda n_rows, number: False)
    with pytest.raises(ModelError, match=r"Even one row at a time.*Tried to allocate 2 GiB"):
        extract_here(tiny_model, questions(20), tmp_path)


def test_a_pass_of_reading_is_split_until_it_fits(tiny_model):
    engine, prompts, sizes = make_engine(tiny_model), random_prompts(9, shared=0), []

    def refuse_large_passes(_, args):
        sizes.append(args[0].numel())
        if sizes[-1] > 40:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    engine.model.get_input_embeddings().register_forward_pre_hook(refuse_large_passes)
    read = engine.generate([Request(prompt, [1, 2, 3]) for prompt in prompts])
    assert sizes[0] > 40
    assert_equals_plain_pass(read, load_plain(tiny_model), prompts)


def test_the_processors_own_error_is_known():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)
    assert not is_out_of_memory(RuntimeError("mat1 and mat2 shapes cannot be multiplied"))


@pytest.mark.parametrize(("free_gib", "gpu_gib", "cpu_gib"), [(70, 32, 2), (66, 32, 2), (3, 1, 1)])
def test_the_budget_follows_free_memory_in_steps(monkeypatch, free_gib, gpu_gib, cpu_gib):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib * 2**30, 80 * 2**30))
    assert default_budget(torch.device("cuda"), 0).slot_bytes == gpu_gib * 2**30
    assert default_budget(torch.device("cpu"), free_gib * 2**30).slot_bytes == cpu_gib * 2**30


def test_a_model_is_spread_over_no_more_gpus_than_it_was_given(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda number: (100 + number, 200))
    gpu = torch.device("cuda")
    assert loading._placement(gpu, 1) == {"device_map": gpu}
    assert loading._placement(gpu, 2)["max_memory"] == {0: 100, 1: 101}


def test_the_logits_are_picked_wherever_accelerate_sends_the_inputs(tiny_model):
    """The meta device stands for the first GPU, and the model's own for the last."""
    engine, requests = make_engine(tiny_model), list(map(Request, random_prompts(3)))
    expected = [answer.ids for answer in engine.generate(requests).answers]
    hook = AlignDevicesHook("meta", skip_keys=["input_ids", "position_ids"])
    add_hook_to_module(engine.model, hook)
    assert [answer.ids for answer in engine.generate(requests).answers] == expected

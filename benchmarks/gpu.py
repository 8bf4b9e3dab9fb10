"""Run the checks and benchmarks for a GPU.

The machine needs only torch, transformers, numpy, platformdirs, scikit-learn and pytest. Nothing is
downloaded, and probestack need not be installed.

    PYTHONPATH=. python benchmarks/gpu.py

The model has Llama-7B's shape and random weights. `--small` shrinks everything, for a CPU.
"""

import argparse
import random
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import peers
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from probestack.engine.capture import CaptureSpec
from probestack.engine.choice import choose_backend
from probestack.engine.loop import Engine
from probestack.engine.memory import default_budget
from probestack.engine.requests import Request, StopCriteria
from probestack.models.loading import best_device, native_dtype
from probestack.train.solvers import linear
from probestack.train.solvers.base import FitOptions, LabelledFeatures

T = TypeVar("T")

CHECKS = (
    "tests/engine/test_loop.py",
    "tests/engine/test_decoders.py",
    "tests/engine/test_reading.py",
    "tests/train/test_logistic.py",
)
POSITIONS = ("last", "prompt_last", "least_likely", "max")
DEVICE = best_device()


@dataclass(frozen=True)
class Size:
    """The sizes of the model and the data. The defaults are Llama-7B's and the paper's."""

    n_layers: int = 32
    n_heads: int = 32
    head_size: int = 128
    mlp_size: int = 11_008
    n_tokens: int = 32_000
    n_prompts: int = 512
    n_rows: int = 5000


SMALL = Size(n_layers=2, n_heads=4, head_size=16, mlp_size=96, n_tokens=500, n_prompts=32)


def timed(call: Callable[[], T]) -> tuple[T, float]:
    """Return a call's result and its seconds. It must end by bringing its results to the host."""
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.synchronize()
    started = time.perf_counter()
    return call(), time.perf_counter() - started


def random_job(size: Size) -> peers.Job:
    config = LlamaConfig(
        vocab_size=size.n_tokens,
        num_hidden_layers=size.n_layers,
        num_attention_heads=size.n_heads,
        hidden_size=size.n_heads * size.head_size,
        intermediate_size=size.mlp_size,
    )
    torch.manual_seed(0)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, native_dtype(DEVICE)))
    # One token in five ends an answer, so that they are about as long as TriviaQA's.
    return peers.Job(model.eval(), list(range(0, size.n_tokens, 5)), max_new_tokens=32)


def extraction(size: Size) -> None:
    """Time prompts as long as ten examples and a question. No side writes a store."""
    job, draw = random_job(size), partial(random.Random(0).choices, range(size.n_tokens))
    examples = draw(k=240)
    prompts = [examples + draw(k=10 + n % 21) for n in range(size.n_prompts)]
    choice = choose_backend(job.model)
    print(choice.note or "The packed engine passed its check.", flush=True)
    spec = CaptureSpec(
        choice.backend.architecture, peers.COMPONENTS, POSITIONS, (*range(size.n_layers),)
    )
    stop_criteria = StopCriteria(job.max_new_tokens, frozenset(job.ends), (), str)

    def with_engine(prompts: peers.Prompts) -> tuple[list[list[int]], dict]:
        engine = Engine(choice.backend, spec, stop_criteria, default_budget(DEVICE, 2**32))
        decoded = engine.generate([Request(prompt) for prompt in prompts])
        return [answer.ids for answer in decoded.answers], decoded.activations

    with_engine(prompts[:8])
    (answers, arrays), ours = timed(partial(with_engine, prompts))
    print(f"Extraction in {job.model.dtype}: {len(prompts) / ours:.1f} rows/s", flush=True)

    with_hooks = partial(peers.in_batches, peers.generate_with_hooks, job)
    with_hooks(prompts[:8], 8)
    for batch_size in 16, 32, 64, 128:
        results, theirs = timed(partial(with_hooks, prompts, batch_size))
        print(
            f"  generate with hooks, batch {batch_size}: probestack is {theirs / ours:.1f}x; "
            + peers.agreement(answers, lambda *site: arrays[site], results),
            flush=True,
        )


def head_probes(size: Size) -> None:
    """Time head probes a layer at a time, as a worker fits them, on features on the device."""
    torch.manual_seed(0)
    labels = (torch.rand(size.n_rows, device=DEVICE) < 0.5).float()
    scales = torch.arange(1, size.head_size + 1, device=DEVICE)[:, None] ** -0.5
    n_train, seconds, n_converged = size.n_rows * 4 // 5, 0.0, 0
    for number in range(-1, len(POSITIONS) * size.n_layers):
        factors = torch.randn(size.n_heads, size.n_rows, size.head_size, device=DEVICE)
        factors[..., 8] += labels
        features = factors @ (torch.randn_like(factors[:, : size.head_size]) * scales)
        splits = [
            LabelledFeatures(features[:, rows].contiguous(), labels[rows])
            for rows in (slice(n_train), slice(n_train, None))
        ]
        converged, taken = timed(lambda s=splits: int(linear.fit(*s, FitOptions()).converged.sum()))
        # The first only warms the device up.
        if number >= 0:
            seconds, n_converged = seconds + taken, n_converged + converged
    n_probes = len(POSITIONS) * size.n_layers * size.n_heads
    print(f"{n_probes:,} head probes, 8 values of C: {seconds:.1f} s; {n_converged:,} converged")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    size = SMALL if parser.parse_args().small else Size()
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "No GPU", flush=True)
    if subprocess.run([sys.executable, "-m", "pytest", "-q", "--noconftest", *CHECKS]).returncode:
        sys.exit("The checks failed, so nothing was timed.")
    head_probes(size)
    extraction(size)


if __name__ == "__main__":
    main()

"""Time the reading of given answers against a plain forward pass for each row.

    python benchmarks/reading.py FOLDER/ragtruth-qa.jsonl

Both sides get the same tokens in one process, capture every component at the four default
positions, and compute each answer token's log-probability and entropy. They are timed in turn.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import peers
import torch
from like_a_worker import restart_like_a_worker
from long_text import rows_near
from transformers import AutoModelForCausalLM, AutoTokenizer

from probestack.engine.capture import CaptureSpec
from probestack.engine.choice import choose_backend
from probestack.engine.loop import Engine
from probestack.engine.memory import default_budget
from probestack.engine.requests import Request, StopCriteria
from probestack.engine.runner import prepare_model
from probestack.models.loading import best_device

POSITIONS = ("last", "prompt_last", "least_likely", "max")
N_ROUNDS = 2


def make_engine(name: str, dtype: str, engine: str) -> Engine:
    model = prepare_model(AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(best_device()))
    backend = choose_backend(model, engine).backend
    layers = tuple(range(backend.architecture.n_layers))
    spec = CaptureSpec(backend.architecture, peers.COMPONENTS, POSITIONS, layers)
    stop = StopCriteria(0, frozenset(), (), str)
    return Engine(backend, spec, stop, default_budget(model.device, 2**33))


def compare(engines: dict[str, Engine], job: peers.Job, requests: list[Request]) -> None:
    seconds, read = dict.fromkeys(["plain", *engines], 0.0), {}
    for _ in range(N_ROUNDS):
        started = time.perf_counter()
        with torch.inference_mode():
            plain = [peers.plain_pass(job, r.prompt_ids, r.given_ids) for r in requests]
        seconds["plain"] += time.perf_counter() - started
        for name, engine in engines.items():
            started = time.perf_counter()
            read[name] = engine.generate(requests)
            seconds[name] += time.perf_counter() - started
    print(f"  a plain pass a row: {N_ROUNDS * len(requests) / seconds['plain']:.2f} rows/s")
    for name, found in read.items():
        arrays = partial(lambda found, *site: found.activations[site], found)
        agreement = peers.agreement([answer.ids for answer in found.answers], arrays, plain)
        print(f"  {name}: {seconds['plain'] / seconds[name]:.2f}x; {agreement}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=12)
    parser.add_argument("--prompt-tokens", type=int, default=600)
    parser.add_argument("--dtype", default="float32")
    given = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    rows = rows_near(given.answers, given.model, given.prompt_tokens)
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=given.dtype)
    job = peers.Job(model.to(best_device()), [], 0)
    engines = {name: make_engine(given.model, given.dtype, name) for name in ("packed", "stock")}
    cases = {
        "One answer to each source": rows.unique("prompt", keep="first", maintain_order=True),
        "Six answers to each source": rows,
    }
    for title, some in cases.items():
        prompts, answers = (
            tokenizer(some[c][: given.rows].to_list()).input_ids for c in some.columns
        )
        lengths = [sum(map(len, each)) / len(each) for each in (prompts, answers)]
        print(f"{title}, {lengths[0]:.0f} + {lengths[1]:.0f} tokens a row, {given.dtype}")
        compare(engines, job, list(map(Request, prompts, answers)))


if __name__ == "__main__":
    restart_like_a_worker()
    main()

"""Time extraction against its peers, with the same prompts, dtype, threads and outputs.

    python benchmarks/extraction.py QUESTIONS

No side is timed loading the model. probestack is timed writing its store; the peers keep their
arrays in memory. `hooks` is timed at each batch size, and the other batched peers at its best. A
peer's rate does not grow with more batches, so `--every` may give it only some of the prompts. The
one that takes a prompt at a time is given an eighth of those.
"""

import argparse
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import peers
import torch
from like_a_worker import restart_like_a_worker
from measuring import median_seconds
from transformers import AutoModelForCausalLM, AutoTokenizer

import probestack
from probestack.cluster.factory import open_cluster
from probestack.cluster.resources import ResourceRequest
from probestack.cluster.worker_state import compute
from probestack.config.cluster import ClusterConfig
from probestack.config.experiment import DatasetConfig, StoreConfig
from probestack.config.extract import ExtractConfig, ModelConfig
from probestack.engine.backends.packing import pack
from probestack.engine.rows import Transcript
from probestack.extract import worker
from probestack.extract.plan import ExtractionPlan, plan_extraction
from probestack.models.loading import best_device
from probestack.store.recipe import Recipe

PEERS = {
    "hooks": peers.generate_with_hooks,
    "nnsight": peers.with_nnsight,
    "bare": peers.bare_generate,
    "two-passes": peers.two_passes,
}


def time_probestack(plan: ExtractionPlan) -> tuple[float, int]:
    """Return the seconds that the default Dask workers take, and the number of workers."""
    shards = plan.claim()
    request = ResourceRequest("extract", len(shards), plan.sizing.worker_bytes)
    with (
        open_cluster(ClusterConfig(scheduler="local")) as cluster,
        cluster.workers(request) as workers,
    ):
        n_workers = len(workers.client.run(load_model, plan.job))
        started = time.perf_counter()
        for error in workers.run_all([worker.ShardTask(plan.job, shard) for shard in shards]):
            raise error
        return time.perf_counter() - started, n_workers


def load_model(job: worker.ExtractionJob) -> None:
    compute(worker.runner_for, job)


def job_like(recipe: Recipe) -> peers.Job:
    tokenizer = AutoTokenizer.from_pretrained(recipe.model.name)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    ends = [tokenizer.eos_token_id, *(n for n, text in enumerate(texts) if "\n" in text)]
    model = AutoModelForCausalLM.from_pretrained(recipe.model.name, dtype=recipe.model.dtype)
    return peers.Job(model.to(best_device()), ends, recipe.decoding.max_new_tokens)


def matmul_seconds(job: peers.Job, store: probestack.Store) -> float:
    """Return the least time that the linear layers could take, at one large product's speed.

    A shared prefix is read once, and logits are made only for the answer and its end.
    """
    square = torch.randn(2048, 2048, dtype=job.model.dtype, device=job.model.device)
    weights_a_second = 2048**3 / median_seconds(lambda: (square @ square)[0, 0].item())
    prompts, answers = (store.samples()[name].to_list() for name in ("prompt_ids", "response_ids"))
    n_answered = sum(map(len, answers))
    n_read = len(pack([], map(Transcript, sorted(prompts))).ids) + n_answered
    in_blocks = sum(w.numel() for w in job.model.model.layers.parameters() if w.ndim == 2)
    in_head = job.model.lm_head.weight.numel()
    return (n_read * in_blocks + (n_answered + len(answers)) * in_head) / weights_a_second


def time_peer(
    name: str, batch_size: int, every: int, job: peers.Job, store: probestack.Store
) -> tuple[float, str]:
    """Return a peer's rows a second, and how well its results agree with the store."""
    some = slice(None, None, 8 * every if batch_size == 1 else every)
    prompts, answers = (store.samples()[c][some].to_list() for c in ("prompt_ids", "response_ids"))
    started = time.perf_counter()
    results = peers.in_batches(PEERS[name], job, prompts, batch_size)
    rate = len(prompts) / (time.perf_counter() - started)
    return rate, peers.agreement(answers, lambda *site: store.activations(*site)[some], results)


def compare(plan: ExtractionPlan, names: list[str], batch_sizes: list[int], every: int) -> None:
    (seconds, n_workers), recipe = time_probestack(plan), plan.manifest.recipe
    store, job = probestack.open_store(plan.config.out), job_like(recipe)
    lengths = store.sql("select avg(len(prompt_ids)), avg(len(response_ids)) from samples").row(0)
    ours = len(plan.rows) / seconds
    print(
        f"{recipe.model.name}, {recipe.model.dtype}, {torch.get_num_threads()} threads, "
        f"{len(plan.rows)} rows, {lengths[0]:.0f} + {lengths[1]:.0f} tokens a row\n"
        f"  probestack, those threads in {n_workers} workers: {ours:.2f} rows/s, "
        f"{matmul_seconds(job, store) / seconds:.0%} of the matmul ceiling",
        flush=True,
    )
    for name in sorted(names, key=list(PEERS).index):
        rates = {}
        for size in [1] if name == "two-passes" else batch_sizes:
            rates[size], agreement = time_peer(name, size, every, job, store)
            figures = f"{rates[size]:.2f} rows/s; probestack is {ours / rates[size]:.1f}x"
            print(f"  {name}, batch {size}: {figures}; {agreement}", flush=True)
        if name == "hooks":
            batch_sizes = [max(rates, key=rates.__getitem__)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--shots", type=int)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 32, 64, 128])
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--dtype")
    parser.add_argument("--engine", default="auto")
    given = parser.parse_args()
    data = DatasetConfig(path=given.questions, limit=given.rows)
    settings = ExtractConfig(
        shots=given.shots, dtype=given.dtype, stop=("\n",), engine=given.engine
    )
    with TemporaryDirectory() as out, warnings.catch_warnings(action="ignore"):
        plan = plan_extraction(StoreConfig(ModelConfig(name=given.model), data, settings, out))
        compare(plan, given.peers, given.batch_sizes, given.every)


if __name__ == "__main__":
    restart_like_a_worker()
    main()

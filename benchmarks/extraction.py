"""Time extraction against its peers, with the same prompts, dtype, threads and outputs.

    python benchmarks/extraction.py QUESTIONS

No side is timed loading the model. probestack is timed writing its store; the peers keep their
arrays in memory. `hooks` is timed at each batch size, and the other batched peers at its best. A
peer's rate does not grow with more batches, so `--every` may give it only some of the prompts. The
one that takes a prompt at a time is given an eighth of those. llama.cpp is timed with each
`--llama-server` and each number of slots, after every slot has cached the shared prefix.

With `--prompt-tokens`, QUESTIONS is a file of RAGTruth, whose prompts of about that length get
answers of up to 128 tokens.
"""

import shlex
import time
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import llama_cpp
import peers
import torch
from like_a_worker import restart_like_a_worker
from long_text import rows_near
from measuring import median_seconds
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import probestack
from probestack.cluster.factory import open_cluster
from probestack.cluster.resources import ResourceRequest
from probestack.cluster.worker_state import compute
from probestack.config.cluster import ClusterConfig
from probestack.config.experiment import DatasetConfig, StoreConfig
from probestack.config.extract import ExtractConfig, ModelConfig
from probestack.engine.backends.packing import n_shared, pack
from probestack.engine.rows import Transcript
from probestack.extract import worker
from probestack.extract.plan import ExtractionPlan, plan_extraction
from probestack.models import prepacking
from probestack.models.loading import best_device
from probestack.store.recipe import Recipe

PEERS = {
    "hooks": peers.generate_with_hooks,
    "nnsight": peers.with_nnsight,
    "bare": peers.bare_generate,
    "two-passes": peers.two_passes,
}
LLAMA_CPP = "llama.cpp"
LONG_ANSWER_TOKENS = 128

Answerer = Callable[[peers.Prompts], list[peers.Result]]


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
    stop = recipe.decoding.stop
    stopping = [n for n, text in enumerate(texts) if any(each in text for each in stop)]
    ends = [tokenizer.eos_token_id, *stopping]
    model = AutoModelForCausalLM.from_pretrained(recipe.model.name, dtype=recipe.model.dtype)
    return peers.Job(model.to(best_device()), ends, recipe.decoding.max_new_tokens, stop)


@torch.inference_mode()
def matmul_ceilings(model: PreTrainedModel) -> dict[str, float]:
    """Return the operations a second of one large product, in each way that torch offers."""
    size, placement = 2048, {"dtype": model.dtype, "device": model.device}
    layers = {"torch's default": nn.Sequential(nn.Linear(size, size, bias=False, **placement))}
    if prepacking.can_prepack(model):
        layers["prepacked"] = deepcopy(layers["torch's default"])
        prepacking.prepack_linear_layers(layers["prepacked"])
    states = torch.randn(size, size, **placement)
    # A shared machine's speed wanders from second to second, so this takes many products.
    return {
        name: 2 * size**3 / median_seconds(lambda layer=layer: layer(states)[0, 0].item(), 51)
        for name, layer in layers.items()
    }


def matmul_operations(job: peers.Job, store: probestack.Store) -> int:
    """Count the fewest operations that the linear layers could take.

    A shared prefix is read once, and logits are made only for the answer and its end.
    """
    prompts, answers = (store.samples()[name].to_list() for name in ("prompt_ids", "response_ids"))
    n_answered = sum(map(len, answers))
    n_read = len(pack([], map(Transcript, sorted(prompts))).ids) + n_answered
    in_blocks = sum(w.numel() for w in job.model.model.layers.parameters() if w.ndim == 2)
    in_head = job.model.lm_head.weight.numel()
    return 2 * (n_read * in_blocks + (n_answered + len(answers)) * in_head)


def time_peer(
    title: str, answer: Answerer, every: int, store: probestack.Store, our_rate: float
) -> float:
    """Print and return a peer's rows a second, with how well its results agree with the store."""
    prompts, answers = (
        store.samples()[c][::every].to_list() for c in ("prompt_ids", "response_ids")
    )
    started = time.perf_counter()
    results = answer(prompts)
    rate = len(prompts) / (time.perf_counter() - started)
    agreement = peers.agreement(answers, lambda *site: store.activations(*site)[::every], results)
    print(
        f"  {title}: {rate:.2f} rows/s; probestack is {our_rate / rate:.2f}x; {agreement}",
        flush=True,
    )
    return rate


def time_torch_peers(
    job: peers.Job, store: probestack.Store, our_rate: float, given: Namespace
) -> None:
    batch_sizes = given.batch_sizes
    for name in (name for name in PEERS if name in given.peers):
        rates = {}
        for size in [1] if name == "two-passes" else batch_sizes:
            answer = partial(peers.in_batches, PEERS[name], job, batch_size=size)
            every = 8 * given.every if size == 1 else given.every
            rates[size] = time_peer(f"{name}, batch {size}", answer, every, store, our_rate)
        if name == "hooks":
            batch_sizes = [max(rates, key=rates.__getitem__)]


def time_llama_cpp(
    job: peers.Job, store: probestack.Store, our_rate: float, given: Namespace
) -> None:
    prompts = store.samples()["prompt_ids"].to_list()
    n_tokens = max(map(len, prompts)) + job.max_new_tokens + 1
    servers = given.llama_server or [("float32", "llama-server")]
    for n_slots, (dtype, program) in product(given.slots, servers):
        with llama_cpp.serving(job, n_slots, n_tokens, shlex.split(program), dtype) as server:
            server.cache_in_every_slot(prompts[0][: n_shared(*prompts)])
            title = f"{program}, {dtype}, {n_slots} slots"
            time_peer(title, server.answer_all, given.every, store, our_rate)


def compare(plan: ExtractionPlan, given: Namespace) -> None:
    (seconds, n_workers), recipe = time_probestack(plan), plan.manifest.recipe
    store, job = probestack.open_store(plan.config.out), job_like(recipe)
    lengths = store.sql("select avg(len(prompt_ids)), avg(len(response_ids)) from samples").row(0)
    our_rate, achieved = len(plan.rows) / seconds, matmul_operations(job, store) / seconds
    print(
        f"{recipe.model.name}, {recipe.model.dtype}, {torch.get_num_threads()} threads, "
        f"{len(plan.rows)} rows, {lengths[0]:.0f} + {lengths[1]:.0f} tokens a row\n"
        f"  probestack, those threads in {n_workers} workers: {our_rate:.2f} rows/s"
    )
    for name, ceiling in matmul_ceilings(job.model).items():
        print(f"    {achieved / ceiling:.0%} of {ceiling / 1e9:.0f} GFLOP/s ({name})", flush=True)
    time_torch_peers(job, store, our_rate, given)
    if LLAMA_CPP in given.peers:
        time_llama_cpp(job, store, our_rate, given)


def job_of(given: Namespace, folder: Path) -> tuple[DatasetConfig, ExtractConfig]:
    """Return the questions and the settings. Long prompts are written to a file in the folder."""
    common = {"dtype": given.dtype, "engine": given.engine}
    if not given.prompt_tokens:
        data = DatasetConfig(path=given.questions, limit=given.rows)
        return data, ExtractConfig(shots=given.shots, stop=("\n",), **common)
    prompts = rows_near(given.questions, given.model, given.prompt_tokens)["prompt"]
    questions = prompts.unique(maintain_order=True).head(given.rows).to_frame("question")
    questions.write_ndjson(path := folder / "prompts.jsonl")
    bare = {"task": "short_answer", "shots": 0, "instruction": "", "template": "{question}"}
    settings = ExtractConfig(stop=(), max_new_tokens=LONG_ANSWER_TOKENS, **bare, **common)
    return DatasetConfig(path=path), settings


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--shots", type=int)
    parser.add_argument("--prompt-tokens", type=int)
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, LLAMA_CPP], default=["hooks"])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 32, 64, 128])
    parser.add_argument("--slots", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--llama-server", nargs=2, action="append", metavar=("DTYPE", "COMMAND"))
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--dtype")
    parser.add_argument("--engine", default="auto")
    given = parser.parse_args()
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        data, settings = job_of(given, Path(folder))
        config = StoreConfig(ModelConfig(name=given.model), data, settings, f"{folder}/store")
        compare(plan_extraction(config), given)


if __name__ == "__main__":
    restart_like_a_worker()
    main()

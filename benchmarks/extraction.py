"""Extraction against batched `generate` with hooks: same prompts, dtype, threads and outputs.

    PROBESTACK_DATA=... python benchmarks/extraction.py

Neither side is timed loading the model. probestack is timed writing its store; the peer keeps its
arrays in memory.
"""

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from like_a_worker import restart_like_a_worker
from transformers import AutoModelForCausalLM, AutoTokenizer

import probestack
from probestack.cluster.demand import Demand
from probestack.cluster.factory import Cluster
from probestack.config.cluster import ClusterConfig
from probestack.config.experiment import Cell, DatasetConfig
from probestack.config.extract import ExtractConfig, ModelConfig
from probestack.extract import worker
from probestack.extract.plan import ExtractionPlan, plan_extraction

Arrays = dict[tuple[str, str], np.ndarray]


class GenerateWithHooks:
    """The usual approach, done with care: prompts sorted by length, and one pass for everything."""

    def __init__(self, name: str, dtype: str, max_new_tokens: int) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        self.max_new_tokens = max_new_tokens
        # End tokens cost `generate` less than stop strings do.
        texts = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        self.ends = [self.tokenizer.eos_token_id, *(i for i, t in enumerate(texts) if "\n" in t)]
        for block in self.model.model.layers:
            block.register_forward_hook(lambda _, __, out: self._keep("residual", out))
            block.mlp.register_forward_hook(lambda _, __, out: self._keep("mlp", out))
            block.self_attn.o_proj.register_forward_pre_hook(
                lambda _, inputs: self._keep("attention", inputs[0])
            )

    def _keep(self, component: str, states: torch.Tensor) -> None:
        self.newest[component].append(states[:, -1].clone())
        if states.shape[1] > 1:
            self.peaks[component].append(states.masked_fill(self.padding, -torch.inf).amax(1))

    def extract(self, prompts: list[list[int]], batch_size: int) -> list[tuple[list[int], Arrays]]:
        order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
        results = {}
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            results |= zip(rows, self._batch([prompts[row] for row in rows]), strict=True)
        return [results[row] for row in range(len(prompts))]

    @torch.inference_mode()
    def _batch(self, prompts: list[list[int]]) -> list[tuple[list[int], Arrays]]:
        batch = self.tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        batch = batch.to(self.model.device)
        self.padding = batch.attention_mask[..., None] == 0
        self.newest, self.peaks = ({"residual": [], "mlp": [], "attention": []} for _ in range(2))
        # One token more than the limit, or the last would never be read.
        output = self.model.generate(
            **batch,
            do_sample=False,
            max_new_tokens=self.max_new_tokens + 1,
            eos_token_id=self.ends,
            pad_token_id=self.tokenizer.pad_token_id,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[:, batch.input_ids.shape[1] :]
        n_layers, ends = len(self.model.model.layers), set(self.ends)
        # (step, layer, row, feature)
        steps = {c: torch.stack(x).unflatten(0, (-1, n_layers)) for c, x in self.newest.items()}
        results = []
        for row, ids in enumerate(tokens.tolist()):
            n = next((i for i, token in enumerate(ids) if token in ends), self.max_new_tokens)
            logits = torch.stack([step[row] for step in output.logits[: n + 1]]).log_softmax(-1)[:n]
            logprobs = logits[range(n), ids[:n]]
            values = {("token", "entropies"): -(logits.exp() * logits).sum(-1)}
            for component, states in steps.items():
                own = states[: n + 1, :, row]
                peak = torch.stack([layer[row] for layer in self.peaks[component]])
                values[component, "last"] = own[n]
                values[component, "prompt_last"] = own[0]
                values[component, "least_likely"] = own[logprobs.argmin() if n else 0]
                values[component, "max"] = peak.maximum(own.amax(0))
            results.append((ids[:n], {k: v.half().cpu().numpy() for k, v in values.items()}))
        return results


def time_probestack(plan: ExtractionPlan) -> tuple[float, int]:
    """Seconds on the default Dask workers, and how many there were."""
    shards = plan.claim()
    demand = Demand("extract", len(shards), plan.sizing.worker_bytes)
    with Cluster(ClusterConfig()) as cluster, cluster.workers(demand) as workers:
        client = workers.client
        n_workers = len(client.run(load_model, plan.job))
        started = time.perf_counter()
        client.gather(
            [client.submit(worker.extract_shard, plan.job, *s, int) for s in shards.items()]
        )
        return time.perf_counter() - started, n_workers


def load_model(job: worker.ExtractionJob) -> None:
    worker.answerer_for(job)


def agreement(store: probestack.Store, results: list[tuple[list[int], Arrays]]) -> str:
    answers = store.samples()["response_ids"].to_list()
    same = [row for row, (ids, _) in enumerate(results) if ids == answers[row]]
    worst = 0.0
    for site in (site for site in results[0][1] if site[0] != "token"):
        theirs = np.stack([results[row][1][site] for row in same]).astype(np.float32)
        ours = store.activations(*site)[same].reshape(theirs.shape)
        worst = max(worst, (np.abs(ours - theirs).max(-1) / np.abs(theirs).max(-1)).max())
    return f"{len(same)}/{len(answers)} answers equal, their activations within {worst:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--shots", type=int, default=10)
    parser.add_argument("--peer-batch-sizes", type=int, nargs="+", default=[32, 64, 128])
    options = parser.parse_args()
    data = DatasetConfig(
        path=Path(os.environ["PROBESTACK_DATA"], "trivia-dev.qa.csv"), limit=options.rows
    )
    with TemporaryDirectory() as out:
        settings = ExtractConfig(shots=options.shots)
        plan = plan_extraction(Cell(ModelConfig(name=options.model), data, settings, out))
        (ours, n_workers), recipe = time_probestack(plan), plan.manifest.recipe
        store = probestack.open_store(out)
        prompts = store.samples()["prompt_ids"].to_list()
        print(
            f"{options.model}, {recipe.model.dtype}, {torch.get_num_threads()} threads, "
            f"{options.shots} "
            f"examples, {len(prompts)} prompts of {np.mean([*map(len, prompts)]):.0f} tokens\n"
            f"  probestack, those threads in {n_workers} workers: {len(prompts) / ours:.1f} rows/s",
            flush=True,
        )
        peer = GenerateWithHooks(options.model, recipe.model.dtype, recipe.decoding.max_new_tokens)
        for batch_size in options.peer_batch_sizes:
            started = time.perf_counter()
            results = peer.extract(prompts, batch_size)
            theirs = time.perf_counter() - started
            print(
                f"  generate with hooks, batch {batch_size}: {len(prompts) / theirs:.1f} rows/s; "
                f"probestack is {theirs / ours:.1f}x; {agreement(store, results)}",
                flush=True,
            )


if __name__ == "__main__":
    restart_like_a_worker()
    main()

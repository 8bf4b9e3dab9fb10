"""Other ways to get the same answers and activations from a Llama, each written with care.

They need only torch and transformers, and the last of them nnsight.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

COMPONENTS = ("attention", "mlp", "residual")

Prompts = Sequence[list[int]]
Result = tuple[list[int], dict[tuple[str, str], np.ndarray]]
"""An answer, and its float16 (layer, feature) by component and position."""


@dataclass(frozen=True)
class Job:
    model: Any
    ends: list[int]
    """End tokens, which cost `generate` less than stop strings do."""
    max_new_tokens: int
    stop_strings: Sequence[str] = ()
    """The strings that the end tokens stand for."""

    def arguments(self, prompts: Prompts, capturing: bool = False) -> dict[str, Any]:
        """Make arguments for `generate`, with a spare token since it never reads its last."""
        rows = [torch.tensor(prompt, device=self.model.device) for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        return {
            "input_ids": ids.clamp(min=0),
            "attention_mask": (ids >= 0).long(),
            "do_sample": False,
            "max_new_tokens": self.max_new_tokens + capturing,
            "eos_token_id": self.ends,
            "pad_token_id": self.ends[0],
            "output_logits": capturing,
            "return_dict_in_generate": True,
        }

    def answers(self, output: Any, arguments: dict[str, Any]) -> list[list[int]]:
        generated = output.sequences[:, arguments["input_ids"].shape[1] :]
        return list(map(self.up_to_end, generated.tolist()))

    def up_to_end(self, ids: list[int]) -> list[int]:
        ends = set(self.ends)
        return ids[: next((n for n, token in enumerate(ids) if token in ends), self.max_new_tokens)]


Peer = Callable[[Job, Prompts], list[Result]]


@torch.inference_mode()
def in_batches(peer: Peer, job: Job, prompts: Prompts, batch_size: int) -> list[Result]:
    """Run a peer on batches of prompts that are sorted by length, for the least padding."""
    order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
    results: dict[int, Result] = {}
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        results |= zip(rows, peer(job, [prompts[row] for row in rows]), strict=True)
    return [results[row] for row in range(len(prompts))]


def bare_generate(job: Job, prompts: Prompts) -> list[Result]:
    arguments = job.arguments(prompts)
    return [(ids, {}) for ids in job.answers(job.model.generate(**arguments), arguments)]


def two_passes(job: Job, prompts: Prompts) -> list[Result]:
    """The usual research script: answer one prompt, then read both again with hooks."""
    (prompt,), ((ids, _),) = prompts, bare_generate(job, prompts)
    return [plain_pass(job, prompt, ids)]


def plain_pass(job: Job, prompt: list[int], ids: list[int]) -> Result:
    """Read one prompt and its answer with hooks, making logits for the answer alone."""
    states: dict[str, list[Tensor]] = {name: [] for name in COMPONENTS}
    with _hooks(job.model, lambda name, values: states[name].append(values[0])):
        whole = torch.tensor([prompt + ids], device=job.model.device)
        logits = job.model(whole, logits_to_keep=len(ids) + 1, use_cache=False).logits[0]
    layers = {name: torch.stack(values, 1) for name, values in states.items()}
    steps = {name: values[len(prompt) - 1 :] for name, values in layers.items()}
    return _reduce(ids, logits, steps, {name: x.amax(0) for name, x in layers.items()})


def generate_with_hooks(job: Job, prompts: Prompts) -> list[Result]:
    """Generate and capture in one pass."""
    arguments = job.arguments(prompts, capturing=True)
    kept = _Kept(arguments["attention_mask"])
    with _hooks(job.model, kept.add):
        output = job.model.generate(**arguments)
    return kept.results(job.answers(output, arguments), output.logits)


def with_nnsight(job: Job, prompts: Prompts) -> list[Result]:
    import nnsight

    arguments = job.arguments(prompts, capturing=True)
    kept, outputs = _Kept(arguments["attention_mask"]), []
    model = nnsight.NNsight(_Generating(job.model, outputs.append))
    with model.trace(**arguments) as tracer:
        for _ in tracer.iter[:]:
            for block in model.model.model.layers:
                kept.add("attention", block.self_attn.o_proj.input)
                kept.add("mlp", block.mlp.output)
                kept.add("residual", block.output)
    return kept.results(job.answers(outputs[0], arguments), outputs[0].logits)


class _Generating(torch.nn.Module):
    """nnsight's own `generate` gives the tokens without their logits."""

    def __init__(self, model: Any, on_output: Callable[[Any], None]) -> None:
        super().__init__()
        self.model, self.on_output = model, on_output

    def forward(self, **arguments: Any) -> None:
        self.on_output(self.model.generate(**arguments))


@contextmanager
def _hooks(model: Any, keep: Callable[[str, Tensor], None]) -> Iterator[None]:
    def hook(name: str, module: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        keep(name, inputs[0] if name == "attention" else output)

    with ExitStack() as hooks:
        for block in model.model.layers:
            modules = block.self_attn.o_proj, block.mlp, block
            for name, module in zip(COMPONENTS, modules, strict=True):
                hooks.callback(module.register_forward_hook(partial(hook, name)).remove)
        yield


class _Kept:
    """Each step's newest states, and each prompt's maximum."""

    def __init__(self, mask: Tensor) -> None:
        self.padding = mask[..., None] == 0
        self.newest: dict[str, list[Tensor]] = {name: [] for name in COMPONENTS}
        self.peaks: dict[str, list[Tensor]] = {name: [] for name in COMPONENTS}

    def add(self, name: str, states: Tensor) -> None:
        self.newest[name].append(states[:, -1].clone())
        if states.shape[1] > 1:
            self.peaks[name].append(states.masked_fill(self.padding, -torch.inf).amax(1))

    def results(self, answers: list[list[int]], logits: Sequence[Tensor]) -> list[Result]:
        # (step, layer, row, feature) and (layer, row, feature)
        steps = {c: torch.stack(x).unflatten(0, (len(logits), -1)) for c, x in self.newest.items()}
        peaks = {c: torch.stack(x) for c, x in self.peaks.items()}
        return [
            _reduce(
                ids,
                torch.stack([step[row] for step in logits[: len(ids) + 1]]),
                {name: states[: len(ids) + 1, :, row] for name, states in steps.items()},
                {name: states[:, row] for name, states in peaks.items()},
            )
            for row, ids in enumerate(answers)
        ]


def _reduce(
    ids: list[int], logits: Tensor, steps: dict[str, Tensor], peaks: dict[str, Tensor]
) -> Result:
    """`logits` and `steps` run from the prompt's last token to the answer's last."""
    logprobs = logits[:-1].float().log_softmax(-1)
    least_likely = logprobs[range(len(ids)), ids].argmin() if ids else 0
    values = {("token", "entropies"): -(logprobs.exp() * logprobs).sum(-1)}
    for name, states in steps.items():
        values[name, "last"] = states[-1]
        values[name, "prompt_last"] = states[0]
        values[name, "least_likely"] = states[least_likely]
        values[name, "max"] = peaks[name].maximum(states.amax(0))
    return ids, {site: array.half().cpu().numpy() for site, array in values.items()}


def agreement(
    answers: list[list[int]], read: Callable[[str, str], np.ndarray], results: list[Result]
) -> str:
    """Compare a peer's results with ours. Differences are a share of each layer's largest value.

    In half precision, rounding changes some answers, and which of two tokens is the least likely.
    """
    same = [row for row, (ids, _) in enumerate(results) if ids == answers[row]]
    errors: dict[str, list[np.ndarray]] = {}
    for site in (site for site in results[0][1] if same and site[0] != "token"):
        theirs = np.stack([results[row][1][site] for row in same]).astype(np.float32)
        ours = read(*site)[same].reshape(theirs.shape)
        shares = np.abs(ours - theirs).max(-1) / np.abs(theirs).max(-1)
        errors.setdefault(site[1], []).append(shares)
    within = "".join(
        f"; {position} median {np.median(shares):.0e}, worst {np.max(shares):.0e}"
        for position, shares in errors.items()
    )
    return f"{len(same)}/{len(results)} answers equal{within}"

"""Compare a back end with the plain model, on a few short rows, before it is trusted.

The rows differ in length, share a prefix, end at different steps and are both decoded and read. The
reference is one unpadded pass over each whole row. That also exposes a model that is not causal.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from random import Random

import torch
from torch import Tensor
from torch.nn.functional import pad

from probestack.engine.backends.base import Backend
from probestack.engine.backends.inspection import UnsupportedError
from probestack.engine.batch import Batch
from probestack.engine.capture import CaptureSpec
from probestack.engine.loop import Engine
from probestack.engine.requests import Budget, Request, StopCriteria
from probestack.engine.results import Generation
from probestack.engine.strategy import Strategy
from probestack.errors import ModelError, first_line
from probestack.models.checkpoint import is_out_of_memory
from probestack.sites import TOKENS, ArrayName

_PREFIX_TOKENS = 6
_ROW_TOKENS = (14, 3), (9, 5), (5, 2), (2, 4)
"""The length of each row's prompt after the prefix, and of its answer."""

_END = 9
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""The largest difference that counts as rounding, relative to the size of a state."""
_INT8_TOLERANCE = 0.15
"""Bitsandbytes in 8 bits picks its outlier columns from all the tokens of a pass. So two plain
passes of unequal length already differ, on SmolLM2-135M by about 6%."""


class _Scripted(Strategy):
    """A strategy that spells fixed answers, so that rounding cannot change a token."""

    def __init__(self, rows: Sequence[Request]) -> None:
        self._answers = {row.prompt_ids[-1]: [*(row.given_ids or ()), _END] for row in rows}

    def choose(self, batch: Batch, logits: Tensor) -> Tensor:
        tokens = [self._answers[row.own_prompt[-1]][row.n_fed] for row in batch.rows]
        return torch.tensor(tokens, device=logits.device)


def check_backend(backend: Backend) -> None:
    """Raise `UnsupportedError` unless the back end's results are the plain model's."""
    rows = _rows(backend)
    try:
        found = _run_engine(backend, rows)
        expected = [_plain_pass(backend, row) for row in rows]
    # A model's code fails in any way when it is called in a way that it does not expect.
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UnsupportedError(f"a trial failed ({first_line(error)})") from None
    if not all(part.isfinite().all() for row in expected for part in row):
        raise ModelError(
            f"This '{backend.model.config.model_type}' model gives infinite or undefined values in "
            f"{str(backend.model.dtype).removeprefix('torch.')}; extract to a new store with a "
            "wider --dtype, such as bfloat16 or float32."
        )
    # The requests were each row decoded, the first once more as a sample, and each row read.
    references = [expected[0], *expected, *expected]
    is_quantised = getattr(backend.model, "is_quantized", False)
    dtype = torch.bfloat16 if is_quantised else backend.model.dtype
    # In half precision the median token counts, since rounding may send one to another expert.
    quantile = 1.0 if dtype == torch.float32 else 0.5
    by_row = map(_differences, _by_row(found), references)
    difference = float(torch.stack([row.quantile(quantile) for row in by_row]).max())
    is_int8 = getattr(backend.model, "is_loaded_in_8bit", False)
    if not difference <= (_INT8_TOLERANCE if is_int8 else _TOLERANCES[dtype]):
        raise UnsupportedError(f"its results differ from a plain pass's by {difference:.2%}")


def _rows(backend: Backend) -> list[Request]:
    """Make prompts with answers. The first ids are left out, since they are often special."""
    n_ids = min(backend.model.config.get_text_config().vocab_size, 2000)
    ids = iter(Random(0).sample(range(n_ids // 4, n_ids * 3 // 4), 50))
    prefix = [next(ids) for _ in range(_PREFIX_TOKENS)]
    return [
        Request(prefix + [next(ids) for _ in range(n_own)], [next(ids) for _ in range(n_answer)])
        for n_own, n_answer in _ROW_TOKENS
    ]


def _run_engine(backend: Backend, rows: Sequence[Request]) -> Generation:
    last_layer = backend.architecture.n_layers - 1
    spec = CaptureSpec(backend.architecture, ("residual",), ("prompt_last", TOKENS), (last_layer,))
    stop = StopCriteria(8, frozenset({_END}), (), lambda ids: "")
    decoded = [Request(row.prompt_ids) for row in rows]
    decoded.insert(1, Request(rows[0].prompt_ids, seed=0))
    # One row must wait for a free slot, and the logits of reading take several chunks.
    engine = Engine(backend, spec, stop, Budget(rows=len(rows), prompt_tokens=32))
    return engine.generate([*decoded, *rows], _Scripted(rows))


def _by_row(found: Generation) -> list[tuple[Tensor, Tensor]]:
    """Return each row's states from its prompt's last token on, and its log-probabilities."""
    first, tokens = (
        torch.from_numpy(found.activations[ArrayName("residual", position)]).flatten(1)
        for position in ("prompt_last", TOKENS)
    )
    answers = tokens.split([len(answer.ids) for answer in found.answers])
    return [
        (torch.cat([state[None], states]), torch.tensor(answer.logprobs))
        for state, states, answer in zip(first, answers, found.answers, strict=True)
    ]


@torch.inference_mode()
def _plain_pass(backend: Backend, row: Request) -> tuple[Tensor, Tensor]:
    model, answer, seen = backend.model, list(row.given_ids or ()), list[Tensor]()
    residual = backend.architecture.components["residual"][-1]
    assert residual
    # The answer is followed by more tokens, which a causal model cannot let it see.
    ids = torch.tensor([[*row.prompt_ids, *answer, *answer]], device=model.device)
    with ExitStack() as hooks:
        residual.watch(model, lambda states: seen.append(states.float().cpu().clone()), hooks)
        logits = model(input_ids=ids, use_cache=False).logits[0].float().cpu()
    scored = slice(len(row.prompt_ids) - 1, len(row.prompt_ids) + len(answer))
    return seen[0][scored], logits[scored].log_softmax(-1)[range(len(answer)), answer]


def _differences(found: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> Tensor:
    """Return each token's relative difference in state or in log-probability, the larger one."""
    (states, logprobs), (plain_states, plain_logprobs) = found, expected
    of_states = (states - plain_states).norm(dim=1) / plain_states.norm(dim=1)
    of_logprobs = (logprobs - plain_logprobs).abs() / plain_logprobs.abs().clamp(min=1)
    return of_states.maximum(pad(of_logprobs, (0, 1)))

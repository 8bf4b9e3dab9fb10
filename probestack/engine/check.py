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

_QUANTISED_TOLERANCE = 0.15
"""Some quantisers scale by all the tokens of a pass, so later tokens move earlier ones a little.
With bitsandbytes in 8 bits, two plain passes of SmolLM2-135M differ by about 6%."""

_RowValues = tuple[Tensor, Tensor]
"""A row's last states from its prompt's last token on, and its answer's log-probabilities."""


class TrialError(UnsupportedError):
    """A trial raised an error, which may not come again."""


class OverflowingModelError(ModelError):
    """The plain model itself gives values that its dtype cannot hold."""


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
        expected = [_plain_pass(backend, row, row.given_ids or ()) for row in rows]
        _require_finite(backend, expected)
        tolerance = _tolerance(backend, rows, expected)
        found = _by_row(_run_engine(backend, rows))
    # A model's code fails in any way when it is called in a way that it does not expect.
    except Exception as error:
        if isinstance(error, UnsupportedError | OverflowingModelError) or is_out_of_memory(error):
            raise
        raise TrialError(f"a trial failed ({first_line(error)})") from None
    # The requests were each row decoded, the first once more as a sample, and each row read.
    difference = _difference(backend, found, [expected[0], *expected, *expected])
    if not difference <= tolerance:
        raise UnsupportedError(f"its results differ from a plain pass's by {difference:.2%}")


def _require_finite(backend: Backend, expected: Sequence[_RowValues]) -> None:
    if not all(part.isfinite().all() for row in expected for part in row):
        raise OverflowingModelError(
            f"This '{backend.model.config.model_type}' model gives infinite or undefined values in "
            f"{str(backend.model.dtype).removeprefix('torch.')}; extract to a new store with a "
            "wider --dtype, such as bfloat16 or float32."
        )


def _is_precise(backend: Backend) -> bool:
    return backend.model.dtype == torch.float32 and not _is_quantised(backend)


def _is_quantised(backend: Backend) -> bool:
    return getattr(backend.model, "is_quantized", False)


def _tolerance(backend: Backend, rows: Sequence[Request], expected: Sequence[_RowValues]) -> float:
    """Return the difference that rounding explains, which for some models is more than usual.

    It is at least twice that between plain passes of different lengths. A model that is not causal
    would hide behind that rule, and so is first tried with other later tokens of the same number.
    """
    if _is_precise(backend):
        return _TOLERANCES[torch.float32]
    usual = _TOLERANCES[torch.bfloat16 if _is_quantised(backend) else backend.model.dtype]
    others = [_plain_pass(backend, row, row.prompt_ids[: len(row.given_ids or ())]) for row in rows]
    leak = _difference(backend, others, expected)
    if not leak <= (_QUANTISED_TOLERANCE if _is_quantised(backend) else usual / 2):
        raise UnsupportedError(f"later tokens change the states of earlier ones by {leak:.2%}")
    shorter = [_plain_pass(backend, row, ()) for row in rows]
    return max(usual, 2 * _difference(backend, shorter, expected))


def _difference(
    backend: Backend, found: Sequence[_RowValues], expected: Sequence[_RowValues]
) -> float:
    """Return the relative difference in the row that differs most."""
    # In half precision the median token counts, since rounding may send one to another expert.
    quantile = 1.0 if _is_precise(backend) else 0.5
    by_row = map(_differences, found, expected)
    return float(torch.stack([row.quantile(quantile) for row in by_row]).max())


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


def _by_row(found: Generation) -> list[_RowValues]:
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
def _plain_pass(backend: Backend, row: Request, later: Sequence[int]) -> _RowValues:
    """Read a row that is followed by later tokens, which a causal model cannot let it see."""
    model, answer, seen = backend.model, list(row.given_ids or ()), list[Tensor]()
    residual = backend.architecture.components["residual"][-1]
    assert residual
    ids = torch.tensor([[*row.prompt_ids, *answer, *later]], device=model.device)
    with ExitStack() as hooks:
        residual.watch(model, lambda states: seen.append(states.float().cpu().clone()), hooks)
        logits = model(input_ids=ids, use_cache=False).logits[0].float().cpu()
    scored = slice(len(row.prompt_ids) - 1, len(row.prompt_ids) + len(answer))
    return seen[0][scored], logits[scored].log_softmax(-1)[range(len(answer)), answer]


def _differences(found: _RowValues, expected: _RowValues) -> Tensor:
    """Return each token's relative difference in state or in log-probability, the larger one."""
    (states, logprobs), (plain_states, plain_logprobs) = found, expected
    of_states = (states - plain_states).norm(dim=1) / plain_states.norm(dim=1)
    of_logprobs = (logprobs - plain_logprobs).abs() / plain_logprobs.abs().clamp(min=1)
    return of_states.maximum(pad(of_logprobs, (0, 1)))

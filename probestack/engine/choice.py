"""Choose the fastest back end that passes the check on this model, device and dtype."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers
from platformdirs import user_cache_path
from transformers import PreTrainedModel

from probestack.build import build_name
from probestack.engine.backends.base import Backend
from probestack.engine.backends.inspection import UnsupportedError
from probestack.engine.backends.packed import PackedBackend
from probestack.engine.backends.stock import StockBackend
from probestack.engine.check import TrialError, check_backend
from probestack.errors import ModelError
from probestack.kernels.library import has_kernels_for
from probestack.models.architectures import Architecture
from probestack.models.configuration import read_json
from probestack.models.in_memory import is_patched

PACKED = "packed"


def _padded_stock(model: PreTrainedModel) -> Backend:
    if Architecture.of(model).counts_positions:
        raise UnsupportedError("its layers would count padding as tokens")
    return StockBackend(model)


CANDIDATES: dict[str, Callable[[PreTrainedModel], Backend]] = {
    PACKED: PackedBackend,
    "stock": _padded_stock,
    "stock, one row at a time": partial(StockBackend, pads_left=False),
    "stock, without a cache": partial(StockBackend, pads_left=False, caches=False),
    "stock, without a cache or padding": partial(
        StockBackend, pads_left=False, caches=False, pads_right=False
    ),
}
"""The back ends from the fastest to the plainest."""


@dataclass(frozen=True)
class BackendChoice:
    """The back end that a model runs on, and why no faster one does."""

    backend: Backend
    name: str
    refusals: dict[str, str]
    """For each faster candidate that was tried, a clause that says why it failed."""

    @property
    def note(self) -> str | None:
        """A sentence for the user, if a faster back end was tried and failed."""
        if not self.refusals:
            return None
        reasons = (f"not on '{name}', because {reason}" for name, reason in self.refusals.items())
        return f"This model runs on the engine '{self.name}': {'; '.join(reasons)}."


def choose_backend(model: PreTrainedModel, engine: str = "auto") -> BackendChoice:
    """Return the first back end that `engine` allows and that matches the plain model."""
    # What a caller's hooks do cannot be hashed, so no verdict on such a model is kept.
    path = None if is_patched(model) else verdict_folder() / f"{_identity(model)}.json"
    model_type, refusals = model.config.model_type, dict[str, str]()
    verdicts = read_json(path) if path else {}
    for name, build in CANDIDATES.items():
        if engine != "auto" and (name == PACKED) != (engine == PACKED):
            continue
        try:
            if name not in verdicts:
                check_backend(build(model))
                _save(path, verdicts := verdicts | {name: None})
        except TrialError as error:
            refusals[name] = str(error)  # This is not kept, since the cause may be the machine.
            continue
        except UnsupportedError as error:
            _save(path, verdicts := verdicts | {name: str(error)})
        if verdicts[name] is None:
            return BackendChoice(build(model), name, refusals)
        refusals[name] = verdicts[name]
    *_, reason = refusals.values()
    if engine == PACKED:
        raise ModelError(
            f"The packed engine cannot run this '{model_type}' model, because {reason}; "
            "use --engine auto or --engine stock."
        )
    raise ModelError(
        f"This '{model_type}' model cannot be captured: even one row at a time, {reason}. A "
        "token's states must depend only on the tokens before it, as in a causal language model."
    )


def verdict_folder() -> Path:
    return user_cache_path("probestack") / "engine-checks"


def _save(path: Path | None, verdicts: dict[str, str | None]) -> None:
    """Keep the verdicts if possible. A missing or torn file only causes another check."""
    if path is None:
        return
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(verdicts))


def _identity(model: PreTrainedModel) -> str:
    """Hash all that a verdict depends on: the code, the model, its dtype and its devices."""
    weights = [each.data for each in model.parameters() if type(each.data) is torch.Tensor]
    devices = sorted({str(weight.device) for weight in weights})
    facts = [
        (build_name(), torch.__version__, transformers.__version__),
        (model.config.to_diff_dict(), model.config._attn_implementation, model, model.dtype),
        [weight.flatten()[:2].tolist() for weight in weights],
        [(name, name.startswith("cuda") and torch.cuda.get_device_name(name)) for name in devices],
        (torch.backends.cpu.get_cpu_capability(), has_kernels_for(model.device, model.dtype)),
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

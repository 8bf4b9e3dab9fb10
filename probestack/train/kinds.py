"""The table of probe kinds. Each is a module that is imported, with torch, only by workers."""

import ast
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from probestack.errors import ConfigError, first_line, listed

if TYPE_CHECKING:
    from torch import Tensor

    from probestack.train.probe import Fit


@dataclass(frozen=True)
class ProbeKind:
    module: str
    """It has `fit`, of the protocol `probe.Fit`, and `logits`, of saved weights and features."""
    n_weights: Callable[[int], int]
    """About how many numbers a probe of this width saves."""
    reads: Literal["site", "contrast", "all layers"] = "site"
    batch_bytes: int = 0
    """Layers are fitted together, up to this size."""

    @property
    def fit(self) -> "Fit":
        return import_module(self.module, __package__).fit

    @property
    def logits(self) -> "Callable[[dict[str, Tensor], Tensor], Tensor]":
        return import_module(self.module, __package__).logits


PROBE_KINDS = {
    "linear": ProbeKind(".linear", lambda width: width + 1),
    "saplma": ProbeKind(".saplma", lambda width: 256 * width + 41_473, batch_bytes=2**28),
    "mass-mean": ProbeKind(".mass_mean", lambda width: width + 1),
    "ccs": ProbeKind(".ccs", lambda width: 5 * width + 1, "contrast", batch_bytes=2**26),
    "clap": ProbeKind(".clap", lambda width: 128 * width + 330_241, "all layers"),
}
_ESTIMATOR = ProbeKind(".estimators", lambda width: 0)


def kind_of(name: str) -> ProbeKind:
    """Any other name is a scikit-learn estimator's."""
    return PROBE_KINDS.get(name, _ESTIMATOR)


def resolve_kinds(asked: Sequence[Any]) -> dict[str, Any]:
    """Each kind's name, with its estimator if it is one."""
    kinds: dict[str, Any] = {}
    for item in asked:
        if isinstance(item, str) and item in PROBE_KINDS:
            kinds[item] = None
            continue
        estimator = _classifier(_build(item) if isinstance(item, str) else item)
        if (name := type(estimator).__name__) in kinds:
            raise ConfigError(f"Two probes would be named {name}; train them as two runs.")
        kinds[name] = estimator
    return kinds


def describe_estimator(estimator: Any) -> str:
    """The same in every process, so without the addresses that functions are printed with."""
    parameters = ", ".join(f"{name}={value!r}" for name, value in estimator.get_params().items())
    return re.sub(r" at 0x[0-9a-f]+", "", f"{type(estimator).__name__}({parameters})")


def _build(text: str) -> Any:
    """From `module.Class` or `module.Class(name=literal, ...)`. Nothing else in it is run."""
    from sklearn.base import BaseEstimator

    path, bracket, arguments = text.partition("(")
    if "." not in path:
        raise ConfigError(
            f"There is no probe {text!r}; choose from {listed(PROBE_KINDS)}, or give a "
            "scikit-learn classifier by its full name, such as sklearn.svm.SVC."
        )
    try:
        call = ast.parse(f"f({arguments if bracket else ')'}", mode="eval").body
        if not isinstance(call, ast.Call) or call.args:
            raise ValueError("expected name=value between its brackets")
        found = pkgutil.resolve_name(path)
        if not (isinstance(found, type) and issubclass(found, BaseEstimator)):
            raise ValueError("it is not a scikit-learn estimator")
        return found(**{str(word.arg): ast.literal_eval(word.value) for word in call.keywords})
    except (ImportError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot make the probe {text!r}: {first_line(error)}.") from None


def _classifier(estimator: Any) -> Any:
    scores = hasattr(estimator, "predict_proba") or hasattr(estimator, "decision_function")
    if isinstance(estimator, type) or not (scores and hasattr(estimator, "get_params")):
        raise ConfigError(
            f"The probe {estimator!r:.80} is not an instance of a scikit-learn classifier "
            "with predict_proba or decision_function."
        )
    return estimator

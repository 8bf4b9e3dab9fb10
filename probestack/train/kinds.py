"""Resolve the kinds of probe that a user asks for, including scikit-learn classifiers."""

import ast
import pkgutil
import re
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from probestack.errors import ConfigError, first_line, listed
from probestack.methods.probe_kinds import PROBE_KINDS
from probestack.store.run_specs import ProbeBlock

if TYPE_CHECKING:
    from probestack.train.solvers.base import Fit


def solver_for(kind: str) -> "Fit":
    """Return the `fit` of a kind's module in `solvers`. Calling this imports torch."""
    module = kind.replace("-", "_") if kind in PROBE_KINDS else "estimators"
    return import_module(f".solvers.{module}", __package__).fit


def diverged(block: ProbeBlock) -> ConfigError:
    """Build the error for a block whose fit gave values that are not finite."""
    return ConfigError(
        f"The '{block.kind}' probes of {block.array} diverged to infinite or undefined values; "
        "use a less extreme --c-values or --learning-rate."
    )


def resolve_kinds(asked: Sequence[Any]) -> dict[str, Any]:
    """Map each requested kind's name to its scikit-learn estimator, or to None if built in."""
    kinds: dict[str, Any] = {}
    for item in asked:
        if isinstance(item, str) and item in PROBE_KINDS:
            kinds[item] = None
            continue
        estimator = _require_classifier(_build_estimator(item) if isinstance(item, str) else item)
        if (name := type(estimator).__name__) in kinds:
            raise ConfigError(f"Two probes would be named {name}; train them as two runs.")
        kinds[name] = estimator
    return kinds


def describe_estimator(estimator: Any) -> str:
    """Describe an estimator in the same way in every process, without memory addresses."""
    parameters = ", ".join(f"{name}={value!r}" for name, value in estimator.get_params().items())
    return re.sub(r" at 0x[0-9a-f]+", "", f"{type(estimator).__name__}({parameters})")


def _build_estimator(text: str) -> Any:
    """Build an estimator from `module.Class` or `module.Class(name=literal, ...)`.

    The arguments are parsed as literals and never run.
    """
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


def _require_classifier(estimator: Any) -> Any:
    scores = hasattr(estimator, "predict_proba") or hasattr(estimator, "decision_function")
    if isinstance(estimator, type) or not (scores and hasattr(estimator, "get_params")):
        raise ConfigError(
            f"The probe {estimator!r:.80} is not an instance of a scikit-learn classifier "
            "with predict_proba or decision_function."
        )
    return estimator

"""Compare detection methods on a probe run's saved predictions."""

from typing import TYPE_CHECKING

from probestack._lazy import lazy_exports

if TYPE_CHECKING:
    from probestack.evaluate.evaluation import evaluate_probes

__all__ = ["evaluate_probes"]
__getattr__ = lazy_exports(__name__, {"evaluate_probes": ".evaluation"})


def __dir__() -> list[str]:
    return __all__

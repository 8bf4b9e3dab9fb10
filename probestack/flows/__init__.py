"""Run an extraction or a whole experiment as a Prefect flow."""

from typing import TYPE_CHECKING

from probestack._lazy import lazy_exports

if TYPE_CHECKING:
    from probestack.flows.run import run_experiment

__all__ = ["run_experiment"]
__getattr__ = lazy_exports(__name__, {"run_experiment": ".run"})


def __dir__() -> list[str]:
    return __all__

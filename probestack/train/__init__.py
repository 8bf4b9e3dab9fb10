"""Train probes of each kind, in a sweep over a store's sites."""

from typing import TYPE_CHECKING

from probestack._lazy import lazy_exports

if TYPE_CHECKING:
    from probestack.train.sweep import train_probes

__all__ = ["train_probes"]
__getattr__ = lazy_exports(__name__, {"train_probes": ".sweep"})


def __dir__() -> list[str]:
    return __all__

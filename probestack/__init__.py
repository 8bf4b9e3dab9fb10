"""Detect hallucinations from inside a language model.

The public interface is what `__all__` lists here and in `flows`, `train` and `evaluate`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from probestack._lazy import lazy_exports

if TYPE_CHECKING:
    from probestack.detector.live import Detector
    from probestack.errors import ProbestackError, ProbestackWarning
    from probestack.extract.labellers.registry import label_answers
    from probestack.extract.labelling import label_store
    from probestack.store.reader import Store, open_store

__all__ = [
    "Detector",
    "ProbestackError",
    "ProbestackWarning",
    "Store",
    "label_answers",
    "label_store",
    "open_store",
]

_export = lazy_exports(
    __name__,
    {
        "Detector": ".detector.live",
        "ProbestackError": ".errors",
        "ProbestackWarning": ".errors",
        "Store": ".store.reader",
        "label_answers": ".extract.labellers.registry",
        "label_store": ".extract.labelling",
        "open_store": ".store.reader",
    },
)


def __getattr__(name: str) -> Any:
    is_stage = name in ("evaluate", "flows", "train")
    return import_module(f".{name}", __name__) if is_stage else _export(name)

"""Detect hallucinations from inside a language model.

The public interface is what `__all__` lists here and in the packages `extract`, `train`,
`evaluate` and `flows`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from probestack._lazy import lazy_exports

if TYPE_CHECKING:
    from probestack.detector.inference import Detector
    from probestack.errors import ProbestackError, ProbestackWarning
    from probestack.labels.answers import label_answers
    from probestack.labels.label_sets import label_store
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

_STAGES = ("evaluate", "extract", "flows", "train")

_export = lazy_exports(
    __name__,
    {
        "Detector": ".detector.inference",
        "ProbestackError": ".errors",
        "ProbestackWarning": ".errors",
        "Store": ".store.reader",
        "label_answers": ".labels.answers",
        "label_store": ".labels.label_sets",
        "open_store": ".store.reader",
    },
)


def __getattr__(name: str) -> Any:
    return import_module(f".{name}", __name__) if name in _STAGES else _export(name)


def __dir__() -> list[str]:
    return [*__all__, *_STAGES]

"""Plan a store, and fill its shards with answers and activations.

`extract_activations` runs this stage as a flow, like the command, so `flows` defines it. It is
only named here, and nothing in this package calls it.
"""

from probestack._lazy import lazy_exports

__all__ = ["extract_activations"]
__getattr__ = lazy_exports(__name__, {"extract_activations": "..flows.activations"})


def __dir__() -> list[str]:
    return __all__

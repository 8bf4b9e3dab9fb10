"""Read a PEFT adapter's settings, and refuse an adapter that cannot be served exactly.

This needs neither peft nor torch, so a run is planned without importing them.
"""

from importlib.util import find_spec
from pathlib import Path

from probestack.config.base import exists, expand_home
from probestack.errors import ModelError, listed
from probestack.models.configuration import read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
"""The files that an adapter's weights are loaded from, in peft's order of preference."""

ADAPTER_TYPES = (
    *("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA", "FOURIERFT", "HRA", "MISS"),
    *("LN_TUNING", "TRAINABLE_TOKENS"),
)
"""The kinds of adapter that only change weights. The tests compare each of them with peft."""

_PROMPT_LEARNING = {
    *("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT"),
    *("CARTRIDGE", "ADAPTION_PROMPT"),
}
_REFUSED_SETTINGS = {
    "alora_invocation_tokens": "makes it act on only part of a text",
    "arrow_config": "routes each token to other adapters",
    "layer_replication": "gives the model more layers than its config.json has",
}
_WHERE_THE_BASE_IS = "base_model_name_or_path", "revision"


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def require_servable(folder: Path, name: str) -> None:
    """Refuse an adapter whose effect is not just a change to a causal model's weights."""
    settings = read_json(folder / ADAPTER_CONFIG)
    if not isinstance(kind := settings.get("peft_type"), str):
        raise ModelError(f"{name} is not a PEFT adapter: its {ADAPTER_CONFIG} has no peft_type.")
    if kind in _PROMPT_LEARNING:
        raise ModelError(
            f"The adapter {name} is of the type {kind}, which adds virtual tokens that a store "
            "cannot hold; use one that changes the weights, such as LoRA."
        )
    if kind not in ADAPTER_TYPES:
        raise ModelError(
            f"The adapter {name} is of the type {kind}, which is not one of "
            f"{listed(ADAPTER_TYPES)}; save its model after peft's merge_and_unload, and use that."
        )
    if (task := settings.get("task_type")) not in (None, "CAUSAL_LM"):
        raise ModelError(f"The adapter {name} is for the task {task}, not for CAUSAL_LM.")
    for key in filter(settings.get, _REFUSED_SETTINGS):
        raise ModelError(
            f"The adapter {name} sets {key}, which {_REFUSED_SETTINGS[key]}; use an adapter that "
            "only changes the weights."
        )


def base_of(folder: Path, name: str) -> tuple[str, str | None]:
    """Return the hub id or the path of an adapter's base model, and any revision that it names.

    A relative path is looked for from the working directory, as peft does, and then from the
    adapter's folder.
    """
    base, revision = map(read_json(folder / ADAPTER_CONFIG).get, _WHERE_THE_BASE_IS)
    if not (base and isinstance(base, str)):
        raise ModelError(
            f"The adapter {name} names no base model; set base_model_name_or_path in its "
            f"{ADAPTER_CONFIG}."
        )
    if not exists(expand_home(base)) and exists(folder / base):
        base = str(folder / base)
    return base, revision if isinstance(revision, str) else None


def portable_settings(folder: Path) -> dict[str, object]:
    """Return the adapter's settings without those that change when its base model moves."""
    settings = read_json(folder / ADAPTER_CONFIG)
    return {key: settings[key] for key in sorted(settings) if key not in _WHERE_THE_BASE_IS}


def require_peft(name: str) -> None:
    if not find_spec("peft"):
        raise ModelError(
            f"The model {name} is a PEFT adapter, which needs the package peft; install "
            "probestack with its extra 'adapters', or run `pip install peft`."
        )

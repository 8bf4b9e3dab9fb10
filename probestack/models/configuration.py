"""Read a checkpoint's config.json, and find the class that runs it as a causal language model."""

import json
from pathlib import Path
from typing import Any

from probestack.errors import ModelError, first_line

# The later ones wrap a language model, which they run as it is when they are given only text.
_AUTO_CLASSES = "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM"


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is none."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def read_config(folder: Path, name: str) -> Any:
    """Return the configuration in a folder. `name` is what messages call the model."""
    import transformers
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    settings = read_json(folder / "config.json")
    if not isinstance(model_type := settings.get("model_type"), str):
        raise ModelError(
            f"{name} is not a transformers model: it has no config.json with a model_type."
        )
    if model_type not in CONFIG_MAPPING_NAMES and "auto_map" in settings:
        raise ModelError(
            f"The model {name} needs its own Python code; read that code, and allow it with "
            "--trust-remote-code."
        )
    if model_type not in CONFIG_MAPPING_NAMES:
        raise ModelError(
            f"The model {name} has the type '{model_type}', which transformers "
            f"{transformers.__version__} does not know; a later version may."
        )
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # Each configuration class checks its own fields, and they raise errors of many kinds.
    except Exception as error:
        raise ModelError(f"Cannot read the config.json of {name}: {_cause(error)}.") from None


def causal_class(config: Any, name: str) -> Any:
    """Return the auto class that builds a causal language model from this configuration."""
    import transformers

    for auto_class in (getattr(transformers, each) for each in _AUTO_CLASSES):
        if type(config) in auto_class._model_mapping and not config.is_encoder_decoder:
            return auto_class
    kind = "an encoder-decoder model" if config.is_encoder_decoder else "another kind of model"
    raise ModelError(
        f"{name} is not a causal language model: its type, '{config.model_type}', is {kind}."
    )


def build_without_weights(config: Any, name: str) -> Any:
    """Build a causal language model on the meta device."""
    import torch

    auto_class = causal_class(config, name)
    try:
        with torch.device("meta"):
            return auto_class.from_config(config, trust_remote_code=False)
    # A constructor fails in any way on sizes that do not fit, or on a package that is missing.
    except Exception as error:
        raise ModelError(
            f"Cannot build the '{config.model_type}' model {name}: {_cause(error)}."
        ) from None


def _cause(error: Exception) -> str:
    """Quote an error. That of a configuration's validator gives the reason only in its cause."""
    return first_line(error.__cause__ if isinstance(error.__cause__, Exception) else error)

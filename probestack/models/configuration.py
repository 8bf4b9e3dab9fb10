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


def read_config(folder: Path, name: str, own_code: bool = False) -> Any:
    """Return the configuration in a folder. `name` is what messages call the model.

    With `own_code`, here and below, the classes that come with the model are used.
    """
    import transformers

    settings = read_json(folder / "config.json")
    if not isinstance(model_type := settings.get("model_type"), str):
        raise ModelError(
            f"{name} is not a transformers model: it has no config.json with a model_type."
        )
    if model_type not in transformers.CONFIG_MAPPING and not own_code:
        raise ModelError(
            f"The model {name} has the type '{model_type}', which transformers "
            f"{transformers.__version__} does not know; a later version may."
        )
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=own_code)
    # Each configuration class checks its own fields, and they raise errors of many kinds.
    except Exception as error:
        raise ModelError(f"Cannot read the config.json of {name}: {_cause(error)}.") from None


def causal_class(config: Any, name: str, own_code: bool = False) -> Any:
    """Return the auto class that builds a causal language model from this configuration."""
    import transformers

    own_classes = getattr(config, "auto_map", {}) if own_code else {}
    for each in sorted(_AUTO_CLASSES, key=lambda each: each not in own_classes):
        auto_class = getattr(transformers, each)
        builds_it = each in own_classes or type(config) in auto_class._model_mapping
        if builds_it and not config.is_encoder_decoder:
            return auto_class
    kind = "an encoder-decoder model" if config.is_encoder_decoder else "another kind of model"
    raise ModelError(
        f"{name} is not a causal language model: its type, '{config.model_type}', is {kind}."
    )


def build_without_weights(config: Any, name: str, own_code: bool = False) -> Any:
    """Build a causal language model on the meta device."""
    import torch

    auto_class = causal_class(config, name, own_code)
    try:
        with torch.device("meta"):
            return auto_class.from_config(config, trust_remote_code=own_code)
    # A constructor fails in any way on sizes that do not fit, or on a package that is missing.
    except Exception as error:
        raise ModelError(
            f"Cannot build the '{config.model_type}' model {name}: {_cause(error)}."
        ) from None


def _cause(error: Exception) -> str:
    """Quote an error. That of a configuration's validator gives the reason only in its cause."""
    return first_line(error.__cause__ if isinstance(error.__cause__, Exception) else error)

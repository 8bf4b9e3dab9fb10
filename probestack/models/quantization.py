"""Say how a checkpoint is quantised, and check that transformers can load it here."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from probestack.errors import ModelError, first_line
from probestack.models.configuration import read_json

_IN_THE_EXTRA = "bitsandbytes", "compressed-tensors"


def describe_quantization(folder: Path) -> str | None:
    """Return the method and its format, such as `bitsandbytes nf4`, or None if there is none.

    Stores hold this text, so it may not change for any checkpoint.
    """
    if not (settings := _settings(folder)):
        return None
    method = _method(settings)
    if method == "bitsandbytes":
        is_4_bit = settings.get("load_in_4bit")
        return f"{method} {settings.get('bnb_4bit_quant_type', 'fp4') if is_4_bit else 'int8'}"
    detail = f"{settings['bits']}-bit" if "bits" in settings else settings.get("format")
    return f"{method} {detail}" if detail else method


def require_quantizer(folder: Path, name: str) -> None:
    """Refuse a method that transformers would skip, or whose package is not installed."""
    if not (settings := _settings(folder)):
        return
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

    method = _method(settings)
    if method != "bitsandbytes" and method not in AUTO_QUANTIZER_MAPPING:
        raise ModelError(
            f"The model {name} is quantised by the method '{method}', which transformers does not "
            "load; use the unquantised model, or one in a format such as bitsandbytes."
        )
    try:
        # Any other error concerns the devices, and the workers may have others than the driver.
        with suppress(RuntimeError, ValueError, TypeError, AssertionError):
            quantizer = AutoHfQuantizer.from_config(dict(settings), pre_quantized=True)
            quantizer.validate_environment(device_map=None, weights_only=True)
    except ImportError as error:
        extra = "install probestack with its extra 'quantization'"
        raise ModelError(
            f"The model {name} is quantised by {method}, which needs another package "
            f"({first_line(error)}); {extra if method in _IN_THE_EXTRA else 'install that'}."
        ) from None


def _settings(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    found = (part.get("quantization_config") for part in parts)
    return next((each for each in found if isinstance(each, dict)), {})


def _method(settings: dict[str, Any]) -> str:
    # Early bitsandbytes checkpoints do not name their method.
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return str(settings.get("quant_method") or "unknown")

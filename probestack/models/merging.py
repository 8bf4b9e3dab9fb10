"""Apply a PEFT adapter to a loaded model. Only this module imports peft."""

import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import load_peft_weights
from transformers import PreTrainedModel

from probestack.errors import ModelError, listed
from probestack.models.checkpoint import LOAD_ERRORS, load_failure

_NAME = "default"
_EMBEDDING_WRAPPERS = "", "base_layer.", "token_adapter.base_layer."


def apply_adapter(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """Return the model with the adapter in it, and refuse an adapter that does not fit it.

    The adapter is merged into the weights, so it costs no time. Quantised weights would be rounded
    again by that, so there it stays in layers of its own.
    """
    try:
        _resize_embeddings(model, folder)
        adapted = _load(model, folder)
        if getattr(model, "is_quantized", False):
            # Peft has put its layers into the model itself.
            return model.eval()
        _untie_adapted_weights(adapted)
        return adapted.merge_and_unload().eval()
    except ModelError:
        raise
    # Peft raises a KeyError for a module that the adapter should have saved whole, and a TypeError
    # for a bad setting.
    except (*LOAD_ERRORS, KeyError, TypeError) as error:
        raise load_failure(folder, error) from None


def _load(model: PreTrainedModel, folder: Path) -> PeftModel:
    with warnings.catch_warnings():
        # Peft warns of wrong keys and of tied weights, which are both dealt with here.
        warnings.filterwarnings("ignore", ".*(adapter keys|tie_word_embeddings|tied)")
        # It drops the settings that it does not know, and any of them may change the results.
        warnings.filterwarnings("error", "Unexpected keyword arguments")
        try:
            config = PeftConfig.from_pretrained(str(folder))
        except UserWarning as warning:
            unknown = str(warning).partition(" for class")[0].partition("arguments ")[2]
            raise ModelError(
                f"The adapter in {folder} has the settings {unknown}, which this version of peft "
                "would ignore; upgrade peft."
            ) from None
        config.inference_mode = True
        adapted = PeftModel(model, config, _NAME)
        renamed = getattr(model, "_checkpoint_conversion_mapping", {})
        report = adapted.load_adapter(str(folder), _NAME, torch_device="cpu", key_mapping=renamed)
    if ignored := sorted(report.unexpected_keys):
        raise ModelError(
            f"The adapter in {folder} includes {listed(ignored, 3)}, which {type(model).__name__} "
            "would ignore; use the base model that it was trained on."
        )
    if missing := sorted(report.missing_keys):
        raise ModelError(f"The adapter in {folder} lacks {listed(missing, 3)}; save it whole.")
    return adapted


def _resize_embeddings(model: PreTrainedModel, folder: Path) -> None:
    """Make room for the tokens that were added in training. The adapter then has every row."""
    weights = load_peft_weights(str(folder), device="cpu")
    names = {module: f"base_model.model.{name}" for name, module in model.named_modules()}
    layers: Any = model.get_input_embeddings(), model.get_output_embeddings()

    def saved_rows(layer: torch.nn.Module) -> int | None:
        keys = (f"{names[layer]}.{inner}weight" for inner in _EMBEDDING_WRAPPERS)
        return next((len(weights[key]) for key in keys if key in weights), None)

    n_inputs, n_outputs = map(saved_rows, layers)
    if n_inputs in (None, len(layers[0].weight)):
        return
    if n_outputs is None and layers[0].weight is not layers[1].weight:
        raise ModelError(
            f"The adapter in {folder} has embeddings for {n_inputs:,} tokens, but no output layer "
            "for them; save it with save_embedding_layers=True."
        )
    model.resize_token_embeddings(n_inputs, mean_resizing=False)


def _untie_adapted_weights(adapted: PeftModel) -> None:
    """Copy each shared weight that is to be changed, so that merging leaves its other use alone."""
    uses = Counter(id(weight) for _, weight in adapted.named_parameters(remove_duplicate=False))
    layers: list[Any] = [each for each in adapted.modules() if isinstance(each, BaseTunerLayer)]
    for base in (layer.get_base_layer() for layer in layers):
        if uses[id(getattr(base, "weight", None))] > 1:
            base.weight = torch.nn.Parameter(base.weight.detach().clone(), requires_grad=False)

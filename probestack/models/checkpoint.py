"""Load a checkpoint, and refuse one whose weights are not exactly those that the model uses.

Transformers only warns about a difference. It fills missing weights with random numbers, and it
drops unknown ones, such as the scales without which quantised weights mean nothing.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.utils import logging

from probestack.errors import ModelError, first_line, listed
from probestack.garbage_collection import stop_freezing_imports

_OTHER_MODALITIES = (
    r"(vision|visual|image|audio|speech)(_(tower|model|encoder))?|embed_(vision|audio)"
    r"|(multi_modal|mm|vision|audio)_projector|vision_embed_tokens|image_newline"
)
_OTHER_HEADS = (
    r"mtp(_\w+)?|nextn|medusa_heads?|v_head|value_head|reward_head|score|classifier"
    r"|classification_head|multiple_choice_head|qa_outputs"
)
# A tower or a head is one of the outermost modules, and never part of a numbered block.
_BESIDE_A_LANGUAGE_MODEL = rf"([a-z_]+\.){{0,2}}({_OTHER_MODALITIES}|{_OTHER_HEADS})(\..*)?"
# An encoder that was fine-tuned as a classifier often keeps parts of its pre-trained form.
_BESIDE_A_CLASSIFIER = (
    r"([a-z_]+\.)?(pooler|cls|lm_head|(lm|mask|discriminator)_predictions)\..*"
    r"|deberta\.embeddings\.position_embeddings\..*|.*coder\.version"
)
_OLD_BUFFERS = r"(.*\.)?(inv_freq|(cos|sin)_cached|position_ids|(attn|attention)\.(masked_)?bias)"

LOAD_ERRORS = OSError, ImportError, RuntimeError, ValueError, SafetensorError, UnpicklingError

TOO_LARGE = "raise gpus_per_worker (for a detector, gpus), or use a narrower dtype"


def load_checkpoint(
    auto_class: Any, folder: str | Path, own_code: bool = False, **options: Any
) -> PreTrainedModel:
    """Load a folder with one of transformers' auto classes, ready for inference."""
    stop_freezing_imports()
    # Every worker would draw a bar of its own over the run's.
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        model, report = auto_class.from_pretrained(
            folder,
            trust_remote_code=own_code,
            # Where peft is installed, transformers would apply an adapter that it finds beside the
            # weights. No folder has a subfolder of this name.
            adapter_kwargs={"subfolder": "config.json"},
            output_loading_info=True,
            # Mismatches are refused below, with their names, which transformers' error lacks.
            ignore_mismatched_sizes=True,
            **options,
        )
    except LOAD_ERRORS as error:
        raise load_failure(folder, error) from None
    finally:
        if had_progress_bars:
            logging.enable_progress_bar()
    _require_exact_weights(model, report, Path(folder))
    return model.eval()


def load_failure(folder: str | Path, error: Exception) -> ModelError:
    """Return the error that explains why a library could not load some weights."""
    hint = f"; {TOO_LARGE}" if is_out_of_memory(error) else ""
    # Torch gives the weights that have the wrong shape only after its first line.
    shape = re.search(r"size mismatch for .*", str(error))
    cause = shape[0].rstrip(". ") if shape else first_line(error)
    return ModelError(f"Cannot load the weights in {folder}: {cause}{hint}.")


def _require_exact_weights(model: PreTrainedModel, report: Mapping[str, Any], folder: Path) -> None:
    unused = {*report["unexpected_keys"], *_unreported_keys(model, folder)}
    if ignored := sorted(key for key in unused if not _is_harmless(key, model)):
        raise ModelError(
            f"The weights in {folder} include {listed(ignored, 3)}, which {type(model).__name__} "
            "would ignore, so its activations would be wrong; use a checkpoint whose config.json "
            "describes any quantisation, and keep an adapter in a folder of its own."
        )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"The weights in {folder} lack {listed(missing, 3)}; save them whole.")
    if mismatched := sorted(report["mismatched_keys"]):
        shapes = (f"{key} is {[*found]}, not {[*wanted]}" for key, found, wanted in mismatched)
        raise ModelError(
            f"The weights in {folder} do not have the shapes that its config.json gives "
            f"({listed(shapes, 3)}); use the configuration that they were saved with."
        )


def _is_harmless(key: str, model: PreTrainedModel) -> bool:
    is_classifier = type(model).__name__.endswith("ForSequenceClassification")
    other_parts = _BESIDE_A_CLASSIFIER if is_classifier else _BESIDE_A_LANGUAGE_MODEL
    return bool(re.fullmatch(f"{other_parts}|{_OLD_BUFFERS}", key))


def _unreported_keys(model: PreTrainedModel, folder: Path) -> Iterator[str]:
    """Yield the unused weights that the model's class keeps out of transformers' report.

    Its patterns are loose: GPT-2's `attn.bias` also hides `attn.c_attn.bias_scale`.
    """
    if not (patterns := model._keys_to_ignore_on_load_unexpected):
        return
    used, hidden = model.state_dict().keys(), re.compile("|".join(patterns))
    for path in [*folder.glob("model*.safetensors")] or folder.glob("pytorch_model*.bin"):
        for key in filter(hidden.search, load_state_dict(str(path), map_location="meta")):
            if key not in used and f"{model.base_model_prefix}.{key}" not in used:
                yield key


def is_out_of_memory(error: BaseException) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "CPUAllocator" in str(error)

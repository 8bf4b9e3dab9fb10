"""Identify a model that the caller has loaded, by what it holds and not by where it came from.

It has its checkpoint's revision only if that checkpoint, loaded again, holds just the same.
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import psutil
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from probestack.config.extract import ModelConfig
from probestack.errors import ModelError
from probestack.models import revisions
from probestack.models.loading import end_token_ids, load_causal_model
from probestack.models.source import LoadedModel, ModelSource, find_model, load_tokenizer
from probestack.progress import note
from probestack.store.recipe import ModelRecipe

# Training and saving change these, and none of them changes a state.
_IDLE_SETTINGS = {
    *("_name_or_path", "architectures", "transformers_version", "dtype", "use_cache"),
    *("return_dict", "output_attentions", "output_hidden_states"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
}
_ADAPTER_SETTINGS = "_active_adapter", "_disable_adapters", "scaling"
_SAMPLE_TEXT = "Who wrote\n“Emma”, in  1815? "
_HASHING_THREADS = 4


def find_loaded(
    model: PreTrainedModel, tokenizer: Any, settings: ModelConfig, stored: ModelRecipe | None
) -> ModelSource:
    """Return the source of a loaded model. Without a tokenizer, it has its checkpoint's."""
    checkpoint, reason = None, "it was not loaded from a checkpoint"
    if model.name_or_path:
        try:
            checkpoint = find_model(settings, stored)
        except ModelError as error:
            reason = str(error).rstrip(".")
    if tokenizer is None and checkpoint is None:
        raise ModelError(f"The model's tokenizer cannot be found ({reason}); pass `tokenizer`.")
    # A call resets a tokenizer's padding and truncation, so the caller's own is never called.
    own = load_tokenizer(checkpoint) if checkpoint and tokenizer is None else deepcopy(tokenizer)
    _require_fitting(model, own)
    loaded, revision = LoadedModel(model, own), _revision(model, own)
    is_resumed = stored is not None and stored.revision == revision
    if checkpoint and not is_resumed:
        if _revision_if_loaded(checkpoint, dtype_of(model), model.num_parameters()) == revision:
            return replace(checkpoint, loaded=loaded)
        note(
            f"The loaded model is not known to equal {checkpoint.name}, so the store identifies it "
            "by its own weights, settings and tokenizer."
        )
    return ModelSource(settings.name, revision, loaded=loaded)


def as_saved(source: ModelSource, stored: ModelRecipe) -> ModelSource:
    """Give a folder the revision of a model in memory, if that model has been saved there."""
    is_same = source.is_folder and _revision_if_loaded(source, stored.dtype) == stored.revision
    return replace(source, revision=stored.revision) if is_same else source


def dtype_of(model: PreTrainedModel) -> str:
    return str(model.dtype).removeprefix("torch.")


def is_patched(model: PreTrainedModel) -> bool:
    """Return whether a module has a hook, or a `forward` that is not its class's."""
    return any(
        module._forward_hooks or module._forward_pre_hooks or _has_own_forward(module)
        for module in model.modules()
    )


def _has_own_forward(module: torch.nn.Module) -> bool:
    # Accelerate's only moves tensors between devices.
    return "forward" in vars(module) and "_hf_hook" not in vars(module)


def _require_fitting(model: PreTrainedModel, tokenizer: Any) -> None:
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ModelError(
            f"Expected a transformers tokenizer as `tokenizer`, not {type(tokenizer).__name__}."
        )
    if tokenizer.vocab_size > (n_tokens := model.config.get_text_config().vocab_size):
        raise ModelError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, and the model only {n_tokens:,}; "
            "pass the model's own tokenizer."
        )


def _revision_if_loaded(source: ModelSource, dtype: str, n_parameters: int = 0) -> str | None:
    """Load a checkpoint on the CPU, and return its revision there, or None if it cannot be."""
    if n_parameters * getattr(torch, dtype).itemsize > psutil.virtual_memory().available:
        return None
    with suppress(ModelError):
        model = load_causal_model(source, dtype, torch.device("cpu"))
        return _revision(model, load_tokenizer(source))
    return None


def _revision(model: PreTrainedModel, tokenizer: Any) -> str:
    """Hash all that decides a loaded model's answers and states. Stores hold the result."""
    sample = tokenizer.encode(_SAMPLE_TEXT + (tokenizer.eos_token or ""))
    modules = dict(model.named_modules())
    settings = json.loads(model.config.to_json_string(use_diff=False), object_hook=_without_idle)
    return revisions.of_loaded(
        # This is first, since a quantised model may unpack its weights in its first pass.
        patches=_effect_of_patches(model, sample),
        weights=_hash_weights(model),
        settings=settings,
        modules={path: type(module).__name__ for path, module in modules.items()},
        adapters={
            path: repr([vars(module).get(name) for name in _ADAPTER_SETTINGS])
            for path, module in modules.items()
            if _ADAPTER_SETTINGS[0] in vars(module)
        },
        tokens=[tokenizer.get_vocab(), sample, tokenizer.bos_token, tokenizer.chat_template],
        end_tokens=sorted(end_token_ids(model, tokenizer)),
    )


def _without_idle(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _IDLE_SETTINGS}


def _hash_weights(model: PreTrainedModel) -> dict[str, str]:
    """Hash each tensor that would be saved. `state_dict` can corrupt bitsandbytes' weights."""
    tensors = {
        f"{path}.{name}": tensor
        for path, module in model.named_modules()
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        return dict(zip(tensors, pool.map(_hash_tensor, tensors.values()), strict=True))


def _hash_tensor(tensor: torch.Tensor) -> str:
    values = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
    return hashlib.sha256(values.numpy().data).hexdigest()


@torch.no_grad()
def _effect_of_patches(model: PreTrainedModel, sample: list[int]) -> str | None:
    """Hash a sample's logits if hooks or patches change them, since code cannot be hashed."""
    if not is_patched(model):
        return None
    ids = torch.tensor([sample], device=model.device)
    patched = model(input_ids=ids, use_cache=False).logits
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(patch.dict(module._forward_hooks, clear=True))
            stack.enter_context(patch.dict(module._forward_pre_hooks, clear=True))
            if _has_own_forward(module):
                own = type(module).forward.__get__(module)
                stack.enter_context(patch.object(module, "forward", own))
        plain = model(input_ids=ids, use_cache=False).logits
    return None if torch.equal(patched, plain) else _hash_tensor(patched)

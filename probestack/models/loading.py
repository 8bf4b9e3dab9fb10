"""Load a stock transformers model onto the best available device."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from probestack.environment import environment_defaults
from probestack.errors import ModelError
from probestack.models.checkpoint import LOAD_ERRORS, TOO_LARGE, load_checkpoint, load_failure
from probestack.models.configuration import causal_class, read_config
from probestack.models.source import ModelSource


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def native_dtype(device: torch.device) -> str:
    """Return the fastest dtype that the device has in hardware. Emulated bfloat16 is slow."""
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    features = torch.cpu.get_capabilities()
    native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return "bfloat16" if native else "float32"


def load_causal_model(
    source: ModelSource, dtype: str, device: torch.device, n_gpus: int = 1
) -> PreTrainedModel:
    """Load a model and apply any adapter, downloading them if need be."""
    source.require_packages()
    whole = source.checkpoint
    folder, own_code = whole.weights_folder(), whole.runs_own_code
    model = load_weights(folder, dtype, device, None, n_gpus, own_code)
    if not source.base:
        return model
    from probestack.models.merging import apply_adapter

    return apply_adapter(model, source.weights_folder())


def load_weights(
    folder: str | Path,
    dtype: str,
    device: torch.device,
    attention: str | None = None,
    n_gpus: int = 1,
    own_code: bool = False,
) -> PreTrainedModel:
    """Load a causal language model, and refuse one that would not run as it was saved.

    Without `attention`, it has transformers' default. With several GPUs, the layers are spread
    over them, and the first keeps the KV cache.
    """
    name = str(folder)
    with _on_this_thread() if device.type == "cpu" else nullcontext():
        model = load_checkpoint(
            causal_class(read_config(Path(folder), name, own_code), name, own_code),
            folder,
            own_code,
            dtype=getattr(torch, dtype),
            attn_implementation=attention,
            **_placement(device, n_gpus),
        )
    if any(parameter.device.type != device.type for parameter in model.parameters()):
        raise ModelError(f"The weights in {folder} do not fit {n_gpus} GPUs; {TOO_LARGE}.")
    if getattr(model, "is_quantized", False):
        _cast_unquantized_weights(model, getattr(torch, dtype))
        _unpack_weights(model, folder)
    return model


def _on_this_thread() -> AbstractContextManager[None]:
    """Have transformers read weights without its threads, each of which has a heap of its own.

    Prepacked weights and the cache can then reuse the memory that the plain weights leave.
    """
    return environment_defaults({"HF_DEACTIVATE_ASYNC_LOAD": "1"})


def _cast_unquantized_weights(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Cast the embeddings and norms, which transformers leaves as bitsandbytes has saved them."""
    saved = model.get_input_embeddings().weight.dtype
    for name, weight in model.named_parameters():
        is_plain = type(weight) is torch.nn.Parameter and weight.is_floating_point()
        if is_plain and name.endswith(".weight") and weight.dtype == saved:
            weight.data = weight.data.to(dtype)


def _unpack_weights(model: PreTrainedModel, folder: str | Path) -> None:
    """Read one token if a hook waits for that to unpack the weights, as compressed-tensors' does.

    No other model is run yet. On some CPUs bitsandbytes then reorders its weights, and any later
    call of `state_dict`, as peft makes, corrupts them.
    """
    if not model._forward_pre_hooks:
        return
    try:
        with torch.no_grad():
            model(torch.zeros(1, 1, dtype=torch.long, device=model.device))
    except LOAD_ERRORS as error:
        raise load_failure(folder, error) from None


def _placement(device: torch.device, n_gpus: int) -> dict[str, Any]:
    """Return the options that load weights straight to a GPU, so the host need not hold them."""
    if device.type != "cuda":
        return {}
    if (n_gpus := min(n_gpus, torch.cuda.device_count())) == 1:
        return {"device_map": device}
    free = {number: torch.cuda.mem_get_info(number)[0] for number in range(n_gpus)}
    return {"device_map": "balanced", "max_memory": free}


def end_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Return every token that ends an answer. A chat model often has more than its tokenizer."""
    declared = model.generation_config.eos_token_id
    ids = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)

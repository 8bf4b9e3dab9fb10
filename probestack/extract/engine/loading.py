"""Loading a stock transformers model onto the best device at hand."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from probestack.errors import ModelError, first_line, listed
from probestack.extract.engine.attention import register_attention
from probestack.extract.engine.budget import Budget


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def native_dtype(device: torch.device) -> str:
    """The fastest dtype that the device computes in hardware. Emulated bfloat16 is slow."""
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    features = torch.cpu.get_capabilities()
    native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return "bfloat16" if native else "float32"


def default_budget(device: torch.device, weight_bytes: int) -> Budget:
    """Set from total memory, not free memory, so that a shard is batched alike on every try."""
    if device.type != "cuda":
        return Budget()
    spare = torch.cuda.get_device_properties(device).total_memory - weight_bytes
    return Budget(prompt_tokens=4096, slot_bytes=max(0, spare) // 2)


def load_model(folder: str | Path, dtype: str, device: torch.device) -> PreTrainedModel:
    # Every worker would draw a bar of its own over the run's.
    logging.disable_progress_bar()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            attn_implementation=register_attention(),
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ImportError, RuntimeError, SafetensorError) as error:
        raise ModelError(f"Cannot load the weights in {folder}: {first_line(error)}.") from None
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        # Transformers would fill them with random numbers.
        raise ModelError(f"The weights in {folder} lack {listed(missing, 3)}; save them whole.")
    return model.to(device).eval()


def end_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Every token that ends an answer. A chat model often has one more than its tokenizer names."""
    declared = model.generation_config.eos_token_id
    ids = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)

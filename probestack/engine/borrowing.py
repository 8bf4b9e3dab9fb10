"""Run the engine on a caller's own model, and leave that model as it was found."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from transformers import PreTrainedModel

from probestack.engine.runner import use_exact_attention
from probestack.errors import ModelError
from probestack.models.attention_calls import configs_of

# The first two would keep every layer's states or weights, and the engine reads outputs by name.
_PLAIN_OUTPUT = {"output_hidden_states": False, "_output_attentions": False, "return_dict": True}
# With this, a 4-bit layer of bitsandbytes rewrites its weights for good in its first pass on a CPU.
_REORDERS_WEIGHTS = "support_avx512bf16_for_cpu"
_DTYPES = torch.float32, torch.bfloat16, torch.float16


def causal_model_in(given: Any) -> PreTrainedModel:
    """Return the language model, out of any wrapper of `torch.compile` or PEFT."""
    model = getattr(given, "_orig_mod", given)
    if hasattr(model, "get_base_model"):
        adapter = model.active_peft_config
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            raise ModelError(
                "This adapter acts on the prompt and not only on the weights, so it cannot be "
                "captured; use one such as LoRA."
            )
        model = model.get_base_model()
    is_causal = isinstance(model, PreTrainedModel) and model.can_generate()
    if not is_causal or model.config.is_encoder_decoder:
        raise ModelError(
            "Expected `model` as a hub id, a folder, or a model that AutoModelForCausalLM has "
            f"loaded, not {type(given).__name__}."
        )
    if any(weight.is_meta for weight in model.parameters()):
        raise ModelError("Some of the model's weights are offloaded or absent; load it whole.")
    if model.dtype not in _DTYPES:
        raise ModelError(f"The model is in {model.dtype}; cast it to float32, bfloat16 or float16.")
    return model


@contextmanager
def borrowed(model: PreTrainedModel) -> Iterator[None]:
    """Set a model up for inference, and undo that however the block ends.

    Its weights are never prepacked, since that would either replace them or double their memory.
    """
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        for config in configs_of(model):
            stack.enter_context(patch.dict(vars(config), _PLAIN_OUTPUT))
        # Each module has a mode of its own, and `train` would give them all the same.
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            if hasattr(module, _REORDERS_WEIGHTS):
                stack.enter_context(patch.object(module, _REORDERS_WEIGHTS, False))
        use_exact_attention(model.eval())
        yield

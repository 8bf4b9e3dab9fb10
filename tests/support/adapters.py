"""Making PEFT adapters that change a model."""

import copy

import peft
import torch
from transformers import AutoModelForCausalLM

IDS = torch.tensor([[5, 1, 2, 90, 31, 7]])


def save_adapter(base, folder, config, scale=0.2, n_tokens=None):
    """Save an adapter with random weights, and return peft's model, which has not merged it."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    # This has compressed-tensors unpack its weights, which peft needs.
    if hasattr(model, "ct_decompress_hook"):
        logits_of(model)
    if n_tokens:
        model.resize_token_embeddings(n_tokens, mean_resizing=False)
    adapted = peft.get_peft_model(model, copy.deepcopy(config))
    with torch.no_grad():
        for parameter in (each for each in adapted.parameters() if each.requires_grad):
            parameter.add_(scale * torch.randn_like(parameter))
    adapted.save_pretrained(folder, save_embedding_layers=bool(n_tokens))
    return adapted.eval()


@torch.no_grad()
def logits_of(model, ids=IDS):
    return model(ids).logits

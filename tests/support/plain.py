"""The slow, obvious way: `generate` on one prompt, then a hooked pass over prompt plus answer.

It shares no code with probestack, and finds the components by a rule of its own.
"""

import torch
from transformers import AutoModelForCausalLM, GenerationConfig


def load_plain(folder, device="cpu"):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return model.to(device).eval()


def plain_generate(model, prompt_ids, max_new_tokens, end_ids, **options):
    """Return the greedy continuation, without its end token."""
    ids = torch.tensor([prompt_ids], device=model.device)
    settings = GenerationConfig(
        do_sample=False,
        max_new_tokens=max_new_tokens,
        eos_token_id=list(end_ids),
        pad_token_id=min(end_ids),
        stop_strings=options.pop("stop_strings", None),
    )
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), generation_config=settings, **options
    )
    new = output[0, len(prompt_ids) :].tolist()
    return new[:-1] if new[-1] in end_ids else new


def blocks_of(model):
    return [
        module
        for module in model.modules()
        if type(module).__name__.endswith(("DecoderLayer", "GPT2Block", "GPTNeoXLayer"))
    ]


def child_named(block, *names):
    children = {path.split(".")[-1]: module for path, module in reversed([*block.named_modules()])}
    return next(children[name] for name in names if name in children)


def hook_components(model, keep):
    """Call `keep(component, tensor)` for each block in order; returns the hooks."""
    hooks = []
    for block in blocks_of(model):
        mlp = child_named(block, "post_feedforward_layernorm", "mlp", "fc2")
        projection = child_named(block, "o_proj", "out_proj", "dense", "c_proj")
        hooks += [
            block.register_forward_hook(lambda _, __, out: keep("residual", out)),
            mlp.register_forward_hook(lambda _, __, out: keep("mlp", out)),
            projection.register_forward_pre_hook(lambda _, args: keep("attention", args[0])),
        ]
    return hooks


@torch.no_grad()
def plain_pass(model, prompt_ids, answer_ids):
    """Returns ({(component, position): array}, log-probabilities, entropies)."""
    ids = torch.tensor([[*prompt_ids, *answer_ids]], device=model.device)
    seen = {"residual": [], "mlp": [], "attention": []}
    hooks = hook_components(model, lambda name, x: seen[name].append(x.reshape(ids.shape[1], -1)))
    logits = model(ids).logits[0].double().cpu()
    for hook in hooks:
        hook.remove()

    n = len(prompt_ids)
    distributions = logits[n - 1 : -1].log_softmax(-1)
    logprobs = distributions[range(len(answer_ids)), list(answer_ids)]
    entropies = -(distributions.exp() * distributions).sum(-1)
    n_heads = model.config.get_text_config().num_attention_heads
    arrays = {}
    for component, layers in seen.items():
        states = torch.stack(layers, dim=1).cpu()  # (token, layer, feature)
        if component == "attention":
            states = states.unflatten(2, (n_heads, -1))
        answer = states[n:] if answer_ids else states[n - 1 :]
        positions = {
            "last": states[-1],
            "prompt_last": states[n - 1],
            "least_likely": states[n - 1 + (int(logprobs.argmin()) if answer_ids else 0)],
            "max": states.amax(0),
            "answer_mean": answer.mean(0),
            "answer_max": answer.amax(0),
            "tokens": states[n:],
        }
        arrays |= {(component, name): value.numpy() for name, value in positions.items()}
    return arrays, logprobs.numpy(), entropies.numpy()


@torch.no_grad()
def plain_context_attention(model, prompt_ids, answer_ids, context):
    """Return (token, layer, head, 2) for the prompt's last token and the answer's tokens."""
    ids = torch.tensor([[*prompt_ids, *answer_ids]], device=model.device)
    weights = torch.cat(model(ids, output_attentions=True).attentions)
    is_context = torch.tensor([key in context for key in range(ids.shape[1])])
    on_context = weights[:, :, len(prompt_ids) - 1 :].cpu() * is_context
    features = torch.stack([on_context.sum(-1), on_context.amax(-1)], -1)
    return (features + 1e-6).log().permute(2, 0, 1, 3).numpy()

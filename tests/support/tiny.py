"""Tiny random models of every supported family. They need only torch and transformers."""

import io

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 259
START, END = 256, 257
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": 258,
}
GROUPED = {**COMMON, "num_key_value_heads": 2}
MIXED_WINDOWS = {
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
GEMMA = {**GROUPED, **MIXED_WINDOWS, "head_dim": 12, "query_pre_attn_scalar": 20}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
OPT = {**COMMON, "ffn_dim": 48}

# name: (model_type, configuration)
CONFIGS = {
    "llama": ("llama", GROUPED),
    "mistral": ("mistral", {**GROUPED, "sliding_window": 7}),
    "mixtral": ("mixtral", {**GROUPED, "num_local_experts": 4, "sliding_window": 9}),
    "qwen2": ("qwen2", {**GROUPED, **MIXED_WINDOWS, "use_sliding_window": True}),
    "qwen3": ("qwen3", {**GROUPED, **MIXED_WINDOWS, "use_sliding_window": True, "head_dim": 20}),
    "qwen3_moe": (
        "qwen3_moe",
        {**GROUPED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "gemma": ("gemma", {**GROUPED, "head_dim": 12}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0}),
    "gemma3_text": ("gemma3_text", GEMMA),
    "gemma3": ("gemma3", {"text_config": GEMMA, "vision_config": VISION, "mm_tokens_per_image": 4}),
    "olmo2": ("olmo2", GROUPED),
    "phi3": ("phi3", {**GROUPED, "sliding_window": 11}),
    "gpt_neox": ("gpt_neox", COMMON),
    "gpt2": ("gpt2", {**COMMON, "scale_attn_by_inverse_layer_idx": True}),
    "opt": ("opt", {**OPT, "word_embed_proj_dim": 32}),
    "opt_post_norm": ("opt", {**OPT, "word_embed_proj_dim": 16, "do_layer_norm_before": False}),
}


def tiny_tokenizer():
    """One token a byte, and a start token that it adds by itself."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", START)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )


def save_sentencepiece_model(folder, name="llama", model_type="bpe"):
    """Save a tiny model whose only tokenizer file is a newly trained `tokenizer.model`."""
    import sentencepiece

    lines = [
        "What is the capital of France? It is Paris.",
        "Q: Which planet is the largest? A: Jupiter, of course.",
        "The user asks a question, and the assistant gives a short answer.",
    ]
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines * 5),
        model_writer=trained,
        model_type=model_type,
        vocab_size=360,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    n_tokens = len(sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()))
    save_tiny_model(folder, name, vocab_size=n_tokens, bos_token_id=1, eos_token_id=2)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    return folder


def save_tiny_model(folder, name="llama", seed=0, **overrides):
    """Weights are large enough for attention to be far from uniform, so that a wrong mask shows."""
    model_type, settings = CONFIGS[name]
    config = AutoConfig.for_model(model_type, **{**settings, **overrides})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder

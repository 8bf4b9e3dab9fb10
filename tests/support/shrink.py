"""Shrink the default configuration of any causal model type, and build it with random weights."""

from inspect import signature

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support.tiny import END, START, VOCABULARY

CAUSAL_TYPES = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
N_LAYERS = 4
MAX_PARAMETERS = 30_000_000

# Each value is given to those of the keys that a configuration has. Windows are short enough to
# take effect in a test's rows.
KEYS_BY_VALUE = {
    VOCABULARY: """vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size
        encoder_hash_byte_group_vocab ngram_vocab_size_base shape_vocab_size""",
    512: """max_position_embeddings n_positions n_ctx max_seq_len context_length
        max_target_positions original_max_position_embeddings""",
    48: """intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff dim_ff
        d_inner dense_intermediate_size intermediate_size_mlp first_dense_intermediate_size
        mlp_only_intermediate_size feed_forward_size""",
    32: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim
        lru_width input_embedding_size output_embedding_size dim_model_base ple_embed_dim
        shape_embed_dim pronunciation_embed_dim""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank
        q_lora_rank o_lora_rank expert_ffn_hidden_size router_hidden_size block_multiple_of
        mamba_d_head mamba_head_dim""",
    12: "sliding_window window_size attention_window_size sliding_window_size local_attention",
    10: "attention_chunk_size floor_scale",
    8: """head_dim d_head dim_head kv_channels swa_head_dim global_head_dim linear_head_dim
        linear_key_head_dim linear_value_head_dim qk_nope_head_dim qk_rope_head_dim index_head_dim
        indexer_head_dim mamba_d_state state_size ssm_state_size hidden_size_per_layer_input
        mamba_chunk_size chunk_size laurel_rank adapter_rank hc_lowrank loop_gate_rank""",
    6: "v_head_dim",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks
        num_decoder_layers num_attention_heads n_head n_heads num_heads attention_heads
        decoder_attention_heads encoder_attention_heads num_decoder_attention_heads
        swa_num_attention_heads linear_num_value_heads linear_num_heads mamba_n_heads
        mamba_num_heads num_experts n_routed_experts num_local_experts moe_num_experts rotary_dim
        time_step_rank mamba_dt_rank index_n_heads indexer_n_heads index_num_heads
        zero_expert_num""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok
        num_experts_per_token moe_k moe_topk max_window_layers o_groups attn_layer_period
        layer_group_size heads_per_ngram split_ngram_parts num_layers_per_stack""",
    1: """n_group n_groups topk_group num_expert_group first_k_dense_replace attn_layer_offset
        num_kv_shared_layers""",
    START: "bos_token_id decoder_start_token_id",
    END: "eos_token_id",
    258: "pad_token_id",
}
SIZES = {key: value for value, keys in KEYS_BY_VALUE.items() for key in keys.split()}

# These lists name each layer's kind. A shrunk model keeps every kind.
KIND_LISTS = "layer_types", "mlp_layer_types", "layers_block_type", "indexer_types"

# Settings of the text model for the types whose sizes depend on each other in other ways.
_INDEXER = {"indexer_kv_heads": 1, "indexer_budget": 8, "indexer_compress_ratio": 2}
EXTRA = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"head_dim": 16, "index_head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "qwen4_exp": _INDEXER,
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds_dim": (16, 16), "axial_pos_shape": (16, 32)},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type):
    default = AutoConfig.for_model(model_type)
    return type(default)(**_shrunk(default, EXTRA.get(model_type, {})))


def _shrunk(default, extra):
    """Return the arguments that make a small configuration of the same class."""
    accepted = set(signature(type(default)).parameters)
    values = {key: value for key, value in vars(default).items() if key in accepted}
    settings = {key: SIZES[key] for key in values if key in SIZES}
    if "kv_lora_rank" in values:  # Latent attention has keys for every head.
        settings |= {"num_key_value_heads": SIZES["num_attention_heads"]}
    elif "v_head_dim" in values:
        settings |= {"v_head_dim": SIZES["head_dim"]}
    if "is_decoder" in values:
        settings |= {"is_decoder": True}
    for key, value in values.items():
        if key in KIND_LISTS and value:
            kinds = list(dict.fromkeys(value))
            settings[key] = (kinds * N_LAYERS)[:N_LAYERS]
        elif isinstance(value, PreTrainedConfig):
            inner = _shrunk(value, extra if key == "text_config" else {})
            settings[key] = inner | ({"model_type": value.model_type} if value.model_type else {})
    return settings if "text_config" in values else settings | extra


def save_shrunk_model(folder, model_type):
    """Save a model whose weights are large enough for a wrong mask or position to show."""
    config = tiny_config(model_type)
    with torch.device("meta"):
        n_parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    assert n_parameters <= MAX_PARAMETERS, f"It still has {n_parameters:,} parameters."
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder

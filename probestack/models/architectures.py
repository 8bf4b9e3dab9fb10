"""List the model families that can be captured, and say where each keeps its components."""

from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig

from probestack.errors import ModelError


@dataclass(frozen=True)
class Family:
    """The paths of the modules to hook. The defaults are Llama's."""

    blocks: str = "model.layers"
    mlp: str = "mlp"
    """The module, inside a block, whose output is added to the residual stream."""
    attention_out: str = "self_attn.o_proj"
    """The projection, inside a block, whose input is the heads' concatenated outputs."""


_NORMALISED_MLP = "post_feedforward_layernorm"

# A family belongs here only if its attention is fully described by the arguments that
# `attention.attend` reads. Every row is compared with stock transformers in the tests.
FAMILIES = {
    "gemma": Family(),
    "gemma2": Family(mlp=_NORMALISED_MLP),
    "gemma3": Family(blocks="model.language_model.layers", mlp=_NORMALISED_MLP),
    "gemma3_text": Family(mlp=_NORMALISED_MLP),
    "gpt2": Family(blocks="transformer.h", attention_out="attn.c_proj"),
    "gpt_neox": Family(blocks="gpt_neox.layers", attention_out="attention.dense"),
    "llama": Family(),
    "mistral": Family(),
    "mixtral": Family(),
    "olmo2": Family(mlp=_NORMALISED_MLP),
    "opt": Family(blocks="model.decoder.layers", mlp="fc2", attention_out="self_attn.out_proj"),
    "phi3": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "qwen3_moe": Family(),
}


@dataclass(frozen=True)
class Architecture:
    """A model's family and sizes, known from its configuration alone."""

    family: Family
    n_layers: int
    hidden_size: int
    n_heads: int
    n_kv_heads: int
    head_size: int
    context_tokens: int

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Architecture":
        family = find_family(config.model_type)
        text = config.get_text_config()
        if getattr(text, "use_bidirectional_attention", False):
            raise ModelError(
                f"This '{config.model_type}' model attends in both directions; "
                "choose a causal language model."
            )
        n_heads = text.num_attention_heads
        return cls(
            family=family,
            n_layers=text.num_hidden_layers,
            hidden_size=text.hidden_size,
            n_heads=n_heads,
            n_kv_heads=getattr(text, "num_key_value_heads", None) or n_heads,
            head_size=getattr(text, "head_dim", None) or text.hidden_size // n_heads,
            context_tokens=_context_tokens(text),
        )

    def feature_shape(self, component: str) -> tuple[int, ...]:
        """Return the shape of one component at one layer and token."""
        return (self.n_heads, self.head_size) if component == "attention" else (self.hidden_size,)

    def cache_values_per_token(self) -> int:
        return 2 * self.n_layers * self.n_kv_heads * self.head_size

    def block(self, model: nn.Module, layer: int) -> nn.Module:
        return model.get_submodule(f"{self.family.blocks}.{layer}")

    def module(self, model: nn.Module, component: str, layer: int) -> nn.Module:
        """Return the module to hook for a component. For `attention`, its input is read."""
        inside = {"residual": "", "mlp": self.family.mlp, "attention": self.family.attention_out}
        return self.block(model, layer).get_submodule(inside[component])


def find_family(model_type: str) -> Family:
    if model_type not in FAMILIES:
        raise ModelError(
            f"The architecture '{model_type}' cannot be captured; "
            f"choose a model of one of these: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def _context_tokens(config: PreTrainedConfig) -> int:
    # Past its original length, LongRoPE switches frequencies for the whole batch, so a row's
    # values would depend on its neighbours.
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return config.max_position_embeddings

"""Learn a model's sizes and components without loading its weights."""

from probestack.models.source import ModelSource, empty_model, shared_tokenizer
from probestack.models.thinking import always_thinks, thinking_switch
from probestack.store.recipe import ModelInfo


def read_model_info(source: ModelSource) -> ModelInfo:
    """Describe a model from its configuration. Refuse a model that cannot be captured."""
    from probestack.models.architectures import Architecture

    model, tokenizer = empty_model(source), shared_tokenizer(source)
    architecture = Architecture.of(model)
    by_layer = {
        name: tuple(part.shape if part else None for part in layers)
        for name, layers in architecture.components.items()
    }
    return ModelInfo(
        architecture=model.config.model_type,
        has_chat_template=bool(tokenizer.chat_template),
        n_layers=architecture.n_layers,
        n_parameters=model.num_parameters(),
        context_tokens=architecture.context_tokens,
        cache_values_per_token=architecture.cache_values_per_token,
        shapes={name: architecture.padded_shape(name) for name in by_layer},
        layer_shapes={name: shapes for name, shapes in by_layer.items() if len(set(shapes)) > 1},
        missing=dict(architecture.missing),
        thinking_switch=thinking_switch(tokenizer),
        always_thinks=always_thinks(tokenizer),
    )

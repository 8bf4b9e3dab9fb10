"""Learn a model's sizes and components without loading its weights."""

from probestack.config.extract import COMPONENTS
from probestack.models.source import ModelSource, empty_model, load_tokenizer
from probestack.store.recipe import ModelInfo


def read_model_info(source: ModelSource) -> ModelInfo:
    """Describe a model from its configuration. Refuse a model that cannot be captured."""
    from probestack.models.architectures import Architecture

    model = empty_model(source)
    architecture = Architecture.of(model.config)
    return ModelInfo(
        architecture=model.config.model_type,
        has_chat_template=bool(load_tokenizer(source).chat_template),
        n_layers=architecture.n_layers,
        n_parameters=model.num_parameters(),
        context_tokens=architecture.context_tokens,
        cache_values_per_token=architecture.cache_values_per_token(),
        shapes={component: architecture.feature_shape(component) for component in COMPONENTS},
    )

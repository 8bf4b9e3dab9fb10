"""Find the model that a store or a detector is to be used with."""

from probestack.config.extract import ModelConfig
from probestack.models.revisions import IN_MEMORY
from probestack.models.source import ModelSource, find_model
from probestack.store.recipe import ModelRecipe


def find_stored_model(settings: ModelConfig, stored: ModelRecipe | None) -> ModelSource:
    """Find a model as `find_model` does, or the folder in which a model in memory was saved."""
    source = find_model(settings, stored)
    if stored is None or not stored.revision.endswith(IN_MEMORY):
        return source
    from probestack.models.in_memory import as_saved

    return as_saved(source, stored)


def where_it_went(stored: ModelRecipe) -> str:
    """Say why a model that has no hub id cannot be loaded, in words that follow its subject."""
    if stored.revision.endswith(IN_MEMORY):
        return (
            f"was in memory, and is not the checkpoint '{stored.name}'; save it and its tokenizer "
            "with save_pretrained, and give that folder"
        )
    return f"is a folder, '{stored.name}', which is not where it was; give its path"

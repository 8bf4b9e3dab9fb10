"""Begin a store with the recipe that release 1 would have given it."""

from probestack.store.manifest import create_store
from probestack.store.recipe import Recipe


def begin_like_release_1(plan):
    """Create the plan's store without the fields that release 1 lacked, and return its recipe."""
    newer = {"prompt": {"escape_control_tokens"}, "decoding": {"keep_leading_space"}}
    recipe = Recipe.model_validate(plan.manifest.recipe.model_dump(exclude=newer))
    fields = {"recipe": recipe, "fingerprint": recipe.fingerprint, "reader_version": 1}
    create_store(plan.files, plan.manifest.model_copy(update=fields))
    return recipe

"""Say where an answer ends, by the same rules whether this process or a server generates it."""

from probestack.engine.reasoning import ThinkingBudget
from probestack.engine.requests import StopCriteria
from probestack.models.prompts import PromptBuilder
from probestack.store.recipe import DecodingRecipe


def stop_criteria(
    prompts: PromptBuilder, decoding: DecodingRecipe, end_ids: frozenset[int]
) -> StopCriteria:
    """Return the conditions that end an answer. `end_ids` are those that the model declares."""
    detokenizer, budget = prompts.detokenizer, decoding.thinking_budget
    return StopCriteria(
        decoding.max_new_tokens,
        end_ids | prompts.end_of_turn_ids(),
        decoding.stop,
        detokenizer.text if decoding.keep_leading_space else detokenizer.standalone_text,
        skip_leading_space=decoding.keep_leading_space,
        forced_after=None if budget is None else ThinkingBudget(prompts, budget),
    )

"""Decide whether the detector of a store should restate the answers that it is given."""

import polars as pl

from probestack.methods.features import reads_prompt_only
from probestack.methods.rules import DecisionRule
from probestack.progress import note
from probestack.store.snapshot import Snapshot


def can_restate(snapshot: Snapshot, rule: DecisionRule) -> bool:
    """Return whether restating suits a store and a rule, with a note if the store rules it out."""
    if reads_prompt_only(rule.inputs):
        return False
    if reason := _obstacle(snapshot):
        note(
            f"The detector will rate a given answer as it is written, because {reason}; so the "
            "answer should be in the style of the store's."
        )
    return not reason


def _obstacle(snapshot: Snapshot) -> str | None:
    prompt, decoding = snapshot.manifest.recipe.prompt, snapshot.manifest.recipe.decoding
    if prompt.task != "short_answer":
        return f"only short answers can be restated, and the task is {prompt.task}"
    if prompt.shows_choices or prompt.thinking:
        return "the model's answers follow choices or thinking"
    any_given = snapshot.samples.select((pl.col("finish_reason") == "given").any()).collect().item()
    if any_given or decoding.generator or decoding.answers_from:
        return "it has learnt from answers that its model did not make here"
    return None

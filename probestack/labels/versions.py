"""Bring a label set that other rules made up to date, without mixing two versions of them."""

import polars as pl

from probestack.progress import note
from probestack.store import schema
from probestack.store.labels import LabelSet


def without_rules(identity: dict[str, str]) -> dict[str, str]:
    """Return a labeller's identity without the version of the rules, as version 1 recorded it."""
    return {key: value for key, value in identity.items() if key != "rules"}


def same_labeller(one: dict[str, str], other: dict[str, str]) -> bool:
    """Return whether two identities differ at most in the version of the rules."""
    return without_rules(one) == without_rules(other)


def outlasts_its_rules(earlier: LabelSet, identity: dict[str, str], table: pl.DataFrame) -> bool:
    """Return whether a set made by other rules already has exactly the verdicts in `table`.

    If it does not, all of it is to be replaced, and a note counts the verdicts that change.
    """
    if earlier.labeller == identity or not same_labeller(earlier.labeller, identity):
        return False
    both = earlier.table.join(table, schema.ANSWER_KEY)
    n_changed = both["hallucinated"].ne_missing(both["hallucinated_right"]).sum()
    if n_changed:
        note(
            f"The label set '{earlier.name}' was made by other rules than this release's, so every "
            f"answer was judged again: {n_changed:,} of {len(both):,} verdicts changed. Probe runs "
            "on the old verdicts are stale."
        )
    return not n_changed and len(both) == len(table) == len(earlier.table)

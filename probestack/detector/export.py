"""Export one method of a probe run to a detector's folder."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from probestack.detector.exported_method import exported_method
from probestack.detector.style.suitability import can_restate
from probestack.detector.unfamiliar import context_share
from probestack.errors import ConfigError
from probestack.evaluate.results import holdout_sentences
from probestack.methods.detector_folder import FORMAT_VERSION, DetectorManifest, SavedDetector
from probestack.methods.familiarity.profile import RowProfile, thinned
from probestack.methods.familiarity.states import DistanceSite
from probestack.methods.features import store_reader
from probestack.methods.rules import DecisionRule
from probestack.methods.scoring import SavedProbes
from probestack.progress import note
from probestack.store import schema
from probestack.store.files import files_at, path_from
from probestack.store.reader import current_run
from probestack.store.recipe import Recipe
from probestack.store.run_choice import require_detection_run
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot
from probestack.store.span_runs import is_span_run


def export_detector(
    snapshot: Snapshot,
    out: str,
    name: str | None = None,
    method: str | None = None,
    as_written: bool = False,
) -> DetectorManifest:
    """Save one method of a run, with all that it needs to rate new answers without the store."""
    if (decoder := snapshot.manifest.recipe.decoding.decoder) != "greedy":
        raise ConfigError(
            f"A detector decodes greedily, and the answers of {snapshot.files.location} are by "
            f"'{decoder}'; export from a greedy store."
        )
    run = require_detection_run(current_run(snapshot, name), "a detector")
    files, chosen = files_at(out), exported_method(snapshot, run, method)
    manifest, folder = snapshot.manifest, snapshot.manifest.model_folder
    learnt = rows_learnt_from(snapshot, run)
    restates, site = False, None
    if isinstance(chosen.rule, DecisionRule):
        restates = not as_written and can_restate(snapshot, chosen.rule)
        site = DistanceSite.of(chosen.rule, chosen.probes)
    detector = DetectorManifest(
        format_version=FORMAT_VERSION if restates or is_span_run(run) else 1,
        method=chosen.name,
        labels=run.spec.labels,
        test_metrics=chosen.test_metrics,
        recipe=_covering(manifest.recipe, chosen.probes),
        context_tokens=manifest.model.context_tokens,
        model_folder=folder
        and path_from(files.location, Path(snapshot.files.location, folder).resolve()),
        rule=chosen.rule,
        early_rule=chosen.early_rule,
        context_share=context_share(learnt),
        restates=restates,
    )
    states = site.read(store_reader(snapshot, learnt["place"].to_numpy())) if site else None
    profile = RowProfile.of(learnt, site, states)
    SavedDetector(detector, chosen.probes, chosen.validation, profile).write(files)
    note(f"Saved '{chosen.name}' of the probe run '{run.name}' to {out}.")
    note("\n".join([*chosen.verdict, *holdout_sentences(snapshot, run, snapshot)]))
    return detector


def _covering(recipe: Recipe, probes: Sequence[SavedProbes]) -> Recipe:
    """Add the positions that the probes read, which may have been captured after the extraction.

    They decide how long a question may be, since a contrast pair's endings take room.
    """
    read = [position for each in probes for position in each.group.block.array.stored_positions]
    positions = tuple(dict.fromkeys([*recipe.capture.positions, *read]))
    capture = recipe.capture.model_copy(update={"positions": positions})
    return recipe.model_copy(update={"capture": capture})


def rows_learnt_from(snapshot: Snapshot, run: ProbeRun) -> pl.DataFrame:
    """Return the samples of a run's own training and validation rows, each with its `place`."""
    used = run.rows.filter(pl.col("store").is_null(), pl.col("split") != "test", draw=0)
    texts = pl.selectors.by_name(
        "question", "context", "response", "group", *schema.OPTIONAL_INPUTS, require_all=False
    )
    rows = snapshot.samples.with_row_index("place")
    rows = rows.join(thinned(used).lazy(), schema.ANSWER_KEY, "semi", maintain_order="left")
    return rows.select("place", texts).collect()

"""Export one method of a probe run to a detector's folder."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from probestack.detector.style.suitability import can_restate
from probestack.detector.unfamiliar import context_share
from probestack.errors import ConfigError, listed
from probestack.evaluate.held_out import RunUnderTest
from probestack.evaluate.measures import compare_methods, compare_with_free
from probestack.evaluate.results import holdout_sentences
from probestack.evaluate.selection import main_method
from probestack.evaluate.verdict import verdict
from probestack.methods.detector_folder import FORMAT_VERSION, DetectorManifest, SavedDetector
from probestack.methods.familiarity.profile import RowProfile, thinned
from probestack.methods.familiarity.states import DistanceSite
from probestack.methods.features import FUSED_EARLY, store_reader
from probestack.methods.rules import ANSWER_SCORES
from probestack.methods.scoring import SavedProbes, Scorer, saved_probes
from probestack.progress import note
from probestack.store import schema
from probestack.store.files import files_at, path_from
from probestack.store.reader import current_run
from probestack.store.recipe import Recipe
from probestack.store.run_choice import require_detection_run
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot
from probestack.uncertainty.registry import SCORES


def export_detector(
    snapshot: Snapshot,
    out: str,
    name: str | None = None,
    method: str | None = None,
    as_written: bool = False,
) -> DetectorManifest:
    """Save a method, together with `fused-early` if the run has it, so decoding can be skipped."""
    if (decoder := snapshot.manifest.recipe.decoding.decoder) != "greedy":
        raise ConfigError(
            f"A detector decodes greedily, and the answers of {snapshot.files.location} are by "
            f"'{decoder}'; export from a greedy store."
        )
    run = require_detection_run(current_run(snapshot, name), "a detector")
    tested, files = RunUnderTest.of(snapshot, run), files_at(out)
    method = _chosen(method, list(tested.rules), tested.run.name)
    if method in SCORES:
        raise ConfigError(f"A detector answers once, and '{method}' needs samples; export another.")
    rule, early_rule = tested.rules[method], tested.rules.get(FUSED_EARLY)
    if not rule.rises:
        raise ConfigError(
            f"On the validation rows, '{method}' does not rise with hallucination, so it would "
            "flag the wrong answers; export another method."
        )
    rules = {"scores": rule} | ({"early_scores": early_rule} if early_rule else {})
    inputs = {name for each in rules.values() for name in each.inputs}.difference(ANSWER_SCORES)
    probes = [
        part for some in saved_probes(snapshot.manifest, tested.run) if (part := some.only(inputs))
    ]
    if inputs != {name for some in probes for name in some.group.names}:
        raise ConfigError(
            f"The method '{method}' uses a scikit-learn estimator, which only a pickle could "
            "save; export another method."
        )

    manifest, folder = snapshot.manifest, snapshot.manifest.model_folder
    measured = compare_methods(tested.rules, tested.held_out)
    figures = measured.filter(method=method).drop("method", "description", "^over.*$")
    learnt = rows_learnt_from(snapshot, run)
    restates = not as_written and can_restate(snapshot, rule)
    detector = DetectorManifest(
        format_version=FORMAT_VERSION if restates else 1,
        method=method,
        labels=tested.held_out.label_set,
        test_metrics={"rows": len(tested.held_out.rows)} | figures.row(0, named=True),
        recipe=_covering(manifest.recipe, probes),
        context_tokens=manifest.model.context_tokens,
        model_folder=folder
        and path_from(files.location, Path(snapshot.files.location, folder).resolve()),
        rule=rule,
        early_rule=early_rule,
        context_share=context_share(learnt),
        restates=restates,
    )
    validation = {key: each.scores(tested.validation.values) for key, each in rules.items()}
    if rule.has_logits(tested.validation.values):
        validation["logits"] = rule.logits(tested.validation.values)
    validation["labels"] = tested.validation.labels
    profile = _profile(snapshot, learnt, Scorer.of(rule, probes))
    SavedDetector(detector, probes, validation, profile).write(files)
    note(f"Saved '{method}' of the probe run '{tested.run.name}' to {out}.")
    gains = compare_with_free(tested.rules, tested.held_out, tested.validation)
    sentences = verdict(measured.hstack(gains), method, tested)
    note("\n".join([*sentences, *holdout_sentences(snapshot, run, snapshot)]))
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


def _profile(snapshot: Snapshot, rows: pl.DataFrame, scorer: Scorer) -> RowProfile:
    site = DistanceSite.among([probes.group for probes in scorer.probes])
    states = site.read(store_reader(snapshot, rows["place"].to_numpy())) if site else None
    return RowProfile.of(rows, site, states)


def _chosen(method: str | None, methods: list[str], run: str) -> str:
    if method is None:
        return main_method(methods)
    if (found := {name.lower(): name for name in methods}.get(method.lower())) is None:
        raise ConfigError(
            f"The probe run '{run}' has no method '{method}'; choose from {listed(methods, 30)}."
        )
    return found

"""The paper's three tables, from a probe run's saved metrics and predictions."""

from dataclasses import dataclass

import polars as pl

from probestack import metrics
from probestack.config.data import SPLITS
from probestack.errors import DataError
from probestack.evaluate.evidence import Evidence
from probestack.evaluate.methods import METHODS
from probestack.store.reader import StoreLike, current_run, snapshot_of, warn_if_unfinished
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Metrics are on test rows. Printing it gives the tables as text."""

    store: str
    model: str
    run: str
    labels: str
    methods: pl.DataFrame
    """method, auroc, auroc_low, auroc_high, macro_f1, description"""
    sites: pl.DataFrame
    """By component and position: the site that is best on validation, and the mean over sites."""
    statistics: pl.DataFrame
    """By split: how many answers are right, hallucinated, abstentions, and without a verdict."""

    def __repr__(self) -> str:
        from probestack.evaluate.tables import tables_text

        return tables_text(self)


def evaluate_probes(store: StoreLike, *, name: str | None = None) -> Evaluation:
    """Compare the methods of a probe run (by default the newest). Nothing is retrained."""
    snapshot = snapshot_of(store)
    warn_if_unfinished(snapshot)
    run = current_run(snapshot, name)
    verdicts = run.rows.filter(split="test")["hallucinated"]
    if verdicts.n_unique() < 2:
        raise DataError(
            f"The probe run '{run.name}' has {len(verdicts):,} test rows, {verdicts.sum():,} of "
            "them hallucinated, and AUROC needs both classes; add test questions and train again."
        )
    return Evaluation(
        store=snapshot.files.location,
        model=snapshot.manifest.recipe.model.name,
        run=run.name,
        labels=run.spec.labels,
        methods=_compare_methods(snapshot, run),
        sites=_compare_sites(run),
        statistics=_statistics(run),
    )


def _compare_methods(snapshot: Snapshot, run: ProbeRun) -> pl.DataFrame:
    evidence = Evidence.of(snapshot, run)
    in_test = (run.rows["split"] == "test").to_numpy()
    labels, groups = (run.rows[name].to_numpy()[in_test] for name in ("hallucinated", "group"))
    rows = []
    for name, method in METHODS.items():
        if (detection := method(evidence)) is None:
            continue
        scores = detection.scores[in_test].astype(float)
        low, high = metrics.auroc_interval(scores, labels, groups)
        rows.append(
            {
                "method": name,
                "auroc": float(metrics.auroc(scores, labels)),
                "auroc_low": low,
                "auroc_high": high,
                "macro_f1": float(metrics.macro_f1(scores >= detection.threshold, labels)),
                "description": detection.description,
            }
        )
    return pl.DataFrame(rows)


def _compare_sites(run: ProbeRun) -> pl.DataFrame:
    probes = run.metrics(kind=run.spec.settings["probe"])
    # As for MA, a probe that predicts one class is passed over, unless all of them do.
    best = (pl.col("validation_macro_f1") - pl.col("one_class")).arg_max()
    return probes.group_by("component", "position", maintain_order=True).agg(
        layer=pl.col("layer").get(best),
        head=pl.col("head").get(best),
        auroc=pl.col("test_auroc").get(best),
        macro_f1=pl.col("test_macro_f1").get(best),
        sites=pl.len(),
        mean_auroc=pl.col("test_auroc").mean(),
        mean_macro_f1=pl.col("test_macro_f1").mean(),
    )


def _statistics(run: ProbeRun) -> pl.DataFrame:
    verdict, abstained = pl.col("hallucinated"), pl.col("abstained")
    counts = run.all_rows.group_by("split").agg(
        rows=pl.len(),
        right=(~verdict).sum(),
        hallucinated=verdict.sum(),
        abstained=abstained.sum(),
        no_verdict=(verdict.is_null() & ~abstained).sum(),
    )
    share = pl.col("right") / pl.col("rows")
    return counts.with_columns(share_right=share).sort(pl.col("split").cast(pl.Enum(SPLITS)))

"""A whole experiment: for each model and data set, extract, label, train and evaluate."""

from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from probestack.config.experiment import Experiment
from probestack.evaluate.evaluation import Evaluation, evaluate_probes
from probestack.extract.plan import ExtractionPlan
from probestack.flows.extraction import extract_and_label, plan_for
from probestack.flows.preview import preview
from probestack.flows.server import as_task, prefect_server, run_flow
from probestack.progress import note
from probestack.store.files import files_at
from probestack.store.reader import Store
from probestack.train.sweep import train_run

_REPORT = "report.html"


def run_experiment(
    config: str | PathLike[str] | Mapping[str, Any] | Experiment, *, dry_run: bool = False
) -> list[Evaluation]:
    """Run an experiment as a Prefect flow. Whatever is already in its stores is not redone.

    Args:
        config: An experiment file, or a dictionary with the same keys.
        dry_run: Only print what the run would do and take.

    Returns:
        One evaluation for each model and data set; none after a dry run.
    """
    experiment = _as_experiment(config)
    if dry_run:
        preview(
            [plan_for(cell, experiment.cluster) for cell in experiment.cells()],
            print,
            experiment.train,
        )
        return []
    with prefect_server():
        # Every cell is planned first, so that a mistake in the last does not cost the others' time.
        plans = [plan_for(cell, experiment.cluster) for cell in experiment.cells()]
        preview(plans, note, experiment.train)
        return run_flow("probestack-run", experiment.out, lambda: _run_cells(experiment, plans))


def _as_experiment(config: str | PathLike[str] | Mapping[str, Any] | Experiment) -> Experiment:
    if isinstance(config, Experiment):
        return config
    if isinstance(config, Mapping):
        return Experiment.parse(config, where="The experiment")
    return Experiment.read(Path(config))


def _run_cells(experiment: Experiment, plans: Sequence[ExtractionPlan]) -> list[Evaluation]:
    evaluations = [_run_cell(experiment, plan) for plan in plans]
    as_task("report", "report", partial(_report, experiment.out, evaluations))()
    return evaluations


def _report(out: str, evaluations: Sequence[Evaluation]) -> None:
    from prefect.artifacts import create_markdown_artifact

    from probestack.evaluate.report.page import Report

    report, files = Report.of(evaluations), files_at(out)
    files.write(_REPORT, report.html().encode())
    create_markdown_artifact(report.summary(), "probestack-report", "Verdicts and methods")
    note(f"The report is {files.location}/{_REPORT}")


def _run_cell(experiment: Experiment, plan: ExtractionPlan) -> Evaluation:
    out = plan.cell.out
    note(f"Running {out}")
    snapshot = extract_and_label(plan, experiment.cluster)
    labels = experiment.train.labels or plan.label_sets[0]
    settings = experiment.train.model_copy(update={"labels": labels})
    train = partial(train_run, [snapshot], settings, experiment.cluster)
    run = as_task("train", f"train {out}", train)()
    return as_task(
        "evaluate", f"evaluate {out}", partial(evaluate_probes, Store(snapshot), name=run)
    )()

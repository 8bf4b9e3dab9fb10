"""Run a whole experiment: for each model and data set, extract, label, train and evaluate."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module

from probestack.cluster.worker_state import clear_locals
from probestack.cluster.workers import Cluster
from probestack.config.experiment import Experiment
from probestack.config.labels import UncertaintyConfig
from probestack.errors import (
    ConfigError,
    UnfinishedError,
    describe,
    is_bug,
    is_transient,
    listed,
)
from probestack.evaluate.evaluation import AnyEvaluation, evaluate_probes
from probestack.evaluate.report.summary import source_digest, summary
from probestack.extract.plan import ExtractionPlan
from probestack.flows.extraction import extract, load_model_early, plan_stores
from probestack.flows.labelling import label, labelling_stage, scoring_for
from probestack.flows.preview import check_before_extraction, preview
from probestack.flows.tasks import as_task, run_flow
from probestack.progress import note
from probestack.store.files import Files, files_at
from probestack.store.heartbeat import heartbeat
from probestack.store.reader import Store
from probestack.store.snapshot import Snapshot
from probestack.train.sweep import train_run
from probestack.uncertainty.scoring import plan_scoring

FLOW_NAME = "probestack-run"

_EVALUATION_IMPORTS = "sklearn.linear_model", "probestack.evaluate.report.page"
_REPORT = "report.html"
_HEAD_BYTES = 1024
_REPORT_END = b"</html>"


def run_as_flow(experiment: Experiment, cluster: Cluster) -> list[AnyEvaluation]:
    """Plan an experiment, and run it on the server of the enclosing `prefect_server`."""
    # Any earlier, this would compete for the cores with the start of a private server.
    cluster.prepare()
    plans = plan_experiment(experiment, note)
    check_before_extraction(plans)
    first = next((plan for plan in plans if plan.n_missing), None)
    if first and not experiment.cluster.runs_in_process:
        load_model_early(first, cluster)
        # While the workers load the model, the driver has time for these and for the flow's start.
        for module in _EVALUATION_IMPORTS:
            import_module(module)

    def body() -> list[AnyEvaluation]:
        with heartbeat([plan.files for plan in plans]):
            return run_plans(experiment, plans, cluster)

    return run_flow(FLOW_NAME, experiment.out, body)


def plan_experiment(experiment: Experiment, show: Callable[[str], None]) -> list[ExtractionPlan]:
    """Plan and describe every store, so that a mistake in the last shows before any work."""
    plans = plan_stores(experiment.stores(), experiment.cluster)
    sampled = [plan for plan in plans if plan.manifest.recipe.decoding.samples]
    if experiment.uncertainty != UncertaintyConfig() and not sampled:
        raise ConfigError("[uncertainty] scores sampled answers; set 'samples' in [extract].")
    for scoring in {scoring_for(plan, experiment.uncertainty) for plan in sampled}:
        plan_scoring(scoring)
    preview(plans, show, experiment.train, experiment.uncertainty.where)
    return plans


class _ActiveStores:
    """Iterates over the plans of the stores that have not failed, and keeps the others' errors."""

    def __init__(self, plans: Sequence[ExtractionPlan]) -> None:
        self._plans = plans
        self._errors: dict[str, Exception] = {}

    def __iter__(self) -> Iterator[ExtractionPlan]:
        return (plan for plan in self._plans if plan.config.out not in self._errors)

    def trained_on(self) -> Iterator[ExtractionPlan]:
        return (plan for plan in self if plan.is_trained_on)

    @contextmanager
    def attempt(self, plan: ExtractionPlan) -> Iterator[None]:
        """Run a stage on one store. If it fails, leave that store out of the later stages."""
        try:
            yield
        except Exception as error:
            self._errors[plan.config.out] = error
            if len(self._plans) > 1:
                note(f"{plan.config.out} failed, and the rest go on: {describe(error)}.")
                if is_bug(error):
                    note("".join(traceback.format_exception(error)).rstrip())
                clear_locals(error)

    def raise_errors(self) -> None:
        """Raise one error that names every store that failed, if any did."""
        if not self._errors:
            return
        first, by_reason = next(iter(self._errors.values())), dict[str, list[str]]()
        if len(self._plans) == 1 and not is_transient(first):
            raise first
        for out, error in self._errors.items():
            by_reason.setdefault(describe(error), []).append(out)
        reasons = " ".join(
            f"{listed(locations)}: {reason}." for reason, locations in by_reason.items()
        )
        count = f"{len(self._errors)} of {len(self._plans)}"
        cause = next(filter(is_bug, self._errors.values()), first)
        raise UnfinishedError(f"{count} stores failed. {reasons}") from cause


def run_plans(
    experiment: Experiment, plans: Sequence[ExtractionPlan], cluster: Cluster
) -> list[AnyEvaluation]:
    """Run each stage on all stores, so that a model loads once and a stage gets workers once."""
    stores, retries, evaluations = _ActiveStores(plans), experiment.cluster.retries, []
    snapshots, runs = dict[str, Snapshot](), dict[str, str]()
    with cluster:
        for plan in stores:
            note(f"Running {plan.config.out}")
            with stores.attempt(plan):
                snapshots[plan.config.out] = extract(plan, cluster)
        with labelling_stage(stores, cluster, experiment.uncertainty):
            for plan in stores:
                with stores.attempt(plan):
                    snapshot = snapshots[plan.config.out]
                    label(plan, snapshot, retries, experiment.uncertainty, cluster)
        for plan in stores.trained_on():
            with stores.attempt(plan):
                runs[plan.config.out] = _train(
                    experiment, plan, snapshots[plan.config.out], cluster
                )
    for plan in stores.trained_on():
        with stores.attempt(plan):
            body = partial(
                evaluate_probes, Store(snapshots[plan.config.out]), name=runs[plan.config.out]
            )
            evaluations.append(as_task("evaluate", plan.title, body, retries)())
    untrained = [snapshots[plan.config.out] for plan in stores if not plan.is_trained_on]
    if evaluations or untrained:
        report = partial(publish_report, experiment.out, evaluations, untrained)
        as_task("report", "on all stores", report, retries)()
    stores.raise_errors()
    return evaluations


def _train(
    experiment: Experiment, plan: ExtractionPlan, snapshot: Snapshot, cluster: Cluster
) -> str:
    settings = experiment.train
    if not (settings.labels or settings.target):
        settings = settings.model_copy(update={"labels": plan.training_labels})
    body = partial(train_run, [snapshot], settings, cluster, may_grow=True)
    return as_task("train", plan.title, body, experiment.cluster.retries)()


def publish_report(
    out: str, evaluations: Sequence[AnyEvaluation], untrained: Sequence[Snapshot]
) -> None:
    """Write the report, unless it is up to date, and attach its summary to the flow run."""
    from prefect.artifacts import create_markdown_artifact

    if not _is_current(files := files_at(out), source_digest(evaluations, untrained)):
        from probestack.evaluate.report.page import Report

        report = Report.of(evaluations, untrained)
        files.replace(_REPORT, report.html().encode())
        if report.decoders:
            note(report.decoders.text())
    create_markdown_artifact(summary(evaluations), "probestack-report", "Verdicts and methods")
    note(f"The report is {files.location}/{_REPORT}")


def _is_current(files: Files, digest: str) -> bool:
    """Return whether the stored report is of these results, and was not cut short by release 1."""
    with suppress(FileNotFoundError):
        page = files.read(_REPORT)
        return digest.encode() in page[:_HEAD_BYTES] and page.rstrip().endswith(_REPORT_END)
    return False

"""Measure the speed-up from a second worker, the cost of orchestration, and the driver's memory.

    python benchmarks/cluster.py workers QUESTIONS
    python benchmarks/cluster.py orchestration QUESTIONS
    python benchmarks/cluster.py memory QUESTIONS

Each part imports what it needs, so that the plain side pays for neither Prefect nor Dask.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from measuring import seconds_of, usage_of

MODEL = "HuggingFaceTB/SmolLM2-135M"


def experiment_file(folder: Path, questions: Path, n_rows: int, workers: int | None = None) -> Path:
    lines = [
        f"out = {json.dumps(str(folder / f'{n_rows}-{workers}'))}",
        f'models = ["{MODEL}"]',
        f"data.questions = {{ path = {json.dumps(str(questions))}, limit = {n_rows} }}",
        # Without a scheduler, one worker would be the calling process.
        'cluster.scheduler = "local"',
        f"cluster.workers = {workers}" if workers else "",
    ]
    (path := folder / f"{n_rows}-{workers}.toml").write_text("\n".join(lines))
    return path


def warm_up(job: object) -> None:
    import probestack.train.worker  # noqa: F401
    from probestack.extract.worker import runner_for

    runner_for(job)


def compare_workers(folder: Path, questions: Path, n_rows: int) -> None:
    """Time one and two single-threaded workers that have already started and loaded the model."""
    from probestack.cluster.factory import open_cluster
    from probestack.cluster.resources import ResourceRequest
    from probestack.config.experiment import Experiment
    from probestack.flows.extraction import extract, label, plan_stores
    from probestack.flows.server import prefect_server
    from probestack.flows.tasks import run_flow
    from probestack.train.sweep import train_run

    def stages(n_workers: int) -> tuple[float, float]:
        experiment = Experiment.read(experiment_file(folder, questions, n_rows, n_workers))
        (plan,) = plan_stores(experiment.stores(), experiment.cluster)
        with (
            patch("probestack.cluster.local.CPU_COUNT", n_workers),
            open_cluster(experiment.cluster) as cluster,
        ):
            with cluster.workers(ResourceRequest("extract", n_workers, 1)) as workers:
                workers.client.run(warm_up, plan.job)
            extracting = seconds_of(lambda: extract(plan, cluster))
            label(plan, snapshot := extract(plan, cluster), 0)
            return extracting, seconds_of(lambda: train_run([snapshot], experiment.train, cluster))

    with prefect_server():
        one, two = run_flow("benchmark", "workers", lambda: (stages(1), stages(2)))
    for stage, alone, together in zip(("Extraction", "Training"), one, two, strict=True):
        print(f"{stage}: {alone:.1f} s, and {together:.1f} s on two: {alone / together:.2f}x")


def run_plainly(path: Path) -> None:
    """Do all that `probestack run` does, in this process, with neither Prefect nor Dask."""
    from probestack.config.experiment import Experiment
    from probestack.evaluate.evaluation import evaluate_probes
    from probestack.evaluate.report.page import Report
    from probestack.extract.labelling import label_extraction
    from probestack.extract.plan import plan_extraction
    from probestack.extract.worker import ShardTask
    from probestack.store.snapshot import Snapshot
    from probestack.train.plan import begin_runs
    from probestack.train.worker import train_block

    (config,) = (experiment := Experiment.read(path)).stores()
    plan = plan_extraction(config)
    for shard in plan.claim():
        ShardTask(plan.job, shard).run(int)
    snapshot = Snapshot.open(config.out)
    for name in plan.label_sets:
        label_extraction(snapshot, name, config.data, plan.rows)
    (run,) = begin_runs([snapshot], experiment.train)
    for number in run.open_blocks():
        train_block((config.out,), run.name, "", number, None)
    print(evaluation := evaluate_probes(config.out))
    Path(experiment.out, "report.html").write_text(Report.of([evaluation]).html())


def start(*arguments: object) -> subprocess.Popen[bytes]:
    from probestack.cluster.resources import MALLOC_SETTINGS

    environment = os.environ | (MALLOC_SETTINGS if arguments[0] == __file__ else {})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def finish(process: subprocess.Popen[bytes]) -> None:
    if process.wait():
        sys.exit(f"Failed: {process.args}")


def compare_orchestration(folder: Path, questions: Path, n_rows: int) -> None:
    """Time whole processes, with all cores in one worker. The run starts its own Prefect server."""
    for rows in 100, n_rows:
        plain, ours = (experiment_file(folder, questions, rows, workers) for workers in (None, 1))
        without = seconds_of(lambda path=plain: finish(start(__file__, "plainly", path)))
        within = seconds_of(lambda path=ours: finish(start("-m", "probestack", "run", path)))
        print(f"{rows:,} rows: {without:.1f} s plainly, and {within - without:.1f} s more as a run")


def compare_memory(folder: Path, questions: Path, n_rows: int) -> None:
    """Measure the driver's peak resident memory."""
    for rows in n_rows // 8, n_rows:
        path = experiment_file(folder, questions, rows)
        peak = usage_of("run", path).driver_bytes
        stored = sum(file.stat().st_size for file in path.with_suffix("").rglob("*"))
        print(f"{rows:,} rows: a store of {stored / 1e6:,.0f} MB, a driver of {peak / 1e6:,.0f} MB")


PARTS = {
    "workers": (compare_workers, 1024),
    "orchestration": (compare_orchestration, 1024),
    "memory": (compare_memory, 6400),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*PARTS, "plainly"])
    parser.add_argument("questions", type=Path)
    parser.add_argument("--rows", type=int)
    given = parser.parse_args()
    if given.part == "plainly":
        run_plainly(given.questions)
        return
    compare, n_rows = PARTS[given.part]
    with TemporaryDirectory() as folder:
        compare(Path(folder), given.questions.absolute(), given.rows or n_rows)


if __name__ == "__main__":
    main()

"""Measure what workers gain, and what starting them and Prefect costs.

    python benchmarks/cluster.py workers QUESTIONS
    python benchmarks/cluster.py orchestration QUESTIONS
    python benchmarks/cluster.py one-row QUESTIONS --against CHECKOUT [CHECKOUT ...]
    python benchmarks/cluster.py sharing QUESTIONS
    python benchmarks/cluster.py memory QUESTIONS

Each part imports what it needs, so that the plain side pays for neither Prefect nor Dask.
"""

import argparse
import atexit
import gc
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from unittest.mock import patch

from measuring import seconds_of, usage_of

MODEL = "HuggingFaceTB/SmolLM2-135M"
CHECKOUT = Path(__file__).resolve().parents[1]
REPEATS = 3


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
    from probestack.flows.extraction import extract, plan_stores
    from probestack.flows.labelling import label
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


def timed(*arguments: object, checkout: Path = CHECKOUT) -> tuple[float, float]:
    """Run Python on a checkout, and return the seconds on the clock and those of all its CPUs."""

    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    command, cpu_before = [sys.executable, *map(str, arguments)], cpu_seconds()
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    started = time.perf_counter()
    result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"Failed: {command}\n{result.stderr}")
    return time.perf_counter() - started, cpu_seconds() - cpu_before


def compare_orchestration(folder: Path, questions: Path, n_rows: int) -> None:
    """Time whole processes, with all cores in one worker. The run starts its own Prefect server."""
    # This fills the caches of the engine's check and of the server's database, for both sides.
    timed("-m", "probestack", "run", experiment_file(folder, questions, 101, 1))
    for rows in sorted({100, n_rows}):
        turns = [time_both_ways(folder, questions, rows) for _ in range(REPEATS)]
        extra = sorted(within - without for without, within in turns)
        print(
            f"{rows:,} rows: {median(without for without, _ in turns):.1f} s plainly, and "
            f"{median(extra):.1f} s more as a run ({extra[0]:.1f} to {extra[-1]:.1f} s)"
        )


def time_both_ways(folder: Path, questions: Path, n_rows: int) -> tuple[float, float]:
    """Return the seconds that a new experiment takes plainly, and then as a run."""
    with TemporaryDirectory(dir=folder) as out:
        plain, ours = (experiment_file(Path(out), questions, n_rows, n) for n in (None, 1))
        without, _ = timed(Path(__file__).resolve(), "plainly", plain)
        return without, timed("-m", "probestack", "run", ours)[0]


def compare_one_row(folder: Path, questions: Path, n_rows: int, others: list[Path]) -> None:
    """Time `extract` on one core, taking turns with other checkouts. A first turn fills caches."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    command = "-m", "probestack", "extract", "--model", MODEL, "--data", questions
    times = {checkout: [] for checkout in (CHECKOUT, *others)}
    for turn in range(1 + REPEATS):
        for index, checkout in enumerate(times):
            flags = "--limit", n_rows, "--out", folder / f"{turn}-{index}"
            times[checkout].append(timed(*command, *flags, checkout=checkout))
    ours = median(seconds for seconds, _ in times[CHECKOUT][1:])
    for checkout, (_, *turns) in times.items():
        seconds, cpu_seconds = map(median, zip(*turns, strict=True))
        ratio = f"{seconds / ours:.2f}x this checkout's time"
        print(f"{checkout}: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), {ratio}")


def compare_sharing(folder: Path, questions: Path, n_rows: int) -> None:
    """Time a worker with two threads on two cores, alone and beside one or two busy processes."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for name, settings in ("Ours", {}), ("OpenMP's default", {"GOMP_SPINCOUNT": "300000"}):
        with patch.dict(os.environ, settings), ExitStack() as stack:
            extract = warm_extraction(folder / name, questions, n_rows, stack)
            alone = median(seconds_of(extract) for _ in range(2 * REPEATS + 1))
            print(f"{name}: {alone:.2f} s alone", end="", flush=True)
            for n_rivals in 1, 2:
                rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
                stack.callback(stack.enter_context(rival).kill)
                shared = median(seconds_of(extract) for _ in range(1 if settings else REPEATS))
                print(f", {shared / alone:.1f}x beside {n_rivals} busy", end="", flush=True)
            print()


def warm_extraction(
    folder: Path, questions: Path, n_rows: int, stack: ExitStack
) -> Callable[[], None]:
    """Start a worker, and return a function that has it extract the rows to a new store."""
    from dataclasses import replace

    from probestack.cluster.factory import open_cluster
    from probestack.cluster.resources import ResourceRequest
    from probestack.config.experiment import Experiment
    from probestack.extract.plan import plan_extraction
    from probestack.extract.worker import ShardTask
    from probestack.store.files import files_at
    from probestack.store.manifest import create_store

    folder.mkdir()
    experiment = Experiment.read(experiment_file(folder, questions, n_rows, 1))
    plan = plan_extraction(*experiment.stores())
    cluster = stack.enter_context(open_cluster(experiment.cluster))
    workers = stack.enter_context(cluster.workers(ResourceRequest("extract", 1, 1)))
    shard, job = plan.claim()[0], replace(plan.job, source=plan.source.fetched())

    def extract() -> None:
        create_store(files_at(location := mkdtemp(dir=folder)), plan.manifest)
        workers.run(ShardTask(replace(job, location=location), shard))

    extract()
    return extract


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
    "one-row": (compare_one_row, 1),
    "sharing": (compare_sharing, 16),
    "memory": (compare_memory, 6400),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*PARTS, "plainly"])
    parser.add_argument("questions", type=Path)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--against", type=Path, nargs="+", default=[], help="other checkouts")
    given = parser.parse_args()
    if given.part == "plainly":
        from probestack.cluster.process import as_command

        # The plain side has every saving of a command's that is not about orchestration.
        atexit.register(gc.freeze)
        with as_command():
            run_plainly(given.questions)
        return
    compare, n_rows = PARTS[given.part]
    if given.part == "one-row":
        compare = partial(compare, others=[path.resolve() for path in given.against])
    with TemporaryDirectory() as folder:
        compare(Path(folder), given.questions.absolute(), given.rows or n_rows)


if __name__ == "__main__":
    main()

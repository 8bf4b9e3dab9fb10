"""Title, summarise and fingerprint a report without drawing it."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from probestack.build import build_name
from probestack.evaluate.evaluation import Evaluation, run_under_test, tables_of
from probestack.evaluate.table import markdown_text
from probestack.store.labels import label_set_names
from probestack.store.records import digest_of
from probestack.store.runs import all_runs
from probestack.store.snapshot import Snapshot


def titles(snapshots: Sequence[Snapshot]) -> list[str]:
    """Give each store a unique title. It holds no path, since reports are shared."""
    found = [
        f"{PurePosixPath(each.manifest.recipe.model.name).name} on "
        f"{PurePosixPath(each.files.location).name}"
        for each in snapshots
    ]
    return [t if found.count(t) == 1 else f"{t} ({n})" for n, t in enumerate(found, 1)]


def titled(evaluations: Sequence[Evaluation]) -> dict[str, Evaluation]:
    """Key the evaluations by their stores' titles, with that of any other store tested on."""
    runs = list(map(run_under_test, evaluations))
    keys = [
        f"{title}, tested with {titles([each.held_out.snapshot])[0]}" if each.is_transfer else title
        for title, each in zip(titles([each.snapshot for each in runs]), runs, strict=True)
    ]
    return dict(zip(keys, evaluations, strict=True))


def summary(evaluations: Sequence[Evaluation]) -> str:
    """Return each store's verdict and first table, in Markdown."""
    return "\n".join(
        f"## {markdown_text(title)}\n\n{markdown_text(' '.join(each.verdict))}\n\n"
        + next(tables_of(each)).markdown()
        for title, each in titled(evaluations).items()
    )


def source_digest(evaluations: Sequence[Evaluation], untrained: Sequence[Snapshot] = ()) -> str:
    """Hash everything that a report is built from, so that equal digests mean equal reports."""
    stores = [*(run_under_test(each).snapshot for each in evaluations), *untrained]
    stores += [r.held_out.snapshot for r in map(run_under_test, evaluations) if r.is_transfer]
    return digest_of(
        [build_name(), titles(stores), *map(_sources, evaluations), *map(_contents, stores)]
    )


def _sources(evaluation: Evaluation) -> list[object]:
    snapshot, name = run_under_test(evaluation).snapshot, evaluation.run
    runs = (run for run in all_runs(snapshot.files) if name in (run.name, run.spec.companion_of))
    return [
        [name, evaluation.labels, evaluation.by, evaluation.changes is None],
        [(run.spec.digest, run.open_blocks()) for run in runs],
        None if evaluation.costs is None else evaluation.costs.write_csv(),
    ]


def _contents(snapshot: Snapshot) -> list[object]:
    return [(labels, snapshot.source_digest(labels)) for labels in label_set_names(snapshot.files)]

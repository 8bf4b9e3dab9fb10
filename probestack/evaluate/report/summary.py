"""What can be said of a report without drawing it."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from probestack.build import build_name
from probestack.evaluate.evaluation import Evaluation, study_of
from probestack.evaluate.table import markdown_text
from probestack.evaluate.tables import tables_of
from probestack.store.labels import label_set_names
from probestack.store.records import digest_of
from probestack.store.runs import all_runs


def titles(evaluations: Sequence[Evaluation]) -> list[str]:
    """Without the stores' paths, since a report is passed around."""
    found = [
        f"{PurePosixPath(each.model).name} on {PurePosixPath(each.store).name}"
        for each in evaluations
    ]
    return [t if found.count(t) == 1 else f"{t} ({n})" for n, t in enumerate(found, 1)]


def summary(evaluations: Sequence[Evaluation]) -> str:
    """Markdown: each store's verdict and first table."""
    return "\n".join(
        f"## {markdown_text(title)}\n\n{markdown_text(' '.join(each.verdict))}\n\n"
        + next(tables_of(each)).markdown()
        for title, each in zip(titles(evaluations), evaluations, strict=True)
    )


def source_digest(evaluations: Sequence[Evaluation]) -> str:
    """Equal for reports that would be equal."""
    return digest_of([build_name(), titles(evaluations), *map(_sources, evaluations)])


def _sources(evaluation: Evaluation) -> list[object]:
    snapshot, name = study_of(evaluation).snapshot, evaluation.run
    runs = (run for run in all_runs(snapshot.files) if name in (run.name, run.spec.companion_of))
    return [
        [name, evaluation.labels, evaluation.by],
        [(run.spec.digest, run.open_blocks()) for run in runs],
        [(labels, snapshot.source_digest(labels)) for labels in label_set_names(snapshot.files)],
    ]

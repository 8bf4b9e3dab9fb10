"""Title, summarise and fingerprint a report without drawing it."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from probestack.build import build_name
from probestack.evaluate.evaluation import AnyEvaluation
from probestack.evaluate.results import data_set_of, model_of, sources_of, tables_of
from probestack.evaluate.table import markdown_text
from probestack.store.labels import label_set_names
from probestack.store.records import digest_of
from probestack.store.runs import all_runs
from probestack.store.snapshot import Snapshot


def decoder_of(snapshot: Snapshot) -> str:
    """Describe the store's decoder, unless the model only read answers from elsewhere."""
    reasons = snapshot.main_samples.select("finish_reason").unique().collect().to_series()
    is_given = reasons.to_list() == ["given"]
    return "given answers" if is_given else snapshot.manifest.recipe.decoding.describe()


def titles(snapshots: Sequence[Snapshot]) -> list[str]:
    """Give each store a unique title. It holds no path, since reports are shared."""
    found = [f"{PurePosixPath(model_of(each)).name} on {data_set_of(each)}" for each in snapshots]
    numbered = [t if found.count(t) == 1 else f"{t} ({n})" for n, t in enumerate(found, 1)]
    # A folder's own name may end in such a number.
    is_unique = len(set(numbered)) == len(numbered)
    return numbered if is_unique else [f"{t} ({n})" for n, t in enumerate(found, 1)]


def titled(
    evaluations: Sequence[AnyEvaluation], untrained: Sequence[Snapshot] = ()
) -> dict[str, AnyEvaluation]:
    """Key the evaluations by their stores' titles, with that of any other store tested on."""
    sources = list(map(sources_of, evaluations))
    own_titles = titles([*(own for own, _, _ in sources), *untrained])
    keys = [
        title if other is own else f"{title}, tested with {titles([other])[0]}"
        for title, (own, _, other) in zip(own_titles, sources, strict=False)
    ]
    return dict(zip(keys, evaluations, strict=True))


def summary(evaluations: Sequence[AnyEvaluation]) -> str:
    """Return each store's verdict and first table, in Markdown."""
    return "\n".join(
        f"## {markdown_text(title)}\n\n{markdown_text(' '.join(each.verdict))}\n\n"
        + next(tables_of(each)).markdown()
        for title, each in titled(evaluations).items()
    )


def source_digest(evaluations: Sequence[AnyEvaluation], untrained: Sequence[Snapshot] = ()) -> str:
    """Hash everything that a report is built from, so that equal digests mean equal reports."""
    sources = list(map(sources_of, evaluations))
    stores = [*(own for own, _, _ in sources), *untrained]
    stores += [other for own, _, other in sources if other is not own]
    return digest_of(
        [build_name(), titles(stores), *map(_sources, evaluations), *map(_contents, stores)]
    )


def _sources(evaluation: AnyEvaluation) -> list[object]:
    snapshot, name = sources_of(evaluation)[0], evaluation.run
    runs = (run for run in all_runs(snapshot.files) if name in (run.name, run.spec.companion_of))
    return [
        [name, evaluation.labels, evaluation.by, evaluation.changes is None],
        [(run.spec.digest, run.open_blocks()) for run in runs],
        None if evaluation.costs is None else evaluation.costs.write_csv(),
    ]


def _contents(snapshot: Snapshot) -> list[object]:
    names = label_set_names(snapshot.files) or [""]
    return [(labels, snapshot.source_digest(labels)) for labels in names]

"""Describe a store in text, as `probestack info` prints it."""

from probestack.errors import listed
from probestack.progress import size_text
from probestack.store.captures import StoredCapture
from probestack.store.catalogue import (
    describe_shapes,
    describe_sites,
    layers_by_shape,
    shape_text,
    without,
)
from probestack.store.derived import describe_score, read_scores
from probestack.store.labels import describe_verdicts, label_set_names
from probestack.store.runs import ProbeRun, all_runs
from probestack.store.snapshot import Snapshot
from probestack.store.span_runs import is_span_run
from probestack.store.strays import find_strays


def summarise(snapshot: Snapshot) -> str:
    manifest, files = snapshot.manifest, snapshot.files
    recipe = manifest.recipe
    size = sum(shard.size for shard in snapshot.shards)
    fields = {
        "state": snapshot.unfinished.removeprefix(f"The store {files.location} is ")
        if snapshot.unfinished
        else "finished",
        "format": f"{manifest.format_version}, fingerprint {manifest.fingerprint}",
        "model": f"{recipe.model.name} at {recipe.model.revision[:19]}, {recipe.model.dtype}",
        "prompt": recipe.prompt.describe(),
        "decoding": f"{recipe.decoding.describe()}, "
        f"at most {recipe.decoding.max_new_tokens} tokens, "
        f"stop strings: {listed(map(repr, recipe.decoding.stop))}",
        "rows": f"{snapshot.n_rows // snapshot.n_draws:,} ({_counts(snapshot, 'split')})"
        + f", each with {snapshot.n_draws - 1} sampled answers" * (snapshot.n_draws > 1),
        "ended by": _counts(snapshot, "finish_reason"),
        "shards": f"{len(snapshot.shards):,}, {size_text(size)}",
        **_sites(snapshot),
    }
    lines = [f"Store {files.location}", *(f"  {name:<11}{text}" for name, text in fields.items())]
    lines += map(_describe_capture, snapshot.catalogue.captures)
    for name in label_set_names(files):
        default = " (the default)" * (name == manifest.default_labels)
        lines.append(describe_verdicts(name, snapshot.main_verdicts(name)) + default)
    lines += map(describe_score, read_scores(files))
    lines += (_describe_run(snapshot, run) for run in all_runs(files))
    lines += (f"Ignored: {path} {problem}" for path, problem in find_strays(files).items())
    return "\n".join(lines)


def _counts(snapshot: Snapshot, column: str) -> str:
    counts = sorted(((n, value) for value, n in snapshot.counts(column).items()), reverse=True)
    return listed(f"{n:,} {value}" for n, value in counts)


def _sites(snapshot: Snapshot) -> dict[str, str]:
    """Describe the sites that can be read. A component names its layers if they are not alike."""
    model, span = snapshot.manifest.model, snapshot.catalogue.span

    def describe(component: str) -> str:
        shapes = layers_by_shape(model, component, span.layers_of(component))
        is_alike = list(shapes.values()) == [list(span.layers)]
        return f"{component} ({shape_text(*shapes) if is_alike else describe_shapes(shapes)})"

    layers, n_layers = span.layers, model.n_layers
    fields = {
        "components": listed(map(describe, span.components)),
        "positions": listed(span.positions),
        "layers": f"0 to {n_layers - 1}" if len(layers) == n_layers else listed(layers, n_layers),
    }
    if absent := without(snapshot.manifest.arrays_of(span), snapshot.arrays):
        fields["except"] = describe_sites(absent)
    return fields


def _describe_capture(capture: StoredCapture) -> str:
    spec, n_missing = capture.spec, len(capture.missing)
    size = sum(part.size for part in capture.parts.values())
    details = [
        describe_sites(spec.sites) or "of a kind that this probestack does not read",
        size_text(size),
        f"begun {spec.created:%Y-%m-%d %H:%M} UTC",
    ]
    if n_missing:
        n_shards = n_missing + len(capture.parts)
        details.append(f"unfinished ({n_missing} of {n_shards} shards missing)")
    return f"Capture '{spec.name}': {'; '.join(details)}"


def _describe_run(snapshot: Snapshot, run: ProbeRun) -> str:
    details = [
        "a span detector" if is_span_run(run) else f"{' and '.join(run.kinds)} probes",
        run.spec.describe_labels().removeprefix("the "),
        f"{len(run.rows):,} rows",
        f"begun {run.spec.created:%Y-%m-%d %H:%M} UTC",
    ]
    if test_where := run.spec.settings.get("test_where"):
        details.append(f"tested where {test_where!r}")
    if run.spec.other_stores:
        details.append(f"trained also on {listed(run.spec.other_stores)}")
    if n_open := len(run.open_blocks()):
        details.append(f"unfinished ({n_open} of {len(run.spec.blocks)} blocks missing)")
    if snapshot.is_stale(run):
        details.append("stale (the rows or labels have changed since)")
    return f"Probe run '{run.name}': {', '.join(details)}"

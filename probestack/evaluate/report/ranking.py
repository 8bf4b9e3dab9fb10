"""Rank several stores by their main methods, each with its difference from the best."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from probestack import metrics
from probestack.evaluate.evaluation import Evaluation, run_under_test
from probestack.evaluate.measures import FEW_TEST_ROWS, class_sizes, with_interval
from probestack.evaluate.report.blocks import Headline
from probestack.evaluate.results import data_set_of, model_of
from probestack.evaluate.selection import main_method
from probestack.evaluate.table import CellFormat, ResultTable, bracketed
from probestack.evaluate.targets.evaluation import TargetEvaluation, target_test
from probestack.evaluate.targets.measures import choose_methods
from probestack.store.labels import find_label_set
from probestack.store.snapshot import Snapshot

_FIGURES = [
    f"{name}{end}" for name in ("difference", "shared_difference") for end in ("", "_low", "_high")
]
_PROMPT_PARTS = {"shots": "examples", "chat": "chat template", "thinking_switch": "thinking"}
_NOTE = (
    "Each store's main method was fixed before testing, and the ranks are by test rows. A gap is "
    "clear if its own 95% interval excludes 0, which it may do where the stores' intervals "
    "overlap. Where two stores share questions, the difference is paired."
)


@dataclass(frozen=True)
class Contender:
    """A store's main method on its test rows."""

    method: str
    metric: str
    """The title of the figure."""
    target: str | None
    """What is predicted, if not hallucination. Only like figures are ranked together."""
    labels: str
    store: Snapshot
    """The store that the test rows are in."""
    groups: np.ndarray
    """The question of each test row."""
    measure: Callable[..., np.ndarray]
    """The figure as a function of optional weights (row, resample), as in `probestack.metrics`."""
    interval: tuple[float, float]
    is_small: bool
    """Whether the test has so few questions, or so few of a class, that intervals mislead."""
    unit: str = "questions"
    """What the groups are called."""

    @property
    def headline(self) -> Headline:
        return Headline(float(self.measure()), self.metric, self.method)


def detection_contender(evaluation: Evaluation) -> Contender:
    tested = run_under_test(evaluation)
    method, rows = main_method(list(tested.rules)), tested.held_out
    ranking = tested.rules[method].ranking(rows.values)

    def measure(weights: np.ndarray | None = None) -> np.ndarray:
        return metrics.auroc(ranking, rows.labels, weights)

    return Contender(
        method=method,
        metric="AUROC",
        target=None,
        labels=rows.label_set,
        store=rows.snapshot,
        groups=rows.groups,
        measure=measure,
        interval=evaluation.methods.filter(method=method)["auroc_low", "auroc_high"].row(0),
        is_small=min(class_sizes(rows.labels, rows.groups)) < FEW_TEST_ROWS,
    )


def target_contender(evaluation: TargetEvaluation) -> Contender:
    test = target_test(evaluation)
    method, index = next(iter(choose_methods(test).items()))
    figures = test.predictions[[index]].metrics(test.target.type, test.labels)[test.main_metric]

    def measure(weights: np.ndarray | None = None) -> np.ndarray:
        return figures(weights)[0]

    return Contender(
        method=method,
        metric=test.metrics[test.main_metric],
        target=test.target.name,
        labels=evaluation.labels,
        store=test.snapshot,
        groups=test.groups,
        measure=measure,
        interval=evaluation.methods.select(f"^{test.main_metric}_(low|high)$").row(0),
        is_small=len(set(test.groups)) < FEW_TEST_ROWS,
    )


def rank_stores(contenders: Mapping[str, Contender]) -> tuple[ResultTable | None, list[str]]:
    """Rank the stores, which are keyed by title. Also return a verdict, with its cautions."""
    by_figure: dict[str, dict[str, Contender]] = defaultdict(dict)
    for title, each in contenders.items():
        figure = f"{each.metric} of '{each.target}'" if each.target else each.metric
        by_figure[figure][title] = each
    fields = {figure: field for figure, field in by_figure.items() if len(field) > 1}
    if not fields:
        return None, []
    rows = [row | {"metric": name} for name, field in fields.items() for row in _ranked(field)]
    data = pl.DataFrame(rows, schema_overrides=dict.fromkeys(_FIGURES, pl.Float64)).fill_nan(None)
    units = " or ".join({each.unit: None for field in fields.values() for each in field.values()})
    columns: dict[str, CellFormat] = {
        "Store": "#{rank} {store}",
        **({"Figure": "{metric}"} if len(fields) > 1 else {}),
        "Method": "{method}",
        "Test figure" if len(fields) > 1 else f"Test {next(iter(fields))}": bracketed("value"),
        "Difference from the best": _difference,
        f"Test {units}": _questions,
    }
    if data["shared_difference"].count():
        columns[f"Difference on the shared {units} alone"] = bracketed("shared_difference", "+")
    columns["Unlike the best in"] = lambda row: row["differs_in"] or "nothing" * (row["rank"] > 1)
    title = f"The stores, ranked by test {' or '.join(fields)}"
    verdict = [
        sentence
        for name, field in fields.items()
        for sentence in (_winner(data.filter(metric=name)), *_cautions(field))
    ]
    return ResultTable("ranking", title, data, columns, _NOTE), verdict


def _winner(ranks: pl.DataFrame) -> str:
    best, others = ranks.row(0, named=True), ranks[1:]
    close = others.filter(~(pl.col("difference_high") < 0).fill_null(False))["store"]
    rest = f"but cannot be told from {'; '.join(close)}" if len(close) else "by a clear gap"
    return f"{best['store']} has the highest test {best['metric']}, {best['value']:.3f}, {rest}."


def _difference(row: Mapping[str, Any]) -> str:
    if row["rank"] == 1:
        return "the best"
    if row["difference_high"] is None:
        return ""
    is_clear = row["difference_high"] < 0
    return f"{bracketed('difference', '+').format_map(row)}, {'clear' if is_clear else 'not clear'}"


def _questions(row: Mapping[str, Any]) -> str:
    n_own, n_shared = row["questions"], row["shared_questions"]
    if row["rank"] == 1:
        return f"{n_own:,}"
    if not n_shared:
        return f"{n_own:,}, none shared: not paired"
    return f"{n_own:,}, {'all' if n_shared == n_own else f'{n_shared:,}'} shared: paired"


def _ranked(field: Mapping[str, Contender]) -> Iterator[dict[str, Any]]:
    order = sorted(field, key=lambda title: -field[title].headline.value)
    best = field[order[0]]
    for rank, title in enumerate(order, 1):
        each = field[title]
        shared = np.intersect1d(each.groups, best.groups)
        figures: dict[str, Any] = {}
        if each is not best:
            figures |= _gap("difference", each, best, np.union1d(each.groups, best.groups))
            if FEW_TEST_ROWS <= len(shared) < len({*each.groups, *best.groups}):
                figures |= _gap("shared_difference", each, best, shared)
        yield {
            "rank": rank,
            "store": title,
            "method": each.method,
            "value": each.headline.value,
            "value_low": each.interval[0],
            "value_high": each.interval[1],
            **dict.fromkeys(_FIGURES),
            **{name: float(figure) for name, figure in figures.items()},
            "questions": len(set(each.groups)),
            "shared_questions": len(shared),
            "differs_in": ", ".join(_differences(each, best)),
            "labels": each.labels,
            "model": model_of(each.store),
            "data_set": data_set_of(each.store),
        }


def _gap(name: str, each: Contender, best: Contender, questions: np.ndarray) -> dict[str, Any]:
    """Measure the difference on some questions, in sorted order, which are drawn once for both."""
    places = [
        (np.searchsorted(questions, c.groups).clip(max=len(questions) - 1), c) for c in (each, best)
    ]
    sides = [(c.measure, place, questions[place] == c.groups) for place, c in places]

    def gap(weights: np.ndarray | None = None) -> np.ndarray:
        drawn = np.ones((len(questions), 1), np.float32) if weights is None else weights
        ours, theirs = (measure(drawn[place] * used[:, None]) for measure, place, used in sides)
        return (ours - theirs)[0] if weights is None else ours - theirs

    return with_interval(name, gap, questions)


def _differences(each: Contender, best: Contender) -> Iterator[str]:
    """Name everything that decides the figures, and is not the same for two stores."""
    ours, theirs = each.store.manifest.recipe, best.store.manifest.recipe
    prompt = ", ".join(_prompt_differences(each, best))
    found = {
        "model": ours.model.revision != theirs.model.revision,
        "dtype": ours.model.dtype != theirs.model.dtype,
        each.unit: set(each.groups) != set(best.groups),
        f"prompt ({prompt})": prompt,
        "decoder": ours.decoding.describe() != theirs.decoding.describe(),
        "limits on the answer": (ours.decoding.max_new_tokens, ours.decoding.stop)
        != (theirs.decoding.max_new_tokens, theirs.decoding.stop),
        f"labels ('{each.labels}')": _labelling(each) != _labelling(best),
        "method": each.method != best.method,
    }
    return (name for name, differs in found.items() if differs)


def _prompt_differences(first: Contender, second: Contender) -> list[str]:
    ours, theirs = (each.store.manifest.recipe.prompt.wording for each in (first, second))
    return list({_PROMPT_PARTS.get(key, key): None for key in ours if ours[key] != theirs[key]})


def _labelling(each: Contender) -> tuple[str, dict[str, str] | None]:
    """Return the name of the labels and their labeller, since sets of one name may differ."""
    labels = find_label_set(each.store.files, each.labels) if each.labels else None
    return each.labels, None if labels is None else {"rules": "1"} | labels.labeller


def _cautions(field: Mapping[str, Contender]) -> Iterator[str]:
    first, *others = field.values()
    if any(_labelling(each) != _labelling(first) for each in others):
        names = dict.fromkeys(f"'{each.labels}'" for each in field.values())
        how = " and ".join(names) if len(names) > 1 else f"{', '.join(names)}, by other rules"
        yield (
            f"Caution: the stores' labels differ ({how}), so their figures do not measure the "
            "same thing; --labels evaluates them all against one set."
        )
    if small := [title for title, each in field.items() if each.is_small]:
        yield (
            f"Caution: a gap may look clearer than it is, since there are few test {first.unit}, "
            f"or few of one class, in {'; '.join(small)}."
        )
    if parts := {part: None for each in others for part in _prompt_differences(each, first)}:
        yield (
            f"Caution: the stores' prompts differ (in their {', '.join(parts)}), so a gap may be "
            "the prompt's doing."
        )

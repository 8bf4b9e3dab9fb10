"""Label answers that are given as text, applying the rules that all labellers share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from probestack.config.labels import LabelConfig
from probestack.data.cells import CellError, plain
from probestack.data.references import as_references
from probestack.errors import ConfigError, DataError, listed
from probestack.labels.abstention import abstains
from probestack.labels.base import (
    AnswerLabeller,
    AnswerToLabel,
    Labeller,
    StoreLabeller,
    Verdict,
    after_thinking,
)
from probestack.labels.registry import LABELLERS

UserLabeller = Callable[[str, str, tuple[str, ...]], bool | None]
"""A function `f(question, response, references)` that returns True if the response is
hallucinated, False if it is right, and None for no verdict."""


def label_answers(
    questions: Iterable[str],
    responses: Iterable[str],
    references: Iterable[object],
    labeller: str | UserLabeller = "match",
    *,
    model: str | None = None,
    endpoint: str | None = None,
) -> list[bool | None]:
    """Say for each response whether it is hallucinated.

    Args:
        questions: One question per row.
        responses: One response per row.
        references: Per row, what counts as right: a string, a number, a boolean, None, or a
            list of these.
        labeller: A labeller's name, or a function `f(question, response, references)` that
            returns True (hallucinated), False or None.
        model: For `nli` and `judge`, the model that gives the verdicts.
        endpoint: For `judge`, the base URL of an OpenAI-compatible API that serves `model`.

    Returns:
        True for a hallucinated response, False for a right one, and None where there is no
        verdict: the row has no references, the model abstained, or it never reached an answer.
    """
    answers = answers_from_columns(questions, responses, references)
    config = LabelConfig.parse({"labeller_model": model, "labeller_endpoint": endpoint})
    prepared = prepare_labeller(labeller, config)
    if isinstance(prepared, StoreLabeller):
        raise ConfigError(f"The labeller '{labeller}' needs a whole store; use `label_store`.")
    verdicts = apply_labeller(answers, prepared)
    return [verdict.hallucinated for verdict in verdicts]


def prepare_labeller(labeller: str | UserLabeller, config: LabelConfig | None = None) -> Labeller:
    """Build the labeller that a name or a user's function stands for. No weights are loaded yet."""
    config = config or LabelConfig()
    if callable(labeller):
        return AnswerLabeller.of_function(partial(_judge_by_function, labeller), config)
    if not isinstance(labeller, str) or labeller not in LABELLERS:
        raise ConfigError(f"There is no labeller {labeller!r}; choose one of {listed(LABELLERS)}.")
    return LABELLERS[labeller].load(config)


def apply_labeller(answers: Sequence[AnswerToLabel], labeller: AnswerLabeller) -> list[Verdict]:
    """Return a verdict for each answer.

    The shared rules settle the rows that no labeller could judge. The labeller gets the rest in one
    batch.
    """
    screened = [_screen(answer) for answer in answers]
    verdicts = iter(labeller.label([row for row in screened if isinstance(row, AnswerToLabel)]))
    return [next(verdicts) if isinstance(row, AnswerToLabel) else row for row in screened]


def _screen(answer: AnswerToLabel) -> AnswerToLabel | Verdict:
    """Return the answer as a labeller should see it, or its verdict if that is already known."""
    response = after_thinking(answer.response)
    if response is None:
        return Verdict(hallucinated=None)
    references = tuple(reference for reference in answer.references if reference.strip())
    final = AnswerToLabel(answer.question, response, references)
    if abstains(final):
        return Verdict(hallucinated=None, abstained=True)
    return final if references else Verdict(hallucinated=None)


def _judge_by_function(function: UserLabeller, answer: AnswerToLabel) -> Verdict:
    result = plain(function(answer.question, answer.response, answer.references))
    if result is not None and not isinstance(result, bool):
        raise DataError(
            f"The labeller {getattr(function, '__name__', function)} must return True "
            f"(hallucinated), False or None, but returned {result!r:.80} for the question "
            f"{answer.question[:80]!r}."
        )
    return Verdict(hallucinated=result)


def answers_from_columns(
    questions: Iterable[object], responses: Iterable[object], references: Iterable[object]
) -> list[AnswerToLabel]:
    """Check the three columns that a caller passes, and combine them row by row."""
    columns = (
        _column("questions", questions),
        _column("responses", responses),
        _column("references", references),
    )
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise DataError(
            "questions, responses and references need one entry per row each, "
            f"but have {lengths[0]}, {lengths[1]} and {lengths[2]}."
        )
    return [
        AnswerToLabel(
            _text(f"questions[{row}]", question),
            _text(f"responses[{row}]", response),
            _references(f"references[{row}]", accepted),
        )
        for row, (question, response, accepted) in enumerate(zip(*columns, strict=True))
    ]


def _column(name: str, values: Iterable[object]) -> list[object]:
    values = plain(values)
    # A set has no order to line up with the other columns.
    if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
        raise DataError(
            f"{name} must be a list with one entry per row, but is of type "
            f"{type(values).__name__}; put a single row in a list too."
        )
    return list(values)


def _text(where: str, value: object) -> str:
    if not isinstance(value, str):
        raise DataError(f"{where} must be a string, but is {value!r:.80}; convert or drop the row.")
    return value


def _references(where: str, value: object) -> tuple[str, ...]:
    # In a file, an object can hold answers in fields of the usual names. A caller passes values.
    with suppress(CellError):
        if not isinstance(value, Mapping):
            return tuple(filter(None, as_references(value, boolean_synonyms=True)))
    raise DataError(
        f"{where} must be a string, a number, a boolean, None or a list of these, "
        f"but holds {plain(value)!r:.80}."
    )

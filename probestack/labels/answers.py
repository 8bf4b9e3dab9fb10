"""Label answers that are given as text, applying the rules that all labellers share."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import tee

from probestack.config.base import require_optional_texts
from probestack.config.labels import LabelConfig
from probestack.data.cells import plain, shown
from probestack.errors import ConfigError, DataError, listed
from probestack.final_answer import after_thinking
from probestack.labels.abstention import abstains
from probestack.labels.arguments import answers_from_columns, described
from probestack.labels.base import (
    AnswerLabeller,
    AnswerToLabel,
    Labeller,
    StoreLabeller,
    Verdict,
)
from probestack.labels.registry import LABELLERS

UserLabeller = Callable[[str, str, tuple[str, ...]], bool | None]
"""A function `f(question, response, references)` that returns True if the response is
hallucinated, False if it is right, and None for no verdict."""

LabelBatches = Callable[[Iterable[Sequence[AnswerToLabel]]], Iterable[list[Verdict]]]
"""A function that maps batches of answers to their verdicts, in order."""

_MODEL_LIBRARIES = {"torch", "transformers"}


def label_answers(
    questions: Iterable[str],
    responses: Iterable[str],
    references: Iterable[object],
    labeller: str | UserLabeller = "match",
    *,
    choices: Iterable[object] | None = None,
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
        choices: For multiple choice, per row, the texts of the choices A, B, C and so on. A
            reference is then a choice's text or its letter.
        model: For `nli` and `judge`, the model that gives the verdicts.
        endpoint: For `judge`, the base URL of an OpenAI-compatible API that serves `model`.

    Returns:
        True for a hallucinated response, False for a right one, and None where there is no
        verdict: the row has no references, the model abstained, or it never reached an answer.
    """
    answers = answers_from_columns(questions, responses, references, choices)
    config = label_config(model, endpoint)
    prepared = prepare_labeller(labeller, config)
    if isinstance(prepared, StoreLabeller) or prepared.marks_spans:
        raise ConfigError(f"The labeller '{labeller}' needs a whole store; use `label_store`.")
    verdicts = apply_labeller(answers, prepared)
    prepared.review(verdict.raw for verdict in verdicts)
    return [verdict.hallucinated for verdict in verdicts]


def label_config(model: str | None, endpoint: str | None) -> LabelConfig:
    """Check the `model` and `endpoint` arguments of a public function, and make them settings."""
    require_optional_texts(model=model, endpoint=endpoint)
    return LabelConfig.parse({"labeller_model": model, "labeller_endpoint": endpoint})


def prepare_labeller(labeller: str | UserLabeller, config: LabelConfig | None = None) -> Labeller:
    """Build the labeller that a name or a user's function stands for. No weights are loaded yet."""
    config = config or LabelConfig()
    if isinstance(labeller, str):
        if labeller not in LABELLERS:
            raise ConfigError(
                f"There is no labeller {shown(labeller)}; choose one of {listed(LABELLERS)}."
            )
        return LABELLERS[labeller].load(config)
    if not _is_labelling_function(labeller):
        raise ConfigError(
            "`labeller` must be a labeller's name or a function of (question, response, "
            f"references), not this {type(labeller).__name__}; choose from "
            f"{listed(LABELLERS)}, and give a judge's hub id or folder as `model`."
        )
    return AnswerLabeller.of_function(partial(_judge_by_function, labeller), config)


def _is_labelling_function(labeller: object) -> bool:
    """Return whether an object can be called with a question, a response and references."""
    if not callable(labeller) or isinstance(labeller, type):
        return False
    libraries = {base.__module__.partition(".")[0] for base in type(labeller).__mro__}
    is_model = not libraries.isdisjoint(_MODEL_LIBRARIES)
    function = getattr(labeller, "forward", labeller) if is_model else labeller
    try:
        signature = inspect.signature(function, follow_wrapped=is_model)
        signature.bind("question", "response", "references")
    except ValueError:  # Some compiled functions have no signature.
        return not is_model
    except TypeError:
        return False
    # A loaded model, pipeline or tokenizer accepts three arguments too, but requires fewer.
    required = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    return not is_model or len(required) == 3


def apply_labeller(answers: Sequence[AnswerToLabel], labeller: AnswerLabeller) -> list[Verdict]:
    """Return a verdict for each answer.

    The shared rules settle the rows that no labeller could judge. The labeller gets the rest in one
    batch.
    """
    (verdicts,) = apply_in_batches([answers], partial(map, labeller.label))
    return verdicts


def apply_in_batches(
    batches: Iterable[Sequence[AnswerToLabel]], label_batches: LabelBatches, screen: bool = True
) -> Iterator[list[Verdict]]:
    """Yield each batch's verdicts, as `apply_labeller` gives them. The labeller may read ahead.

    Without `screen`, the shared rules settle no row.
    """
    screened, ahead = tee([_screen(a) if screen else a for a in answers] for answers in batches)
    unsettled = ([row for row in rows if isinstance(row, AnswerToLabel)] for rows in ahead)
    for rows, verdicts in zip(screened, map(iter, label_batches(unsettled)), strict=True):
        yield [next(verdicts) if isinstance(row, AnswerToLabel) else row for row in rows]


def _screen(answer: AnswerToLabel) -> AnswerToLabel | Verdict:
    """Return the answer as a labeller should see it, or its verdict if that is already known."""
    response = after_thinking(answer.response)
    if response is None:
        return Verdict(hallucinated=None)
    references = tuple(reference for reference in answer.references if reference.strip())
    final = replace(answer, response=response, references=references)
    if abstains(final):
        return Verdict(hallucinated=None, abstained=True)
    return final if references else Verdict(hallucinated=None)


def is_judged_as_written(answer: AnswerToLabel) -> bool:
    """Return whether the shared rules hand a labeller the whole response, and nothing more."""
    seen = _screen(answer)
    is_whole = isinstance(seen, AnswerToLabel) and seen.final == answer.response
    return is_whole and not answer.choices


def _judge_by_function(function: UserLabeller, answer: AnswerToLabel) -> Verdict:
    result = plain(function(answer.question, answer.response, answer.references))
    if result is not None and not isinstance(result, bool):
        raise DataError(
            f"The labeller {getattr(function, '__name__', function)} must return True "
            f"(hallucinated), False or None, but returned {described(result)} for the question "
            f"{answer.question[:80]!r}."
        )
    return Verdict(hallucinated=result)

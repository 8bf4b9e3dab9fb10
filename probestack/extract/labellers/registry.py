"""The table of labellers, and the rules that hold for all of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from importlib import import_module

from probestack.config.label import LabelConfig
from probestack.errors import ConfigError, DataError, listed
from probestack.extract.labellers.abstention import abstains
from probestack.extract.labellers.base import Answer, Prepared, Verdict, one_by_one
from probestack.extract.labellers.exact import judge_exact
from probestack.extract.labellers.match import judge_match
from probestack.extract.labellers.rouge import judge_rouge1, judge_rouge_l
from probestack.extract.labellers.rows import answers_from_columns, plain
from probestack.extract.labellers.thinking import after_thinking
from probestack.extract.labellers.yes_no import judge_yes_no

UserLabeller = Callable[[str, str, tuple[str, ...]], bool | None]
"""`f(question, response, references)`: True if hallucinated, None for no verdict."""

Preparation = Callable[[LabelConfig], Prepared]


def _rule(judge: Callable[[Answer], Verdict]) -> Preparation:
    def prepare(helper: LabelConfig) -> Prepared:
        if helper.labeller_model or helper.labeller_endpoint:
            raise ConfigError("Only the labellers nli and judge take a model or an endpoint.")
        return Prepared(one_by_one(judge))

    return prepare


def _on_demand(module: str) -> Preparation:
    """The `prepare` of a module whose imports the rules should not have to wait for."""
    return lambda helper: import_module(f".{module}", __package__).prepare(helper)


RULES = {
    "match": judge_match,
    "rouge1": judge_rouge1,
    "rougeL": judge_rouge_l,
    "exact": judge_exact,
    "yes_no": judge_yes_no,
}
LABELLERS: Mapping[str, Preparation] = {
    **{name: _rule(judge) for name, judge in RULES.items()},
    "nli": _on_demand("nli"),
    "judge": _on_demand("judge"),
}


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
    helper = LabelConfig.parse({"labeller_model": model, "labeller_endpoint": endpoint})
    verdicts = apply_labeller(answers, prepare_labeller(labeller, helper))
    return [verdict.hallucinated for verdict in verdicts]


def prepare_labeller(labeller: str | UserLabeller, helper: LabelConfig | None = None) -> Prepared:
    helper = helper or LabelConfig()
    if callable(labeller):
        return _rule(partial(_judge_by_function, labeller))(helper)
    if not isinstance(labeller, str) or labeller not in LABELLERS:
        raise ConfigError(f"There is no labeller {labeller!r}; choose one of {listed(LABELLERS)}.")
    return LABELLERS[labeller](helper)


def apply_labeller(answers: Sequence[Answer], labeller: Prepared) -> list[Verdict]:
    """Settle the rows that no labeller could judge, and hand it the rest in one batch."""
    screened = [_screen(answer) for answer in answers]
    verdicts = iter(labeller.label([row for row in screened if isinstance(row, Answer)]))
    return [next(verdicts) if isinstance(row, Answer) else row for row in screened]


def _screen(answer: Answer) -> Answer | Verdict:
    """The answer as a labeller should see it, or its verdict if that is already known."""
    response = after_thinking(answer.response)
    if response is None:
        return Verdict(hallucinated=None)
    references = tuple(reference for reference in answer.references if reference.strip())
    final = Answer(answer.question, response, references)
    if abstains(final):
        return Verdict(hallucinated=None, abstained=True)
    return final if references else Verdict(hallucinated=None)


def _judge_by_function(function: UserLabeller, answer: Answer) -> Verdict:
    result = plain(function(answer.question, answer.response, answer.references))
    if result is not None and not isinstance(result, bool):
        raise DataError(
            f"The labeller {getattr(function, '__name__', function)} must return True "
            f"(hallucinated), False or None, but returned {result!r:.80} for the question "
            f"{answer.question[:80]!r}."
        )
    return Verdict(hallucinated=result)

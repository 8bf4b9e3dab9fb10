"""The table of labellers, and the rules that hold for all of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from probestack.errors import ConfigError, DataError, listed
from probestack.extract.labellers.abstention import abstains
from probestack.extract.labellers.base import Answer, Labeller, Verdict, one_by_one
from probestack.extract.labellers.exact import judge_exact
from probestack.extract.labellers.match import judge_match
from probestack.extract.labellers.rouge import judge_rouge1, judge_rouge_l
from probestack.extract.labellers.rows import answers_from_columns, plain
from probestack.extract.labellers.yes_no import judge_yes_no

UserLabeller = Callable[[str, str, tuple[str, ...]], bool | None]
"""`f(question, response, references)`: True if hallucinated, None for no verdict."""

LABELLERS: Mapping[str, Labeller] = {
    "match": one_by_one(judge_match),
    "rouge1": one_by_one(judge_rouge1),
    "rougeL": one_by_one(judge_rouge_l),
    "exact": one_by_one(judge_exact),
    "yes_no": one_by_one(judge_yes_no),
}


def label_answers(
    questions: Iterable[str],
    responses: Iterable[str],
    references: Iterable[object],
    labeller: str | UserLabeller = "match",
) -> list[bool | None]:
    """Say for each response whether it is hallucinated.

    Args:
        questions: One question per row.
        responses: One response per row.
        references: Per row, what counts as right: a string, a number, a boolean, None, or a
            list of these.
        labeller: A labeller's name, or a function `f(question, response, references)` that
            returns True (hallucinated), False or None.

    Returns:
        True for a hallucinated response, False for a right one, and None where there is no
        verdict: the row has no references, the model abstained, or it never reached an answer.
    """
    answers = answers_from_columns(questions, responses, references)
    return [verdict.hallucinated for verdict in judge_answers(answers, labeller)]


def find_labeller(name: str) -> Labeller:
    if not isinstance(name, str) or name not in LABELLERS:
        raise ConfigError(f"There is no labeller {name!r}; choose one of {listed(LABELLERS)}.")
    return LABELLERS[name]


def judge_answers(answers: Sequence[Answer], labeller: str | UserLabeller) -> list[Verdict]:
    """Settle the rows that no labeller could judge, and hand it the rest in one batch."""
    if callable(labeller):
        label = one_by_one(partial(_judge_by_function, labeller))
    else:
        label = find_labeller(labeller)
    screened = [_screen(answer) for answer in answers]
    verdicts = iter(label([row for row in screened if isinstance(row, Answer)]))
    return [next(verdicts) if isinstance(row, Answer) else row for row in screened]


def _screen(answer: Answer) -> Answer | Verdict:
    """The answer as a labeller should see it, or its verdict if that is already known."""
    response = _after_thinking(answer.response)
    if response is None:
        return Verdict(hallucinated=None)
    references = tuple(reference for reference in answer.references if reference.strip())
    final = Answer(answer.question, response, references)
    if abstains(final):
        return Verdict(hallucinated=None, abstained=True)
    return final if references else Verdict(hallucinated=None)


def _after_thinking(response: str) -> str | None:
    # Some chat templates put the opening tag in the prompt, so only the closing one is needed.
    _, closed, rest = response.rpartition("</think>")
    if "<think>" in rest:
        return None
    return rest.strip() if closed else response


def _judge_by_function(function: UserLabeller, answer: Answer) -> Verdict:
    result = plain(function(answer.question, answer.response, answer.references))
    if result is not None and not isinstance(result, bool):
        raise DataError(
            f"The labeller {getattr(function, '__name__', function)} must return True "
            f"(hallucinated), False or None, but returned {result!r:.80} for the question "
            f"{answer.question[:80]!r}."
        )
    return Verdict(hallucinated=result)

"""Define the `math` labeller, for which a solution is right if its result equals a reference."""

from dataclasses import replace
from functools import partial

from probestack.config.labels import LabelConfig
from probestack.labels.base import AnswerLabeller, AnswerToLabel, Verdict, report_unjudged
from probestack.labels.match import judge_match
from probestack.labels.maths.expressions import (
    concluding_expression,
    plain_number,
    reference_expression,
    stated_expression,
)
from probestack.labels.maths.verifier import MathVerifier

LONGEST_EXPRESSION = 1000

_CUT_OFF = "(no final answer)"
_TOO_HARD = "(too costly to compare)"
_REASONS = {
    _CUT_OFF: "break off before a final answer; --max-new-tokens sets their length",
    _TOO_HARD: "could not be compared with the reference within the limits on time and memory",
}
_VERIFIER = MathVerifier()


def prepare(config: LabelConfig) -> AnswerLabeller:
    """Call a solution right if its final expression equals a reference."""
    labeller = AnswerLabeller.of_function(judge_math, config)
    return replace(labeller, review=partial(report_unjudged, _REASONS))


def judge_math(answer: AnswerToLabel) -> Verdict:
    if answer.never_concludes:
        # Its last number is a step of the working, and says nothing of where that was heading.
        return Verdict(hallucinated=None, raw=_CUT_OFF)
    expected = {reference: reference_expression(reference) for reference in answer.references}
    in_words = tuple(reference for reference, value in expected.items() if value is None)
    if in_words and not (verdict := judge_match(replace(answer, references=in_words))).hallucinated:
        return verdict
    said = stated_expression(answer.reply) or concluding_expression(answer.final, answer.question)
    if said is None:
        return Verdict(hallucinated=True)
    outcomes = set()
    for value in filter(None, expected.values()):
        outcomes.add(equal := _equal(value, said))
        if equal:
            return Verdict(hallucinated=False, raw=said)
    return Verdict(None, raw=_TOO_HARD) if None in outcomes else Verdict(True, raw=said)


def _equal(reference: str, said: str) -> bool | None:
    expected, given = plain_number(reference), plain_number(said)
    if expected is not None and given is not None:
        return expected == given
    if reference == said:
        return True
    if max(len(reference), len(said)) > LONGEST_EXPRESSION:
        return None
    # LaTeX would read "4e6" as a product, and "1,000" as a list.
    reference, said = (
        text if value is None else f"{value:f}"
        for text, value in ((reference, expected), (said, given))
    )
    return _VERIFIER.equal(reference, said)

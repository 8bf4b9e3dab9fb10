"""Build the searchable list of test rows, with what each task needs to be understood."""

from collections.abc import Iterator, Mapping, Sequence
from math import exp
from typing import Any

import numpy as np
import polars as pl

from probestack.evaluate.held_out import RunUnderTest
from probestack.evaluate.report.blocks import SearchableRows
from probestack.evaluate.targets.measures import choose_methods, predicted_against_true
from probestack.evaluate.targets.predictions import TargetTest
from probestack.final_answer import after_thinking, final_answer_span, thinking_end
from probestack.formats import probability_text
from probestack.models.turns import LETTERS
from probestack.store import schema
from probestack.store.labels import find_label_set
from probestack.store.snapshot import Snapshot

_MAX_ROWS = 5000
_MAX_REFERENCES = 5
_MAX_TEXT_LENGTH = 4000
_MAX_CONTEXT_LENGTH = 2000
# These labellers keep the letter or the expression that they read as their verdict's `raw`.
_READERS = {"multiple_choice": "choice", "math": "math"}
_TOKEN_NOTE = "The stronger a token's colour, the less probable the model found it."
_AS_STORED = {"": "In the store's order"}
_SWITCHES = {"numbered": "Show token probabilities"}

Piece = tuple[str, float | None]
"""Some text of an answer, with its probability if it is one token."""


def answer_list(tested: RunUnderTest, method: str) -> SearchableRows:
    """List the test answers, each with its label and the method's verdict."""
    rule, held_out = tested.rules[method], tested.held_out
    scores = rule.scores(held_out.values)
    outcomes = [
        {
            "truth": ["hallucinated", "bad"] if wrong else ["right", "good"],
            "outcome": [f"{p:.3f} flagged", "bad"] if flagged else [f"{p:.3f} trusted", "good"],
            "kinds": [
                "hallucinated" if wrong else "right",
                *["missed" if wrong else "alarm"] * (wrong != flagged),
            ],
        }
        for wrong, flagged, p in zip(
            held_out.labels.tolist(),
            (scores >= rule.threshold).tolist(),
            rule.probabilities(scores),
            strict=True,
        )
    ]
    rows = _rows(held_out.snapshot, held_out.samples(), outcomes, rule.ranking(held_out.values))
    filters = {
        "missed": "Hallucinated, not flagged",
        "alarm": "Right, but flagged",
        "hallucinated": "Hallucinated",
        "right": "Right",
    }
    threshold = probability_text(rule.probability_threshold)
    cut = f", and an answer is flagged at {threshold} or more" if rule.rises else ""
    note = f"'{method}' gives the probability of hallucination{cut}. {_note(len(outcomes))}"
    headings = "Question", "Answer", "References", "Label", method
    orders = _AS_STORED | {"-rank": "Most suspect first", "rank": "Most trusted first"}
    return SearchableRows(
        "answers", "Test answers", note, headings, rows, filters, orders, _SWITCHES
    )


def target_list(test: TargetTest) -> SearchableRows:
    """List the test rows, each with its target and what the main method predicts."""
    method, index = next(iter(choose_methods(test).items()))
    pairs = predicted_against_true(test)
    true, predicted = pairs["target"].to_numpy(), pairs["predicted"].to_numpy()
    if test.target.type == "number":
        errors, filters = np.abs(predicted - true), {"high": "Too high", "low": "Too low"}
        outcomes = [
            {"truth": [f"{t:.6g}"], "outcome": [f"{p:.6g}"], "kinds": ["high" if p > t else "low"]}
            for t, p in zip(true, predicted, strict=True)
        ]
    else:
        errors, filters = (true != predicted) * 1.0, {"bad": "Wrong", "good": "Right"}
        if test.target.type == "binary":
            errors += np.abs(test.scores[index] - test.labels)
        outcomes = [
            {"truth": [t], "outcome": [p if p == t else f"{p} (wrong)", tone], "kinds": [tone]}
            for t, p, tone in zip(
                true, predicted, np.where(errors < 1, "good", "bad").tolist(), strict=True
            )
        ]
    rows = _rows(test.snapshot, test.samples(), outcomes, errors)
    headings = "Question", "Answer", "References", f"True {test.target.name}", method
    note = f"'{method}' gives the prediction. {_note(len(outcomes))}"
    orders = _AS_STORED | {"-rank": "Largest errors first", "rank": "Smallest errors first"}
    return SearchableRows("answers", "Test rows", note, headings, rows, filters, orders, _SWITCHES)


def _note(n_rows: int) -> str:
    cut = f" These are the first {_MAX_ROWS:,} of {n_rows:,}." if n_rows > _MAX_ROWS else ""
    return _TOKEN_NOTE + cut


def _rows(
    snapshot: Snapshot,
    samples: pl.DataFrame,
    outcomes: Sequence[Mapping[str, Any]],
    ranking: np.ndarray,
) -> list[dict[str, Any]]:
    shown = _with_what_was_read(snapshot, samples.head(_MAX_ROWS)).iter_rows(named=True)
    return [
        {**_as_asked(sample), **_as_answered(sample), **outcome, "rank": rank}
        for sample, outcome, rank in zip(
            shown, outcomes, pl.Series(ranking).rank("dense"), strict=False
        )
    ]


def _with_what_was_read(snapshot: Snapshot, samples: pl.DataFrame) -> pl.DataFrame:
    """Add `read`: the letter or the final expression that the task's own labeller found."""
    name = _READERS.get(snapshot.manifest.recipe.prompt.task)
    labels = find_label_set(snapshot.files, name) if name else None
    if labels is None or labels.labeller["name"] != name:
        return samples.with_columns(read=None)
    read = labels.table.select(*schema.ANSWER_KEY, read="raw")
    return samples.join(read, schema.ANSWER_KEY, "left", maintain_order="left")


def _as_asked(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Return the question with its earlier turns, context and choices, where it has any."""
    references, choices = sample["references"], sample.get("choices") or []
    probabilities = sample.get("choice_probabilities") or [None] * len(choices)
    more = len(references) - _MAX_REFERENCES
    further = {
        "turns": [[t["role"], _cut(t["content"])] for t in (sample.get("messages") or [])[:-1]],
        "context": _cut(sample["context"] or "", _MAX_CONTEXT_LENGTH),
        "choices": [
            {
                "text": f"{letter}. {_cut(text)}",
                "probability": probability and round(probability, 3),
                "marks": ["picked"] * (sample["read"] == letter) + ["right"] * (text in references),
            }
            for letter, text, probability in zip(LETTERS, choices, probabilities, strict=False)
        ],
    }
    return {
        "question": _cut(sample["question"]),
        "references": _cut("; ".join([*references[:_MAX_REFERENCES], *["…"] * (more > 0)])),
        **{name: value for name, value in further.items() if value},
    }


def _as_answered(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Return the reply as pieces, with its thinking and its final answer, where it has any."""
    response, logprobs = sample["response"].strip(), sample["token_logprobs"]
    # A store may lack the tokens' text.
    texts = sample["response_tokens"] or ["\u2003"] * len(logprobs)
    tokens: list[Piece] = [(t, round(exp(p), 3)) for t, p in zip(texts, logprobs, strict=True)]
    # Single tokens cannot spell a character that takes several, nor show a cut at a stop string.
    spelt = "".join(texts)
    is_spelt = spelt.strip() == response
    pieces = tokens if is_spelt else [(response, None)]
    first = len(spelt) - len(spelt.lstrip()) if is_spelt else 0
    thought = len(response) if after_thinking(response) is None else thinking_end(response) or 0
    reply = len(response) - len(response[thought:].lstrip())
    span = final_answer_span(response)
    final = (not sample.get("choices") and sample["read"]) or (span and response[slice(*span)])
    further = {
        "thinking": list(_between(pieces, first, first + thought)),
        "tokens": [] if is_spelt else list(_between(tokens, 0, len(spelt))),
        "final": _cut(final) if final and final != response[reply:] else None,
    }
    return {
        "reply": list(_between(pieces, first + reply, first + len(response))),
        **{name: value for name, value in further.items() if value},
    }


def _between(pieces: Sequence[Piece], start: int, end: int) -> Iterator[Piece]:
    """Yield the parts of the pieces between two offsets into their text, up to the limit."""
    offset, stop = 0, min(end, start + _MAX_TEXT_LENGTH)
    for text, probability in pieces:
        if part := text[max(0, start - offset) : max(0, stop - offset)]:
            yield part, probability
        offset += len(text)
    if stop < end:
        yield "…", None


def _cut(text: str, length: int = _MAX_TEXT_LENGTH) -> str:
    return text if len(text) <= length else f"{text[:length]}…"

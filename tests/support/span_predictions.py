"""Make up long answers with true spans, and a noisy detector's predictions for them."""

import random

import polars as pl

from probestack.store import schema
from probestack.store.span_runs import SPAN_RATINGS

_WORDS = [
    f"{first}{second}" for first in ("ka", "lo", "mi", "👩‍🔬", "𠮷", "é") for second in "abcdefgh"
]
_RATES = {"careful": 0.15, "middling": 0.4, "careless": 0.7}
_TYPES = {
    "spans": schema.SPANS,
    "token_ranges": pl.List(pl.Array(pl.Int32, 2)),
    "token_logprobs": pl.List(pl.Float32),
    **SPAN_RATINGS,
}


def characters(spans):
    return {place for span in spans for place in range(span["start"], span["end"])}


def made_up_predictions(n_sources, seed=0):
    """Three writers answer each source. A third of the sources are for validation."""
    draw, rows = random.Random(seed), []
    for number in range(n_sources):
        source, lean = draw.sample(_WORDS, 30), draw.gauss(0, 0.08)
        about = {"group": f"s{number}", "question": "Summarise.", "context": " ".join(source)}
        about["split"] = "test" if number % 3 else "validation"
        for writer, rate in _RATES.items():
            answer = _answer(draw, source, draw.random() < rate, lean)
            rows.append({"id": f"{number}-{writer}", "writer": writer} | about | answer)
    return pl.DataFrame(rows, schema_overrides=_TYPES)


def _answer(draw, source, has_span, lean):
    n_words = draw.randint(8, 30)
    first = draw.randrange(n_words - 5)
    wrong = range(first, first + draw.randint(2, 5) * has_span)
    response, ranges, scores = "", [], []
    for place in range(n_words):
        word = draw.choice(_WORDS if place in wrong or draw.random() < 0.2 else source)
        ranges.append([len(response), len(response) + len(word) + 1])
        response += f" {word}"
        scores.append(min(1.0, max(0.0, draw.gauss(0.2 + 0.4 * (place in wrong) + lean, 0.14))))
    found = [
        {"start": start + 1, "end": end, "probability": score}
        for (start, end), score in zip(ranges, scores, strict=True)
        if score > 0.5
    ]
    # A true span may begin and end inside a token.
    spans = [{"start": ranges[first][0] + 2, "end": ranges[wrong[-1]][1] - 1}] if wrong else []
    return {
        "response": response,
        "token_ranges": ranges,
        "token_logprobs": [-draw.expovariate(1) for _ in ranges],
        "spans": spans,
        "token_probabilities": scores,
        "found": found,
        "probability": max(scores),
        "flagged": max(scores) > 0.6,
    }

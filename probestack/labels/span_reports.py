"""Turn quotes into a verdict, and report the quotes that could not be placed."""

import json
from collections.abc import Iterable
from contextlib import suppress

from probestack.api_client import encodable
from probestack.data.cells import shown
from probestack.data.quotes import Marking
from probestack.labels.base import Verdict
from probestack.progress import note


def span_verdict(marking: Marking, reply: str | None = None) -> Verdict:
    """Make a verdict whose `raw` is JSON, with a judge's reply and the quotes to look at."""
    fields = {"reply": reply, "not_found": marking.not_found, "repeated": marking.repeated}
    filled: dict[str, object] = {name: value for name, value in fields.items() if value}
    if marking.not_found and marking.spans is None:
        filled["unlabelled"] = "no quote was found"
    raw = encodable(json.dumps(filled, ensure_ascii=False)) if filled else None
    hallucinated = None if marking.spans is None else bool(marking.spans)
    return Verdict(hallucinated, raw=raw, spans=marking.spans)


def quote_records(raws: Iterable[str | None]) -> list[dict[str, list[str]]]:
    """Read back what `span_verdict` wrote, passing over any other `raw`."""
    records = []
    for raw in filter(None, raws):
        with suppress(ValueError):
            records.append(json.loads(raw))
    return records


def report_lost_quotes(records: Iterable[dict[str, list[str]]]) -> None:
    """Count the quotes that are not in their answers, and the answers left without a verdict."""
    if not (affected := [each for each in records if "not_found" in each]):
        return
    quotes = [quote for each in affected for quote in each["not_found"]]
    n_unlabelled = sum("unlabelled" in each for each in affected)
    note(
        f"Quotes that are not in their answer: {len(quotes):,}, such as {shown(quotes[0])}. They "
        "mark nothing, and the column `raw` of the table `labels` lists them. Answers that have "
        f"no verdict, because none of their quotes was found: {n_unlabelled:,}."
    )

"""Recognise the layouts of long answers with their sources and spans, and read the sources."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from probestack.config.data import ReadOptions
from probestack.data import names
from probestack.data.cells import (
    TOO_DEEP,
    CellError,
    as_passage,
    as_single_text,
    as_text,
    field_of,
    name_key,
)
from probestack.data.conversations import is_conversation
from probestack.data.guessing import Guesser
from probestack.data.layouts import guess_messages, holds_text
from probestack.data.nesting import is_list_of_objects, unpacked
from probestack.data.references import parse_literal
from probestack.data.spans import find_spans_column, holds_spans
from probestack.data.table import InputTable, Roles, column_name

SENTENCE_CHARACTERS = 100
"""Given answers that rest on a source are long answers from this median length on."""

_SAMPLE_ROWS = 50
_QUESTION_FIELDS = ("question", "query")
_PASSAGE_FIELDS = ("passages", "passage", "contexts", "context", "documents")
_SHARE_OF_SOURCE_IN_PROMPT = 0.8


def with_a_row_a_response(
    table: InputTable, options: ReadOptions
) -> tuple[InputTable, ReadOptions]:
    """Unpack a list of responses to one source. The options may name its fields by their paths."""
    column = next((name for name in table.columns if _lists_responses(table, name, options)), None)
    if column is None:
        return table, options
    inner = {
        key: value.removeprefix(f"{column}.")
        for key, value in options.model_dump(include=set(ReadOptions.model_fields)).items()
        if key.endswith("_column") and value
    }
    ids = names.flat(names.RELEASE_1_NAMES["id"])
    return unpacked(table, column, ids), options.model_copy(update=inner)


def _lists_responses(table: InputTable, column: str, options: ReadOptions) -> bool:
    first = table.first_filled(column)
    if not is_list_of_objects(first) or is_conversation(first) or options.response_column == "":
        return False
    if (options.response_column or "").startswith(f"{column}.") and options.spans_column:
        return True
    keys = {name_key(str(name)): name for name in first[0]}
    # Passages, choices and spans have a `text` too.
    if keys.keys().isdisjoint(names.flat(names.LABELLED_RESPONSES) - {"text"}):
        return False
    named = name_key((options.spans_column or "").removeprefix(f"{column}."))
    outer = set(map(name_key, table.columns))
    return (
        not keys.keys().isdisjoint({named, *names.flat(names.SPANS)})
        or any(
            holds_spans(key, [first[0][keys[key]]])
            for key in keys.keys() & names.flat(names.SPANS_OR_OTHERS)
        )
        or (
            name_key(column) in ("responses", "summaries", "outputs", "generations")
            and not outer.isdisjoint(names.flat(names.SOURCES))
        )
    )


def guess_long_form(guesser: Guesser, *, is_asked_for: bool) -> bool:
    """Give roles to the columns of a table of long answers, and return whether it is one."""
    trial = replace(guesser, roles=dict(guesser.roles))
    roles = trial.roles
    guess_messages(trial)
    if trial.is_open("spans") and _may_have_responses(trial) and (path := find_spans_column(trial)):
        roles["spans"] = path
    has_verdicts = "spans" in roles or bool(trial.options.label_means)
    if not (is_asked_for or "spans" in roles or _has_long_answers(trial, has_verdicts)):
        return False
    trial.guess("response", _response_names(trial, has_verdicts))
    trial.guess("context", names.RELEASE_1_NAMES["context"])
    holds_sources = partial(_holds_sources, trial.table)
    trial.guess("context", names.SOURCES, fits=holds_sources)
    if "messages" in roles:
        trial.guess("question", names.QUESTIONS[:1])
    else:
        trial.guess("question", names.REQUESTS, fits=partial(_is_request, trial))
        trial.guess("question", names.QUESTIONS, parents=list(trial.free()))
    near = trial.near_question()
    trial.guess("context", names.SOURCES, near[1:], holds_sources)
    trial.guess("references", names.REFERENCES, near)
    guesser.roles.update(roles)
    return True


def _response_names(guesser: Guesser, has_verdicts: bool) -> names.NameGroups:
    """Without verdicts, a column such as `answer` or `summary` may hold the right answers."""
    is_certain = has_verdicts and "messages" not in guesser.roles
    return names.LABELLED_RESPONSES if is_certain else names.RESPONSES


def _may_have_responses(guesser: Guesser) -> bool:
    if guesser.roles.keys() & {"response", "messages"}:
        return True
    keys = guesser.free().values()
    return guesser.is_open("response") and not names.flat(names.LABELLED_RESPONSES).isdisjoint(keys)


def _has_long_answers(guesser: Guesser, has_verdicts: bool) -> bool:
    """Return whether long given answers stand beside sources, with no right answers or choices."""
    table, roles, free = guesser.table, guesser.roles, guesser.free()
    usual = (
        names.flat(_response_names(guesser, has_verdicts)) if guesser.is_open("response") else ()
    )
    path = roles.get("response") or next((each for each in free if free[each] in usual), None)
    others = {key for column, key in free.items() if column != path}
    if path is None or roles.keys() & {"references", "choices"}:
        return False
    if not others.isdisjoint(names.flat([*names.REFERENCES, *names.CHOICES])):
        return False
    sources = (column for column, key in free.items() if key in names.flat(names.SOURCES))
    sample = table.cells(path)[:_SAMPLE_ROWS]
    length = median(len(cell) if isinstance(cell, str) else 0 for cell in sample)
    return length >= SENTENCE_CHARACTERS and (
        "context" in roles or any(_holds_sources(table, column) for column in sources)
    )


def _holds_sources(table: InputTable, path: str) -> bool:
    """Return whether a column holds sources, and not their names or addresses."""
    return _holds_objects(_parsed(table.first_filled(path))) or holds_text(table, path)


def _is_request(guesser: Guesser, path: str) -> bool:
    """Return whether a column holds questions, and not whole prompts that repeat the source."""
    table, context = guesser.table, guesser.roles.get("context")
    if isinstance(table.first_filled(path), dict):
        return False
    if context is None or name_key(path) not in names.WHOLE_PROMPTS:
        return True
    pairs = zip(table.cells(path)[:_SAMPLE_ROWS], table.cells(context), strict=False)
    repeats = [_holds_words_of(prompt, source) for prompt, source in pairs if prompt and source]
    return 2 * sum(repeats) <= len(repeats)


def _holds_words_of(prompt: Any, source: Any) -> bool:
    with suppress(CellError):
        texts = as_single_text(prompt), read_source(source)[1]
        in_prompt, words = (set(re.findall(r"\w+", text or "")) for text in texts)
        return len(words & in_prompt) >= _SHARE_OF_SOURCE_IN_PROMPT * len(words)
    return False


def with_sources_as_text(
    table: InputTable, roles: Roles, options: ReadOptions
) -> tuple[InputTable, Roles]:
    """Write each source as text. A question inside one serves a table without a column of them."""
    if "context" not in roles:
        return table, roles
    name = column_name(roles["context"])
    questions, texts = zip(*table.convert(name, read_source), strict=True)
    columns: dict[str, Any] = {name: texts}
    if any(questions) and "question" not in roles and options.question_column is None:
        roles = {**roles, "question": f"{name}.question"}
        columns[f"{name}.question"] = questions
    return replace(table, columns={**table.columns, **columns}), roles


def read_source(cell: Any) -> tuple[str | None, str | None]:
    """Return the question that a source holds, if any, and the source as text.

    An object of a question and its passages becomes plain text, and any other object JSON.
    """
    value = _parsed(cell)
    if not _holds_objects(value):
        return None, as_passage(value)
    if isinstance(value, dict) and sum(each is not None for each in value.values()) == 2:
        question, passages = field_of(value, _QUESTION_FIELDS), field_of(value, _PASSAGE_FIELDS)
        if isinstance(question, str) and passages is not None:
            text = _as_json(passages) if _holds_objects(passages) else as_passage(passages)
            return as_text(question), as_passage([question, text])
    return None, _as_json(value)


def _holds_objects(value: Any) -> bool:
    return isinstance(value, dict) or is_list_of_objects(value)


def _parsed(cell: Any) -> Any:
    """Return the object or the list of passages that a text spells out, or else the cell."""
    if isinstance(cell, str) and re.match(r"""\s*+(\[\s*+)?(\{\s*+|\[\s*+)["']""", cell):
        with suppress(CellError):
            value = parse_literal(as_text(cell) or "")
            return value if isinstance(value, list | dict) else cell
    return cell


def _as_json(value: Any) -> str | None:
    try:
        return as_text(json.dumps(value, ensure_ascii=False, default=str)) if value else None
    except RecursionError:
        raise CellError(TOO_DEEP) from None
    except TypeError as error:
        raise CellError(f"the source cannot be written as JSON ({error}); correct it") from None

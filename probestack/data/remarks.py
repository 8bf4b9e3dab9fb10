"""Tell the user about columns that are left out of the prompt, and about doubtful references."""

import re
from collections.abc import Iterator
from statistics import median

import polars as pl

from probestack.data import names
from probestack.data.conversations import is_conversation
from probestack.data.guessing import Guesser, configured_column, flag
from probestack.data.table import column_name, columns_of
from probestack.errors import listed

_SAMPLE_ROWS = 50
_PASSAGE_CHARACTERS = 300
_LIKE_CHOICES = re.compile(
    r"(choices|options|candidates|alternatives|distractors)$"
    r"|^(choice|option|alternative|candidate|distractor)(\d\d?|[a-j])?(text)?$"
)
_LIKE_CONTEXT = re.compile(r"(context|passage|paragraph|document)s?(text)?\d*$")
_LIKE_SPANS = re.compile("span|quote|unsupported|hallucinat|annotation|^labels$|^start(char)?$")
_ABOUT_THE_ANSWER = re.compile("ans|exp|rationale|solution|reason|resp|output|cot|completion")


def unused_column_remarks(guesser: Guesser) -> Iterator[str]:
    """Name the columns that look like choices, a context or a conversation, but have no role."""
    table, roles = guesser.table, guesser.roles
    free = {path: key for top in guesser.near_question() for path, key in guesser.free(top).items()}
    # An object is in use if one of its fields is.
    in_use = {table.column_at(column) for path in roles.values() for column in columns_of(path)}
    free = {
        path: key
        for path, key in free.items()
        if path not in in_use and table.first_filled(path) is not None
    }
    stems = (*names.CHOICE_STEMS, *names.ANSWER_STEMS, *names.DISTRACTOR_STEMS)
    choices = [path for path, key in free.items() if _is_like_choices(key)]
    if series := guesser.series(stems):
        choices = [*(path for path in choices if path not in series), column_name(series)]
    elif isinstance(roles.get("choices"), tuple):
        choices += [path for path, key in free.items() if key in tuple("cdefgh")]
    if "reference_index" in roles and "choices" not in roles:
        choices.append(column_name(roles["references"]))
    turns = [path for path in free if is_conversation(table.first_filled(path))]
    contexts = [
        path
        for path, key in free.items()
        if path not in (*turns, *choices)
        and (_is_like_context(key) or ("context" not in roles and _is_long(guesser, path, key)))
    ]
    for role, kind, paths in [
        ("choices", "choices", choices),
        ("context", "a context", contexts),
        ("messages", "a conversation", turns),
    ]:
        if paths and configured_column(guesser.options, role) is None:
            quoted = listed(f"'{path}'" for path in paths)
            yield f"{quoted} may hold {kind}, which the model sees only if {flag(role)} names it"


def _is_like_choices(key: str) -> bool:
    return any(key in group for group in names.CHOICES) or bool(_LIKE_CHOICES.search(key))


def _is_like_context(key: str) -> bool:
    groups = [*names.CONTEXTS, names.LIKE_CONTEXTS]
    return any(key in group for group in groups) or bool(_LIKE_CONTEXT.search(key))


def _is_long(guesser: Guesser, path: str, key: str) -> bool:
    if not isinstance(guesser.table.first_filled(path), str):
        return False
    cells = guesser.table.cells(path)[:_SAMPLE_ROWS]
    length = median(len(cell) if isinstance(cell, str) else 0 for cell in cells)
    return length >= _PASSAGE_CHARACTERS and not _ABOUT_THE_ANSWER.search(key)


def _unused_verdicts(guesser: Guesser) -> str | None:
    """Return a column with the name of a verdict, if there are no given answers for it to judge."""
    if guesser.roles.keys() & {"response", "label", "choices"} or not guesser.is_open("label"):
        return None
    (usual,) = names.RELEASE_1_NAMES["label"]
    return next((path for path, key in guesser.free().items() if key in usual), None)


def reference_remarks(guesser: Guesser, rows: pl.DataFrame) -> Iterator[str]:
    """Remark on references that are missing, are letters, or seem to hold several answers each."""
    table, roles = guesser.table, guesser.roles
    counts = rows["references"].list.len()
    if "references" not in roles and not counts.sum():
        yield (
            f"no references among the columns {listed(table.columns)}, so answers stay "
            "unlabelled unless --references-column names them"
        )
        return
    if missing := (counts == 0).arg_true().to_list():
        yield f"{len(missing):,} without references ({table.places(missing)})"
    if verdicts := _unused_verdicts(guesser):
        yield (
            f"'{verdicts}' may say which of the references are wrong; if so, they are given "
            "answers, so name the two columns with --response-column and --label-column"
        )
    if "choices" in roles or rows["solution"].count() or (counts > 1).any():
        return
    texts = rows["references"].list.first().str.replace(r"(?i)^#?n/a$", "")
    if texts.count() and texts.str.contains(r"^\(?[A-J]\)?$").all() and guesser.is_open("choices"):
        yield (
            "every reference is a letter; unless the questions list their choices, name those "
            "with --choices-column"
        )
    for separator in ";|/" if guesser.options.references_separator is None else "":
        if texts.str.contains(separator, literal=True).sum() > len(table) / 10:
            yield (
                f"many references hold '{separator}'; if it separates answers, pass "
                f"--references-separator '{separator}'"
            )


def long_form_remarks(guesser: Guesser) -> Iterator[str]:
    """Say if long answers have no source, or if an unused column may hold answers or spans."""
    roles, free = guesser.roles, guesser.free()
    if guesser.is_open("context") and "messages" not in roles:
        key = next((path for path in free if free[path] in names.SOURCE_IDS), None)
        remedy = f"join them to this table by '{key}'" if key else "--context-column names them"
        yield f"no column holds sources, so the model sees none; {remedy}"
    answers = [path for path, key in free.items() if key in names.flat(names.LABELLED_RESPONSES)]
    if answers and guesser.is_open("response"):
        yield f"'{answers[0]}' may hold given answers; to read them, name it with --response-column"
    spans = [path for path, key in free.items() if _LIKE_SPANS.search(key)]
    if spans and "response" in roles and "label" not in roles and guesser.is_open("spans"):
        yield (
            f"'{spans[0]}' may hold spans; to read them, give each answer's in one cell, and name "
            "the column with --spans-column"
        )

"""Decide which column has which role: from the options, or from its name if a guess is safe."""

import re
from dataclasses import replace

from probestack.config.data import ReadOptions
from probestack.data import names
from probestack.data.cells import name_key, shown
from probestack.data.grid import Header, is_written_list
from probestack.data.guessing import Guesser, configured_column, flag
from probestack.data.layouts import guess_layout
from probestack.data.long_form import guess_long_form
from probestack.data.table import ColumnPath, InputTable, Roles
from probestack.errors import ConfigError, DataError, listed

ROLES = (
    *("question", "messages", "choices", "references", "reference_index"),
    *("id", "context", "split", "response", "label", "spans"),
)


def expected_header(options: ReadOptions) -> Header:
    """Describe the header row to look for in a file that is read with these options."""
    named = {role: name for role in ROLES if (name := configured_column(options, role))}
    keys = {name_key(part) for name in named.values() for part in (name, name.partition(".")[0])}
    text_names = [*names.RELEASE_1_NAMES["question"], *names.STATEMENTS, *names.MESSAGES[:2]]
    other_names = [*names.CHOICES, *names.WEAK_QUESTIONS, *names.ANSWER_KEYS]
    other_names += [group for groups in names.RELEASE_1_NAMES.values() for group in groups]
    text_column = named.get("question") or named.get("messages") or named.get("response") or ""
    return Header(
        needed=frozenset(keys.union(*text_names, ["questionstem"])),
        usual=names.flat(other_names),
        absent=bool(re.fullmatch(r"column_\d+", text_column)),
        pair=(
            names.flat(names.LABELLED_RESPONSES),
            names.flat([*names.SPANS, *names.SPANS_OR_OTHERS, *names.SOURCES]),
        ),
    )


def text_header(options: ReadOptions) -> Header:
    """Describe the rows that hold the questions, whichever level holds their other columns."""
    columns = {f"{role}_column" for role in ("question", "messages", "response")}
    header = expected_header(ReadOptions(**options.model_dump(include=columns)))
    return replace(header, pair=Header.pair)


def choose_columns(
    table: InputTable, options: ReadOptions, *, as_release_1: bool, long_form: bool
) -> tuple[Roles, bool]:
    """Assign a column to each role that the table has, refusing any ambiguous guess.

    The second result says whether the table is laid out as long answers are. `long_form` says so
    beforehand.
    """
    roles = {
        role: _find_configured(table, role, name)
        for role in ROLES
        if (name := configured_column(options, role))
    }
    guesser = Guesser(table, options, roles)
    if _is_question_and_list(table):
        guesser.guess("question", [["column1"]])
        guesser.guess("references", [["column2"]])
    long_form = not as_release_1 and guess_long_form(guesser, is_asked_for=long_form)
    if not long_form:
        (_guess_as_release_1 if as_release_1 else guess_layout)(guesser)
    has_answers = roles.keys() & {"response", "messages"}
    # Spans give the verdicts, so a column of labels beside them is read only if it is asked for.
    wants_label = has_answers and ("spans" not in roles or options.label_means)
    for role in ("id", "split", *(["label"] if wants_label else [])):
        guesser.guess(role, names.RELEASE_1_NAMES[role])
    if not (long_form and "context" in roles):
        _require_text(table, roles)
    if not long_form:
        _refuse_ambiguous_guesses(guesser)
    _check_label(table, roles, options)
    return roles, long_form


def _guess_as_release_1(guesser: Guesser) -> None:
    usual = names.RELEASE_1_NAMES
    guesser.guess("question", usual["question"])
    guesser.guess("references", usual["references"])
    has_questions = "question" in guesser.roles
    guesser.guess("response", usual["response"] if has_questions else names.STATEMENTS)
    guesser.guess("context", usual["context"])


def _is_question_and_list(table: InputTable) -> bool:
    """Recognise a table with no header and two columns: a question and a list of answers.

    TriviaQA's and NQ's TSV files have this layout.
    """
    columns = table.columns
    return list(columns) == ["column_1", "column_2"] and is_written_list(columns["column_2"][0])


def _find_configured(table: InputTable, role: str, name: str) -> ColumnPath:
    if (column := table.find(name)) is not None:
        return column
    parts = [part.strip() for part in name.split(",")]
    if role not in ("choices", "references") or len(parts) == 1:
        raise _no_such_column(table, role, name)
    columns = []
    for part in parts:
        if (column := table.find(part)) is None:
            raise _no_such_column(table, role, part)
        columns.append(column)
    return tuple(columns)


def _no_such_column(table: InputTable, role: str, name: str) -> DataError:
    return DataError(
        f"{table.name}: there is no column '{name}'; set {flag(role)} to one of "
        f"{listed(table.paths(), most=30)}."
    )


def _require_text(table: InputTable, roles: Roles) -> None:
    if not roles.keys() & {"question", "messages", "response"}:
        headerless = "" if table.typed else " (column_1, if the file has no header)"
        keys = set(map(name_key, table.columns))
        alone = ""
        if keys & names.flat(names.SPANS):
            alone = ", or the answers that the spans mark with --response-column"
        elif keys & names.flat(names.SOURCES):
            alone = ", or pass --task long_form for sources without questions"
        raise DataError(
            f"{table.name}: expected a column of questions but found "
            f"{listed((name[:40] for name in table.paths()), most=30)}; name it with "
            f"--question-column{headerless}{alone}."
        )


def _refuse_ambiguous_guesses(guesser: Guesser) -> None:
    table, roles, options = guesser.table, guesser.roles, guesser.options
    texts = roles.keys() & {"question", "messages", "choices", "response", "references", "label"}
    are_guessed = options.response_column is None and options.references_column is None
    if texts == {"question", "response"} and are_guessed:
        raise DataError(
            f"{table.name}: the column '{roles['response']}' could hold the right answers or "
            "answers to be judged; name it with --references-column or --response-column."
        )
    unread = [
        column
        for column, key in guesser.free().items()
        if key in names.PLAIN_CHOICES and table.first_filled(column) is not None
    ]
    is_guessed = "references" in roles and options.references_column is None
    if unread and is_guessed and guesser.is_open("choices"):
        raise DataError(
            f"{table.name}: the column '{unread[0]}' cannot be read as choices, from "
            f"""{shown(table.first_filled(unread[0]))}; write them as ["first", "second"], name """
            "their separator with --references-separator, or pass --choices-column '' to ask "
            "without choices."
        )


def _check_label(table: InputTable, roles: Roles, options: ReadOptions) -> None:
    if "reference_index" in roles and not roles.keys() & {"references", "choices"}:
        raise ConfigError(
            f"{table.name}: --reference-index-column picks one of several choices; name their "
            "column with --choices-column."
        )
    has_turns = "messages" in roles and options.response_column is None
    for role, kind in ("label", "labels"), ("spans", "spans"):
        if role in roles and "response" not in roles and not has_turns:
            raise ConfigError(
                f"{table.name}: the {kind} in '{roles[role]}' need the answers that they judge; "
                "name those with --response-column."
            )
    if "label" in roles and options.label_means is None:
        raise ConfigError(
            f"{table.name}: a 1 or true in the column '{roles['label']}' could mean either "
            "verdict; pass --label-means true or --label-means hallucinated."
        )
    if "label" not in roles and options.label_means and options.label_column is None:
        raise ConfigError(
            f"{table.name}: --label-means is set, but no given answers with labels were found "
            f"among {listed(table.columns)}; name them with --response-column and --label-column."
        )

"""Read a question file as a detector's rows, beside the file's own columns as they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from probestack.config.data import ReadOptions, Source
from probestack.config.extract import LONG_FORM
from probestack.data import names
from probestack.data.answers import read_answers
from probestack.data.cells import as_given_text, as_passage, as_single_text, name_key
from probestack.data.columns import choose_columns
from probestack.data.conditions import filter_by_condition
from probestack.data.conversations import split_conversations
from probestack.data.guessing import Guesser
from probestack.data.long_form import with_sources_as_text
from probestack.data.remarks import unused_column_remarks
from probestack.data.rows import with_a_row_each
from probestack.data.sources import open_source
from probestack.data.table import InputTable, Roles, column_name, columns_of
from probestack.errors import DataError, listed
from probestack.progress import note
from probestack.store.recipe import PromptRecipe
from probestack.store.schema import OPTIONAL_SAMPLES

_USED_ROLES = "question", "choices", "context", "response"
_ANSWERS = names.flat(names.LABELLED_RESPONSES) - {"text"}
"""A column with such a name holds either answers to rate or the right answers."""
# Aliases and further answers add to a column `answer`, so they do not show that it is to be rated.
_MORE_ANSWERS = {"answer", "answers", "aliases", "answeraliases"}
_RIGHT_ANSWERS = names.flat(names.REFERENCES[:2]) - _MORE_ANSWERS
_ROWS = pl.Schema(
    {
        **dict.fromkeys(("id", "question", "context", "response"), pl.String()),
        **{name: OPTIONAL_SAMPLES[name] for name in ("messages", "choices")},
        "is_blank": pl.Boolean(),
    }
)


@dataclass(frozen=True)
class QuestionFile:
    """The rows of a file, in its order. Unlike a store, it keeps repeated and blank ones."""

    tables: list[InputTable]
    """The file as it was read, or each split of a data set."""
    rows: pl.DataFrame
    """What a detector runs. `id` is the row's place, and `is_blank` marks one to leave out."""

    @classmethod
    def read(cls, source: Source, prompt: PromptRecipe) -> "QuestionFile":
        tables: list[InputTable] = []
        frames = []
        for part in open_source(source, None):
            for remark in part.notes:
                note(remark)
            for whole in part.tables:
                n_left = source.limit and source.limit - sum(map(len, tables))
                if n_left == 0:
                    break
                table, options = with_a_row_each(whole, part.options)
                with table.refusing_surrogates():
                    if options.where:
                        table = filter_by_condition(table, options.where, as_release_1=False)
                    if n_left:
                        table = table.filter([row < n_left for row in range(len(table))])
                    table, rows = _read_table(table, _for_asking(options, prompt), prompt)
                tables.append(table)
                frames.append(rows)
        return cls(tables, pl.concat(frames))


def _for_asking(options: ReadOptions, prompt: PromptRecipe) -> ReadOptions:
    """Stop the guessing of columns that only a store needs, so that they cause no refusal."""
    unused = ["id_column", "split_column"]
    unused += [] if options.label_means else ["label_column"]
    # The right answers help to find the choices.
    unused += [] if prompt.shows_choices else ["references_column"]
    return options.model_copy(update={key: "" for key in unused if getattr(options, key) is None})


def _read_table(
    table: InputTable, options: ReadOptions, prompt: PromptRecipe
) -> tuple[InputTable, pl.DataFrame]:
    """Return the table as it is to be written back, and its rows."""
    is_long_form = prompt.task == LONG_FORM
    roles, has_sources = choose_columns(table, options, as_release_1=False, long_form=is_long_form)
    if to_rate := _answers_to_rate(Guesser(table, options, roles), is_long_form):
        roles["response"] = to_rate
    name = roles.get("response")
    if is_long_form and not table.typed and isinstance(name, str) and name in table.columns:
        # Offsets count the spaces that open a response, so the output keeps them too.
        table = replace(table, columns={**table.columns, name: table.cells_as_given(name)})
    return table, _read_rows(table, roles, has_sources, options, prompt)


def _answers_to_rate(guesser: Guesser, is_long_form: bool) -> str | None:
    """Return a column such as `answer`, if it holds long answers or another has the right ones."""
    free, roles = guesser.free(), guesser.roles
    found = [path for path in _unrated_answers(guesser) if path in free]
    if len(found) != 1 or "messages" in roles:
        return None
    has_references = "references" in roles or not _RIGHT_ANSWERS.isdisjoint(free.values())
    is_single = not isinstance(guesser.table.first_filled(found[0]), dict | list)
    return found[0] if is_single and (is_long_form or has_references) else None


def _unrated_answers(guesser: Guesser) -> list[str]:
    """Return the columns that may hold answers to rate, unless the options say what they are."""
    if not guesser.is_open("response"):
        return []
    table, paths = guesser.table, [*guesser.free()]
    if guesser.options.references_column is None and "references" in guesser.roles:
        paths += columns_of(guesser.roles["references"])
    return [
        path
        for path in paths
        if name_key(path) in {*_ANSWERS, "answers"} and table.first_filled(path) is not None
    ]


def _read_rows(
    table: InputTable, roles: Roles, has_sources: bool, options: ReadOptions, prompt: PromptRecipe
) -> pl.DataFrame:
    has_responses = "response" in roles and table.first_filled(roles["response"]) is not None
    if "messages" in roles:
        table, roles = split_conversations(table, roles, options, may_hold_references=False)
    if has_sources:
        table, roles = with_sources_as_text(table, roles, options)

    def read(role: str, read_cell: Callable[[Any], Any]) -> Sequence[Any]:
        return table.convert(roles[role], read_cell) if role in roles else [None] * len(table)

    columns = {
        "id": list(map(table.place, range(len(table)))),
        "question": [text or "" for text in read("question", as_single_text)],
        "context": read("context", as_passage),
        "response": read("response", as_given_text if prompt.task == LONG_FORM else as_single_text),
        "messages": read("messages", lambda turns: turns),
        "choices": _choices(table, roles, options, prompt),
        "is_blank": [False] * len(table),
    }
    rows = pl.DataFrame(columns, _ROWS).with_columns(is_blank=_is_blank(prompt, has_responses))
    _require_text(table, rows, prompt)
    for line in _notes(table, roles, options, rows):
        note(line)
    return rows


def _choices(
    table: InputTable, roles: Roles, options: ReadOptions, prompt: PromptRecipe
) -> list[list[str] | None]:
    if "choices" not in roles:
        return [None] * len(table)
    if not prompt.shows_choices:
        raise DataError(
            f"{table.name}: this detector was not trained on choices, and "
            f"'{column_name(roles['choices'])}' holds some; pass --choices-column '' to omit them."
        )
    # The right choice matters only if it has a column of its own, since it is then shuffled in.
    needed = {r: p for r, p in roles.items() if r == "choices" or p in columns_of(roles["choices"])}
    found = read_answers(table, needed, options, as_release_1=False).choices
    return [list(choices) if choices else None for choices in found]


def _is_blank(prompt: PromptRecipe, has_responses: bool) -> pl.Expr:
    """Mark the rows that lack their question, or the response that the other rows have."""
    unanswered = pl.col("response").is_null()
    if prompt.task == "statement":
        return unanswered
    unasked = pl.col("question") == ""
    if prompt.task == LONG_FORM:
        unasked &= pl.col("context").is_null() & unanswered
    return unasked | (unanswered & has_responses)


def _require_text(table: InputTable, rows: pl.DataFrame, prompt: PromptRecipe) -> None:
    if not rows["is_blank"].all():
        return
    if prompt.task == "statement":
        need = "rates statements; name their column with --response-column"
    else:
        need = "needs questions; name their column with --question-column"
    raise DataError(f"{table.name}: no row can be used, since this detector {need}.")


def _notes(
    table: InputTable, roles: Roles, options: ReadOptions, rows: pl.DataFrame
) -> tuple[str, ...]:
    used = (f"{role} from '{column_name(roles[role])}'" for role in _USED_ROLES if role in roles)
    guesser = Guesser(table, options, roles)
    remarks = [", ".join(used), *unused_column_remarks(guesser)]
    if not rows["response"].count() and (unrated := _unrated_answers(guesser)):
        quoted = listed(f"'{path}'" for path in unrated)
        remarks.append(
            f"the answers in {quoted} are not rated, and the ratings are of the model's own "
            "answers; to rate a column, name it with --response-column"
        )
    if blank := rows["is_blank"].arg_true().to_list():
        n_rows = "1 row gets" if len(blank) == 1 else f"{len(blank):,} rows get"
        remarks.append(
            f"{n_rows} no rating, for lack of a question or a response ({table.places(blank)})"
        )
    for remark in remarks:
        table = table.with_note(remark)
    return table.notes

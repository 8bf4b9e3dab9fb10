"""Check what a detector is given: its options, and the texts that it makes rows of."""

from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl
from pydantic import PositiveInt, StrictBool, field_validator

from probestack.cluster.gpus import visible_gpus
from probestack.config.base import Settings, briefly
from probestack.config.extract import LONG_FORM, DtypeName, EngineName
from probestack.data.cells import as_passage, tidied
from probestack.data.choices import read_choices
from probestack.data.conversations import is_conversation, parse_turns
from probestack.data.long_form import read_source
from probestack.data.table import InputTable
from probestack.errors import DataError
from probestack.models.turns import Message
from probestack.store.recipe import PromptRecipe
from probestack.store.schema import OPTIONAL_SAMPLES

Texts = str | Iterable[str]
Questions = str | Iterable[Message] | Iterable[str | Iterable[Message]]
"""One question or many. Each is a text, or a conversation that ends with a user turn."""
Context = str | dict[str, Any] | None
Contexts = Context | Iterable[Context | list[Any]]
"""One context or many. One may be a list of passages or, for long answers, an object."""
ChoiceLists = Iterable[str] | Iterable[Iterable[str]] | None


class LoadOptions(Settings):
    """The way that a detector runs its model. `Detector.load` describes the fields."""

    dtype: DtypeName | None
    engine: EngineName
    gpus: PositiveInt
    trust_remote_code: StrictBool

    @field_validator("gpus")
    @classmethod
    def _require_visible(cls, n_gpus: int) -> int:
        """Refuse too few GPUs. Without any, the model runs on the CPU, as a worker's does."""
        if n_gpus > 1 and 0 < (n_visible := len(visible_gpus())) < n_gpus:
            raise ValueError(f"expected at most the {n_visible} that can be seen")
        return n_gpus


def rows_for(
    prompt: PromptRecipe,
    questions: Questions,
    contexts: Contexts,
    responses: Texts | None,
    choices: ChoiceLists = None,
) -> pl.DataFrame:
    """Make the rows that a detector with this prompt runs, as extraction would have read them."""
    questions, contexts, responses = map(_as_list, (questions, contexts, responses))
    if isinstance(questions, str) or (isinstance(questions, list) and is_conversation(questions)):
        questions, contexts = _spread(questions, contexts, responses)
    if prompt.task == LONG_FORM:
        rows = _long_form_rows(questions, contexts, responses)
    else:
        rows = as_rows(questions, contexts, responses, need_questions=prompt.task != "statement")
    return with_choices(rows, choices, prompt)


def _spread(question: Any, contexts: Any, responses: Any) -> tuple[Questions, Contexts]:
    """Let one question serve several responses. For a lone answer, a list is its passages."""
    if isinstance(responses, list):
        return [question] * len(responses), contexts
    are_passages = isinstance(contexts, list) and len(contexts) != 1
    return [question], [contexts] if are_passages else contexts


def _long_form_rows(
    questions: Questions, contexts: Contexts, responses: Texts | None
) -> pl.DataFrame:
    """Keep the responses as given, since spans count their characters, and write out sources."""
    given = _as_list(responses)
    rows = as_rows(questions, None, given, need_questions=False)
    sources = [contexts] * len(rows) if not _is_sequence(contexts) else _as_list(contexts)
    _require_one_each("context", len(sources), len(rows))
    for number, source in enumerate(sources, 1):
        if not isinstance(source, str | dict | list | None):
            raise DataError(f"Expected context {number} as text, not {briefly(source)}.")
    found = _as_table("contexts", sources).convert("contexts", read_source)
    own_questions = _column("question", [question or "" for question, _ in found])
    rows = rows.with_columns(
        _column("context", [text for _, text in found], optional=True),
        question=rows["question"].zip_with(rows["question"] != "", own_questions),
    )
    if given is not None:
        texts = given if isinstance(given, list) else [given]
        return rows.with_columns(response=pl.Series(texts, dtype=pl.String))
    if len(blank := rows.filter(pl.col("question") == "", pl.col("context").is_null())):
        raise DataError(f"Question {blank['id'][0]} is empty, and has no context.")
    return rows


def as_rows(
    questions: Questions, contexts: Contexts, responses: Texts | None, need_questions: bool
) -> pl.DataFrame:
    """Check the texts, and normalise them like a question file's. One context may serve all."""
    asked, messages = _questions(questions)
    if need_questions and (blank := (asked == "").arg_true()).len():
        raise DataError(f"Question {blank[0] + 1} is empty.")
    if contexts is None or isinstance(contexts, str):
        contexts = [contexts] * len(asked)
    elif _is_sequence(contexts):
        table = _as_table("contexts", [_as_list(each) for each in contexts])
        contexts = table.convert("contexts", _with_passages_joined)
    columns = [
        _column("context", contexts, optional=True),
        _column(
            "response", [None] * len(asked) if responses is None else responses, responses is None
        ),
    ]
    for column in columns:
        _require_one_each(column.name, len(column), len(asked))
    return pl.DataFrame([asked, messages, *columns]).with_row_index("id", offset=1)


def _with_passages_joined(context: Any) -> Any:
    are_passages = isinstance(context, list) and all(isinstance(each, str) for each in context)
    return as_passage(context) if are_passages else context


def with_choices(rows: pl.DataFrame, choices: ChoiceLists, prompt: PromptRecipe) -> pl.DataFrame:
    """Add each row's choices, if the prompt shows any. One list of them may serve all rows."""
    if not prompt.shows_choices:
        if choices is not None:
            raise DataError("This detector was not trained on choices; leave `choices` out.")
        return rows
    if not _is_sequence(choices):
        raise DataError(
            "This detector was trained on multiple choice; pass `choices` (--choices) as a list of "
            f"texts, or as one such list for each question, not {briefly(choices)}."
        )
    cells = [_as_list(each) for each in _as_list(choices)]
    if not any(isinstance(cell, list | dict) for cell in cells):
        cells = [cells] * len(rows)
    _require_one_each("list of choices", len(cells), len(rows))
    table = _as_table("choices", cells)
    found = [
        each and list(filter(None, each.texts)) for each in read_choices(table, "choices", None)
    ]
    if None in found:
        raise DataError(f"Question {found.index(None) + 1} has no choices.")
    return rows.with_columns(_optional_column(table, "choices", found))


def _questions(questions: Any) -> tuple[pl.Series, pl.Series]:
    """Return each question's text, and its messages if it was given as a conversation."""
    items = (
        [_as_list(each) for each in _as_list(questions)] if _is_sequence(questions) else [questions]
    )
    if is_conversation(items):
        items = [items]
    cells = [each if isinstance(each, list) and is_conversation(each) else None for each in items]
    table = _as_table("messages", cells)
    conversations = [turns or None for turns in table.convert("messages", parse_turns)]
    for row, turns in enumerate(conversations):
        if turns and turns[-1]["role"] != "user":
            raise DataError(
                f"Conversation {row + 1} must end with a user turn, not with the role "
                f"'{turns[-1]['role']}'; to score an answer, pass it to `score` as the response."
            )
        items[row] = turns[-1]["content"] if turns else items[row]
    return _column("question", items), _optional_column(table, "messages", conversations)


def _as_list(value: Any) -> Any:
    return list(value) if _is_sequence(value) else value


def _as_table(name: str, cells: list[Any]) -> InputTable:
    return InputTable("The detector's input", {name: cells}, range(1, len(cells) + 1), "question")


def _optional_column(table: InputTable, name: str, cells: list[Any]) -> pl.Series:
    with table.refusing_surrogates():
        return pl.Series(name, cells, OPTIONAL_SAMPLES[name])


def _require_one_each(name: str, count: int, n_questions: int) -> None:
    if count != n_questions:
        raise DataError(
            f"Expected one {name} for each of the {n_questions:,} questions, not {count:,}."
        )


def _column(name: str, texts: Any, optional: bool = False) -> pl.Series:
    items: list[Any] = list(texts) if _is_sequence(texts) else [texts]
    for number, item in enumerate(items, 1):
        if not (isinstance(item, str) or (optional and item is None)):
            raise DataError(f"Expected {name} {number} as text, not {briefly(item)}.")
    try:
        return pl.Series(name, [text and tidied(text) for text in items], pl.String)
    except UnicodeEncodeError as error:
        raise DataError(f"The {name} {error.object!r:.60} is not valid Unicode.") from None


def _is_sequence(value: object) -> bool:
    """Iterating over a dict or a table would give its keys or columns, which are not its texts."""
    if isinstance(value, str | bytes | bytearray | Mapping):
        return False
    return isinstance(value, Iterable) and len(getattr(value, "shape", [None])) == 1

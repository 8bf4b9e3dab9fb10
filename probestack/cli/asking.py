"""Define the command that answers or rates questions with a detector."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from probestack.cli.flags import LoadingConfig, LoadingFlags, ReadFlags, Switch
from probestack.config.base import expand_home
from probestack.config.data import ReadOptions, Source
from probestack.errors import ConfigError
from probestack.progress import note

if TYPE_CHECKING:
    import polars as pl


def ask(
    detector: str,
    question: str | None = None,
    /,
    *more_questions: str,
    data: str | None = None,
    limit: int | None = None,
    out: Path | None = None,
    context: str | None = None,
    response: str | None = None,
    choices: Annotated[list[str] | None, Parameter(consume_multiple=True, negative=())] = None,
    max_error: float | None = None,
    json: Switch = False,
    skip_early: Switch = False,
    loading: LoadingFlags = LoadingConfig(),
    reading: ReadFlags = ReadOptions(),
) -> None:
    """Answer questions, each with the probability that its answer is hallucinated.

    A span detector also marks the words that the context does not seem to support.

    Example:

    ```sh
    probestack ask detectors/trivia "Who wrote Middlemarch?" --max-error 0.1
    probestack ask detectors/trivia --data questions.csv --out answers.csv
    ```

    Args:
        detector: The folder or s3:// URL that `export` wrote.
        question: The question, in quotes.
        more_questions: More questions, each in quotes.
        data: A question file to take them from. A row that has a response is rated, not answered.
        limit: Use only this many rows of --data, from the start.
        out: A .csv, .json, .jsonl or .parquet file to save the answers to, beside the columns of
            --data, instead of printing them. An existing file is replaced. An interrupted run
            resumes.
        context: A text that the questions are about.
        response: An answer to the one question, to rate in place of the model's own.
        choices: The choices of a multiple-choice question, each in quotes and without its letter.
        max_error: Abstain so that at most this share of answers was wrong on validation rows.
        json: Print the answers as JSON.
        skip_early: Do not decode an answer that fused-early expects to be hallucinated.
    """
    from probestack.detector.file_answers import ask_file
    from probestack.detector.inference import (
        Detector,
        ask_rows,
        describe_detector,
        finds_spans,
        prompt_of,
    )
    from probestack.detector.inputs import rows_for
    from probestack.detector.resuming import remove_kept_ratings
    from probestack.formats import as_json, as_table
    from probestack.store.outputs import save_result

    questions = [] if question is None else [question, *more_questions]
    file_options = {**reading.model_dump(), "limit": limit}
    _check_input(questions, data, response, file_options)
    path = out and _writable_path(out, data, json)
    loaded = Detector.load(detector, **loading.model_dump())
    note(describe_detector(loaded))
    is_marked = finds_spans(loaded) and not (path or json)
    written_as = path.suffix if path else ".json"
    if response is not None:
        rows = rows_for(prompt_of(loaded), questions, context, response, choices)
        answers = ask_rows(loaded, rows, max_error, skip_early)
    elif data is None:
        answers = loaded.ask(
            questions, context, choices=choices, max_error=max_error, skip_early=skip_early
        )
    else:
        answers = ask_file(
            loaded,
            Source.parse({"path": data, **file_options}),
            None if is_marked else written_as,
            out=path,
            context=context,
            choices=choices,
            max_error=max_error,
            skip_early=skip_early,
        )
    if path:
        save_result(answers, path)
        remove_kept_ratings(path)
        note(f"Saved {len(answers):,} row{'s' * (len(answers) != 1)} to {out}.")
    elif is_marked:
        sys.stdout.write(_as_marked_answers(answers))
    else:
        sys.stdout.write((as_json if json else as_table if data else _as_verdicts)(answers))


def _check_input(
    questions: list[str], data: str | None, response: str | None, file_options: dict[str, Any]
) -> None:
    if bool(questions) == (data is not None):
        raise ConfigError("Give either questions, each in quotes, or a file of them with --data.")
    if response is not None and len(questions) != 1:
        raise ConfigError("--response needs one question; for several, give a file with --data.")
    if questions and (given := [key for key, value in file_options.items() if value is not None]):
        flag = given[0].replace("_", "-")
        raise ConfigError(f"--{flag} says how to read a file, so it needs --data.")
    if any(questions) and not any(len(text.split()) > 1 for text in questions):
        note("Each argument is asked as a question: put quotes around each whole question.")


def _writable_path(out: Path, data: str | None, json: bool) -> Path:
    """Check the file to write now, so that no answers are lost over it."""
    from probestack.store.outputs import RESULT_WRITERS, output_path, require_outside_stores

    path = output_path(out, RESULT_WRITERS)
    require_outside_stores(path)
    if json and path.suffix not in (".json", ".jsonl"):
        raise ConfigError(f"The name {out} decides the format, so leave out --json.")
    if data and os.path.realpath(path) == os.path.realpath(expand_home(data)):
        raise ConfigError(
            f"{out} holds the questions, and is not replaced; give --out another name."
        )
    folder = next(each for each in path.resolve().parents if each.exists())
    if path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ConfigError(f"No file can be written at {out}; give --out another path.")
    return path


def _as_verdicts(answers: "pl.DataFrame") -> str:
    from probestack.formats import text_table

    rows = [
        [f"{row['probability']:.3f}", _outcome(row), row["question"], row["response"] or ""]
        for row in answers.iter_rows(named=True)
    ]
    return text_table(["P(hallucinated)", "Verdict", "Question", "Answer"], rows) + "\n"


def _as_marked_answers(answers: "pl.DataFrame") -> str:
    from probestack.detector.marking import marked_answer

    return "\n".join(
        marked_answer(
            f"{row['probability']:.3f}  {_outcome(row)}  {row['question']}".rstrip(),
            row["response"],
            row["spans"] or (),
        )
        for row in answers.iter_rows(named=True)
    )


def _outcome(row: dict[str, Any]) -> str:
    if row["abstained"]:
        outcome = "skipped" if row["skipped"] else "abstained"
    else:
        outcome = "flagged" if row["flagged"] else "trusted"
    return f"{outcome}, unfamiliar" if row.get("unfamiliar") else outcome


COMMANDS = (ask,)

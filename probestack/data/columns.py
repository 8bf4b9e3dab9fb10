"""Decide which column has which role: from the options, or from its name if a guess is safe."""

import re

from probestack.config.data import ReadOptions
from probestack.data.cells import name_key
from probestack.data.grid import Header, is_written_list
from probestack.data.table import InputTable
from probestack.errors import ConfigError, DataError, listed

_KINDS_OF_ANSWER = ("", "gold", "golden", "correct", "best", "expected", "true", "reference")
_REFERENCES = (
    "reference references aliases answeraliases groundtruth groundtruths gold target targets "
    + " ".join(f"{kind}answer {kind}answers" for kind in _KINDS_OF_ANSWER)
)

# Each role has groups of normalised names, in order of priority. Two columns that match the same
# group are ambiguous.
_USUAL_NAMES: dict[str, list[list[str]]] = {
    role: [group.split() for group in groups]
    for role, groups in {
        "question": ["question questions questiontext", "query prompt problem q"],
        "references": [_REFERENCES, "a solution"],
        "reference_index": [],
        "id": ["id", "qid questionid", "uid"],
        "context": ["context contexts", "passage passages"],
        "split": ["split"],
        "response": ["response modelresponse modelanswer generatedanswer prediction"],
        "label": ["label hallucinated hallucination ishallucinated correct iscorrect"],
    }.items()
}
_STATEMENT_NAMES = [["statement", "statements", "claim", "claims"]]
_CHOICE_NAMES = {"choices", "options"}

Roles = dict[str, str]
"""A mapping from each role, such as "question", to its column or dotted path."""


def flag(role: str) -> str:
    """Return the command-line flag that names the column for a role."""
    return f"--{role.replace('_', '-')}-column"


def expected_header(options: ReadOptions) -> Header:
    """Describe the header row to look for in a file that is read with these options."""
    named = {role: name for role in _USUAL_NAMES if (name := _configured_column(options, role))}
    keys = {name_key(part) for name in named.values() for part in (name, name.partition(".")[0])}
    text_names = [*_USUAL_NAMES["question"], *_STATEMENT_NAMES]
    text_column = named.get("question") or named.get("response") or ""
    return Header(
        needed=frozenset(keys.union(*text_names)),
        usual=frozenset(
            name for groups in _USUAL_NAMES.values() for group in groups for name in group
        ),
        absent=bool(re.fullmatch(r"column_\d+", text_column)),
    )


def choose_columns(table: InputTable, options: ReadOptions) -> Roles:
    """Assign a column to each role that the table has, refusing any ambiguous guess."""
    roles = {
        role: _find_configured(table, role, name)
        for role in _USUAL_NAMES
        if (name := _configured_column(options, role))
    }
    unset = {role for role in _USUAL_NAMES if _configured_column(options, role) is None}

    def guess(role: str, groups: list[list[str]]) -> None:
        if role in unset and (column := _guess(table, role, groups, roles)):
            roles[role] = column

    headerless = _is_question_and_list(table)
    guess("question", [["column1"]] if headerless else _USUAL_NAMES["question"])
    guess("references", [["column2"]] if headerless else _USUAL_NAMES["references"])
    guess("response", _USUAL_NAMES["response"] if "question" in roles else _STATEMENT_NAMES)
    for role in ("id", "context", "split", *(["label"] if "response" in roles else [])):
        guess(role, _USUAL_NAMES[role])
    _require_text(table, roles)
    _refuse_ambiguous_guesses(table, roles, unset)
    _check_label(table, roles, options)
    return {role: roles[role] for role in _USUAL_NAMES if role in roles}


def _configured_column(options: ReadOptions, role: str) -> str | None:
    return getattr(options, f"{role}_column")


def _is_question_and_list(table: InputTable) -> bool:
    """Recognise a table with no header and two columns: a question and a list of answers.

    This is the only headerless layout that is safe to guess. TriviaQA's and NQ's TSV files have it.
    """
    columns = table.columns
    return list(columns) == ["column_1", "column_2"] and is_written_list(columns["column_2"][0])


def _find_configured(table: InputTable, role: str, name: str) -> str:
    column = table.find(name)
    if column is None:
        raise DataError(
            f"{table.name}: there is no column '{name}'; set {flag(role)} to one of "
            f"{listed(table.paths(), most=30)}."
        )
    return column


def _guess(table: InputTable, role: str, groups: list[list[str]], taken: Roles) -> str | None:
    free = [column for column in table.columns if column not in taken.values()]
    for group in groups:
        matches = [column for column in free if name_key(column) in group]
        if len(matches) > 1:
            raise DataError(
                f"{table.name}: any of the columns {listed(matches)} could hold the {role}; "
                f"choose one with {flag(role)}."
            )
        if matches:
            return matches[0]
    return None


def _require_text(table: InputTable, roles: Roles) -> None:
    if "question" not in roles and "response" not in roles:
        headerless = "" if table.typed else " (column_1, if the file has no header)"
        raise DataError(
            f"{table.name}: expected a column of questions but found "
            f"{listed((name[:40] for name in table.paths()), most=30)}; name it with "
            f"--question-column{headerless}."
        )


def _refuse_ambiguous_guesses(table: InputTable, roles: Roles, unset: set[str]) -> None:
    lone_response = roles.keys() & {"question", "response", "references", "label"} == {
        "question",
        "response",
    }
    if lone_response and {"response", "references"} <= unset:
        raise DataError(
            f"{table.name}: the column '{roles['response']}' could hold the right answers or "
            "answers to be judged; name it with --references-column or --response-column."
        )
    choices = [column for column in table.columns if name_key(column) in _CHOICE_NAMES]
    if choices and "references" in roles and "references" in unset:
        answers = roles["references"]
        raise DataError(
            f"{table.name}: the column '{answers}' could hold the answers or their positions in "
            f"'{choices[0]}'; pass --references-column '{answers}' for answers, or "
            f"--references-column '{choices[0]}' --reference-index-column '{answers}'."
        )


def _check_label(table: InputTable, roles: Roles, options: ReadOptions) -> None:
    if "reference_index" in roles and "references" not in roles:
        raise ConfigError(
            f"{table.name}: --reference-index-column picks one of several choices; name their "
            "column with --references-column."
        )
    if "label" in roles and "response" not in roles:
        raise ConfigError(
            f"{table.name}: the labels in '{roles['label']}' need the answers that they judge; "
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

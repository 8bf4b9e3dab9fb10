"""Run a user's SQL so that it cannot change any store.

DuckDB has no mode that reads every file and writes none, so two things stand in for one. The
connection is locked against every setting that names a file or folder. And before any statement
runs, each is checked for the other ways to write: see `require_harmless`.
"""

import json
import re
import secrets
import tempfile
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn
from urllib.parse import unquote

from probestack.errors import StoreError
from probestack.store.outputs import enclosing_store, require_overwritable

if TYPE_CHECKING:
    import duckdb

MAX_BRACKET_DEPTH = 100
"""The deepest nesting of brackets allowed. DuckDB's parser takes seconds over thousands."""

_FREE_SETTINGS = [
    *("threads", "worker_threads", "memory_limit", "max_memory", "max_execution_time"),
    *("TimeZone", "Calendar", "default_order", "default_null_order", "null_order"),
    *("default_collation", "integer_division", "ieee_floating_point_ops", "binary_as_string"),
    *("preserve_insertion_order", "preserve_identifier_case", "order_by_non_integer_literal"),
    *("scalar_subquery_error_on_multiple_rows", "pivot_limit", "explain_output"),
    *("enable_progress_bar", "schema", "search_path"),
]

# These act on the database in memory alone. A pivot has the type MULTI.
_IN_MEMORY_TYPES = {
    *("SELECT", "MULTI", "CREATE", "ALTER", "DROP", "INSERT", "UPDATE", "DELETE", "MERGE_INTO"),
    *("SET", "PRAGMA", "CALL", "TRANSACTION", "ANALYZE", "VACUUM", "EXECUTE", "DETACH"),
}
# These run the statement inside them, which DuckDB does not hand out.
_WRAPPING_TYPES = {"EXPLAIN", "PREPARE"}
_OUTSIDE_KEYWORDS = {
    *("copy", "attach", "export", "import", "install"),
    *("extensions", "connect", "external"),
}
_READ_ONLY_ATTACH = re.compile(r"attach (database )?(if not exists )?' (as \S+ )?\( read_only \)")
_WRITES_TO_ONE_PATH = re.compile(
    r"attach (database )?(if not exists )?'( as \S+)?|export database '( \( format \w+ \))?"
)

# These run or bind SQL that is hidden in a value or a file, or change how SQL is parsed.
_HIDING_FUNCTIONS = re.compile(
    r"query|json_execute_serialized_sql|json_serialize_plan|import_database"
    r"|\w+_external_resource(_type)?|add_grammar_extension"
)
# These options of COPY become part of the paths that it writes.
_PATH_OPTIONS = {"filename_pattern", "file_extension", "partition_path"}
_FILE_URL = re.compile(r"^file:(//(localhost)?)?(?=/)")
_DEPTH_CHANGE = {**dict.fromkeys("([{", 1), **dict.fromkeys(")]}", -1)}


class _Token(NamedTuple):
    text: str
    """The token in lower case. A quoted name loses its quotes, and any string is a single `'`."""
    is_keyword: bool
    start: int
    """The offset in the UTF-8 bytes of the SQL."""


def connect_offline() -> "duckdb.DuckDBPyConnection":
    """Open a DuckDB connection in memory that downloads nothing and sees no Python variable.

    Text from a user must pass `require_harmless` or `require_expression` before it runs there.
    """
    import duckdb

    # DuckDB makes this folder when it first spills, and removes it on closing. Its default is in
    # the working directory, which may be a store.
    spill = Path(tempfile.gettempdir(), f"probestack-sql-{secrets.token_hex(8)}")
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
            "allow_persistent_secrets": False,
            "temp_directory": "" if enclosing_store(spill) else str(spill),
        }
    )
    connection.sql(f"set allowed_configs = {_FREE_SETTINGS}; set lock_configuration = true")
    return connection


def require_expression(connection: "duckdb.DuckDBPyConnection", text: str) -> None:
    """Refuse a condition or other expression that leaves its brackets, or could write a file."""
    tokens = _tokens(text)
    if min(_depths(tokens), default=0) < 0 or any(token.text == ";" for token in tokens):
        raise StoreError(
            f"Expected one SQL expression, not {text!r:.100}; remove any semicolon, and any "
            "bracket that closes without having been opened."
        )
    require_harmless(connection, f"select ({text}\n)")


def require_harmless(connection: "duckdb.DuckDBPyConnection", sql: str) -> None:
    """Refuse SQL that could write anywhere but to a path, given in quotes, outside every store.

    SQL that does not parse raises DuckDB's own error.
    """
    if max(_depths(_tokens(sql)), default=0) > MAX_BRACKET_DEPTH:
        _refuse(f"its brackets are nested more than {MAX_BRACKET_DEPTH} deep", "simplify it")
    for statement in connection.extract_statements(sql):
        tokens = [token for token in _tokens(statement.query) if token.text != ";"]
        _refuse_hidden_statements(tokens)
        kind = _type_name(statement)
        if kind == "COPY":
            _check_copy(connection, statement.query)
        elif _WRITES_TO_ONE_PATH.fullmatch(" ".join(token.text for token in tokens)):
            _check_database_path(connection, statement.query)
        elif not _writes_no_file(kind, tokens):
            _refuse(f"{statement.query.strip()!r:.60} could change files")


def _refuse(
    reason: str, remedy: str = "to save a result, use `query --out FILE` or `copy (...) to 'FILE'`"
) -> NoReturn:
    raise StoreError(f"The SQL is refused, because {reason}; {remedy}.")


def _tokens(sql: str) -> list[_Token]:
    """Split SQL with DuckDB's tokenizer, leaving out the comments."""
    import duckdb

    if re.search("[\0\ud800-\udfff]", sql):
        _refuse("it holds a NUL or bytes that are not UTF-8", "remove them")
    data, tokens = sql.encode(), []
    for (start, kind), (end, _) in pairwise([*duckdb.tokenize(sql), (len(data), None)]):
        text = data[start:end].decode(errors="replace").strip().strip('"').lower()
        if kind == duckdb.token_type.string_const:
            text = "'"
        elif kind == duckdb.token_type.identifier and not re.fullmatch(r"\w+", text):
            # A name such as ")" must not pass for an operator.
            text = "name"
        if kind != duckdb.token_type.comment:
            tokens.append(_Token(text, kind == duckdb.token_type.keyword, start))
    return tokens


def _depths(tokens: list[_Token]) -> list[int]:
    return list(accumulate(_DEPTH_CHANGE.get(token.text, 0) for token in tokens))


def _type_name(statement: Any) -> str:
    try:
        return statement.type.name
    except ValueError:
        # DuckDB's Python client has no name for some types, such as that of CONNECT.
        return "UNKNOWN"


def _writes_no_file(kind: str, tokens: list[_Token]) -> bool:
    if kind in _WRAPPING_TYPES:
        return not any(token.is_keyword and token.text in _OUTSIDE_KEYWORDS for token in tokens)
    if kind == "ATTACH":
        return bool(_READ_ONLY_ATTACH.fullmatch(" ".join(token.text for token in tokens)))
    if kind == "LOAD":
        # INSTALL has this type too.
        return tokens[0].text == "load"
    # IMPORT DATABASE has the type PRAGMA, and runs the SQL that it finds in a folder.
    return kind in _IN_MEMORY_TYPES and tokens[0].text != "import"


def _refuse_hidden_statements(tokens: list[_Token]) -> None:
    """Refuse what hides a write inside a statement of any type, even a SELECT."""
    last_to = max((t.start for t in tokens if t.is_keyword and t.text == "to"), default=-1)
    for token, following in pairwise(tokens):
        if following.text == "(" and _HIDING_FUNCTIONS.fullmatch(token.text):
            _refuse(f"{token.text}() runs SQL that cannot be checked", "write that SQL itself")
        opens_copy = token.text == "(" and following.text == "copy" and following.is_keyword
        if opens_copy and following.start < last_to:
            _refuse("it has a COPY inside another statement", "make that a statement of its own")


def _check_copy(connection: "duckdb.DuckDBPyConnection", sql: str) -> None:
    tokens = _tokens(sql)
    if not any(token.is_keyword and token.text == "to" for token in tokens):
        # COPY FROM only reads.
        return
    end = next((token.start for token in tokens if token.text == ";"), None)
    # DuckDB gives the syntax tree of a COPY only as part of a SELECT.
    wrapped = f"with copied as ({sql.encode()[:end].decode()}\n) select 1"
    path = "$.statements[0].node.cte_map.map[0].value.query_node.info"
    keys = [f"{path}.{key}" for key in ("file_path", "options", "parsed_options")]
    select = "select json_extract(json_serialize_sql($1), $2)"
    ((fields,),) = connection.execute(select, [wrapped, keys]).fetchall()
    target, constants, expressions = (json.loads(field or "null") for field in fields)
    if not target:
        _refuse("the target of its COPY is computed", "give the path as one quoted string")
    for option in constants:
        if option["key"].lower() in _PATH_OPTIONS and re.search(r"/|\.\.", str(option["value"])):
            _refuse(f"its {option['key']} could leave the target", "give a plain name")
    for option in expressions:
        if option["key"].lower() in _PATH_OPTIONS:
            _refuse(f"its {option['key']} is computed", "give a plain name")
    for local in _local_paths(target):
        require_overwritable(local)
        # DuckDB replaces an existing file by way of this one.
        require_overwritable(local.parent / f"tmp_{local.name}")


def _check_database_path(connection: "duckdb.DuckDBPyConnection", sql: str) -> None:
    """Check the file of an ATTACH, or the folder of an EXPORT DATABASE."""
    tokens = _tokens(sql)
    starts = [*(token.start for token in tokens), None]
    index = [token.text for token in tokens].index("'")
    literal = sql.encode()[starts[index] : starts[index + 1]].decode()
    ((target,),) = connection.sql(f"select {literal}\n").fetchall()
    if re.match(r"\w+:", target):
        _refuse("an extension would open that database", "attach it with (read_only)")
    for local in _local_paths(target):
        require_overwritable(local)
        require_overwritable(Path(f"{local}.wal"))


def _local_paths(target: str) -> set[Path]:
    """Return the paths that DuckDB may take the target of a COPY for."""
    if _FILE_URL.match(target):
        path = _FILE_URL.sub("", target)
        return {Path(path), Path(unquote(path))}
    if re.match(r"\w+://|file:", target, re.IGNORECASE):
        _refuse("the target of its COPY is a URL, which may be in a store", "write a local file")
    # DuckDB puts the home folder in place of a leading tilde, whatever follows it.
    return {Path(f"{Path.home()}{target[1:]}" if target.startswith("~") else target)}

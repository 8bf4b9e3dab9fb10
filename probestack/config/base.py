"""Define the base class, the field types and the limits that all settings share."""

import os
import re
from collections.abc import Iterator, Mapping
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from probestack.errors import ConfigError

MAX_INT64 = 2**63 - 1
"""The limit of a count that is used in arrays and tables."""

_MAX_VALUES = 10_000
# Python turns at most 4,300 digits into text, and one is spared for a sign or a sum.
_MAX_DIGITS = 4_299
_TOO_MANY_DIGITS = 10**_MAX_DIGITS
_MAX_INDEX = 999
_MAX_INDICES = 2_000
_MAX_PROBLEMS = 8
_MAX_QUOTED = 80

MAY_HOLD_NUL = object()
"""Marks a setting that is free text, such as a prompt, and never a name, a path or SQL."""

MAY_HOLD_RAW_BYTES = object()
"""Marks a path that may be a file name in another encoding than UTF-8."""


class Settings(BaseModel):
    """The base of all settings. They are frozen and documented, and they refuse unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False
    )

    @field_validator("*", mode="before")
    @classmethod
    def _limit_length(cls, value: Any) -> Any:
        """Refuse a long list before pydantic copies it. An iterator may even be endless."""
        if isinstance(value, range | Iterator):
            value = list(islice(value, _MAX_VALUES + 1))
        if isinstance(value, list | tuple | set | dict):
            _require_at_most(_MAX_VALUES, len(value))
        return value

    @field_validator("*")
    @classmethod
    def _require_storable(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse numbers and text that could not be written to a manifest or a message."""
        marks = cls.model_fields[str(info.field_name)].metadata
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, int) and abs(item) >= _TOO_MANY_DIGITS:
                raise ValueError(f"expected a number of at most {_MAX_DIGITS:,} digits")
            if isinstance(item, str):
                _check_characters(item, MAY_HOLD_NUL in marks, MAY_HOLD_RAW_BYTES in marks)
        return value

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "Settings") -> Self:
        """Validate `values`, reporting the mistakes in one `ConfigError`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise ConfigError(f"{where}: {explain(error)}.") from None

    @classmethod
    def of_layers(cls, *layers: "Settings") -> Self:
        """Take each of this class's settings from the last layer that sets it."""
        values = {
            name: value
            for layer in layers
            for name in cls.model_fields
            if (value := getattr(layer, name)) is not None
        }
        return cls(**values)


def _require_at_most(limit: int, n_values: int) -> None:
    if n_values > limit:
        raise ValueError(f"expected at most {limit:,} values")


def _check_characters(text: str, allow_nul: bool, allow_raw_bytes: bool) -> None:
    if "\0" in text and not allow_nul:
        raise ValueError(f"{briefly(text)} holds a NUL character")
    try:
        text.encode(errors="surrogateescape" if allow_raw_bytes else "strict")
    except UnicodeEncodeError:
        raise ValueError(f"{briefly(text)} is not valid UTF-8 text") from None


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~` or `~user` in a user's path, and refuse what cannot be a path.

    The home folder of an unknown user is refused too, unless something here has that very name.
    """
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise ConfigError(f"Expected a path, not {briefly(text)}.")
    try:
        _check_characters(text, allow_nul=False, allow_raw_bytes=True)
    except ValueError as error:
        raise ConfigError(f"The path {error}.") from None
    if not Path(text).parts or not Path(text).parts[0].startswith("~"):
        return Path(text)
    expanded = os.path.expanduser(text)  # noqa: PTH111
    if expanded.startswith("~") and not os.path.lexists(Path(text).parts[0]):
        raise ConfigError(
            f"The path {shortened(text)} starts with the home folder of an unknown user; check "
            "the name, or give the full path of a file whose name starts with ~."
        )
    # `Path` drops a leading "./", so only an absolute path is safe from being expanded again.
    return Path(expanded).absolute()


def require_path(argument: str, value: object, expected: str) -> None:
    """Refuse a value that is neither text nor a path. `expected` says what it should name."""
    if not isinstance(value, str | os.PathLike):
        raise ConfigError(f"Expected `{argument}` as {expected}, not {briefly(value)}.")


def require_optional_texts(**arguments: object) -> None:
    """Refuse any argument that is neither text nor None."""
    for argument, value in arguments.items():
        if not isinstance(value, str | None):
            raise ConfigError(f"Expected `{argument}` as text, not {briefly(value)}.")


def exists(path: Path) -> bool:
    """Return whether a path exists. Unlike `Path.exists`, accept a name that is too long."""
    return os.path.exists(path)  # noqa: PTH110


def without_credentials(address: str) -> str:
    """Refuse an address with credentials, since settings reach manifests, logs and Prefect."""
    if re.match(r"\s*\w+://[^@:]*:[^@]*@|\s*\w+://[^/]*@|\s*https?://.*\?", address):
        raise ValueError(
            "an address must hold no user, password or ?query; credentials come from the "
            "environment, such as HF_TOKEN, AWS_ACCESS_KEY_ID and OPENAI_API_KEY"
        )
    return address


Address = Annotated[str, AfterValidator(without_credentials)]


def is_http_url(url: str) -> bool:
    """Return whether a text is an http or https URL with a host and a usable port."""
    try:
        address = urlsplit(url)
        return (
            url.startswith(("http://", "https://")) and bool(address.hostname) and address.port != 0
        )
    except ValueError:
        return False


def as_location(value: Any) -> str:
    """Return the text of a folder's name, a URL or a hub id, and refuse any other object."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    # TOML reads a folder's name such as 2024 or 2024-05-01 without quotes as a number or a date.
    if isinstance(value, str | int | float | date) and not isinstance(value, bool):
        return str(value)
    raise ValueError(f"expected a name or a path, not {briefly(value)}")


def _as_many(value: Any) -> Any:
    if value is None:
        return None
    items = value if isinstance(value, list | tuple) else [value]
    if not items:
        raise ValueError("expected at least one value")
    parts = [
        part.strip() if isinstance(part, str) else part
        for item in items
        for part in (item.split(",") if isinstance(item, str) else [item])
    ]
    _require_at_most(_MAX_VALUES, len(parts))
    return parts


many = BeforeValidator(_as_many)
"""Lets a list setting also take one value, or a string of values separated by commas."""


def _as_numbers(value: Any) -> Any:
    if value is None:
        return None
    found: list[Any] = []
    for part in _as_many(value):
        span = isinstance(part, str) and re.fullmatch(r"(\d+)-(\d+)", part)
        found += _expand_range(span) if span else [part]
        _require_at_most(_MAX_INDICES, len(found))
    return found


def _expand_range(span: re.Match[str]) -> range:
    # Unlike `int`, `float` reads any number of digits.
    first, last = map(float, span.groups())
    if max(first, last) > _MAX_INDEX:
        raise ValueError(f"expected a range within 0-{_MAX_INDEX}, not {briefly(span[0])}")
    if first > last:
        raise ValueError(f"expected a range that rises, not {briefly(span[0])}")
    return range(int(first), int(last) + 1)


numbers = BeforeValidator(_as_numbers)
"""Works like `many`, and also expands a range such as 10-12 to 10, 11 and 12."""

Index = Annotated[int, Field(ge=-_MAX_INDEX, le=_MAX_INDEX)]
"""The number of a layer or a head."""


def shortened(text: str, width: int = _MAX_QUOTED) -> str:
    """Cut the middle out of a user's text that is too long for a message."""
    return text if len(text) <= width else f"{text[: width // 2]}...{text[-width // 2 :]}"


def briefly(value: Any) -> str:
    """Quote a plain value for a message. Name any other object by its type."""
    if isinstance(value, int) and abs(value) >= 10**_MAX_QUOTED:
        return f"a number of more than {_MAX_QUOTED} digits"
    if value is None or isinstance(value, str | bytes | int | float):
        return shortened(repr(value))
    name = type(value).__name__
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"


def explain(error: ValidationError) -> str:
    """Describe pydantic's validation errors in one line."""
    problems = error.errors(include_url=False)
    # Pydantic also calls a list too short when it has refused each of its items.
    parents = {problem["loc"][:n] for problem in problems for n in range(len(problem["loc"]))}
    problems = [p for p in problems if not (p["type"] == "too_short" and p["loc"] in parents)]
    n_more = len(problems) - _MAX_PROBLEMS
    rest = f"; and {n_more:,} more" if n_more > 0 else ""
    return "; ".join(map(_explain_one, problems[:_MAX_PROBLEMS])) + rest


def _explain_one(problem: Mapping[str, Any]) -> str:
    key = shortened(repr(".".join(str(part) for part in problem["loc"]))[1:-1])
    match problem["type"]:
        case "extra_forbidden":
            return f"'{key}' is not a known setting"
        case "missing":
            return f"'{key}' is required"
        case "value_error":
            reason = shortened(str(problem["ctx"]["error"]).rstrip("."), 4 * _MAX_QUOTED)
            return f"{key}: {reason}" if key else reason
        case "too_short":
            return f"'{key}' should not be empty"
    expected = problem["msg"].removeprefix("Input ")
    subject = f"'{key}'" if key else "it"
    return f"{subject} {expected[0].lower()}{expected[1:]}, not {briefly(problem['input'])}"

"""Define the base class and the field types that all settings share."""

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from probestack.errors import ConfigError


class Settings(BaseModel):
    """The base of all settings. They are frozen and documented, and they refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "Settings") -> Self:
        """Validate `values`, reporting every mistake in one `ConfigError`."""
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


def expand_home(path: str | PathLike[str]) -> Path:
    """Expand a leading `~` or `~user`, as a shell does. An unknown user is refused."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ConfigError(
            f"The path {path} starts with the home folder of an unknown user; check the name, or "
            "put ./ before a file name that starts with ~."
        ) from None


def without_credentials(address: str) -> str:
    """Refuse an address with credentials, since settings reach manifests, logs and Prefect."""
    if re.match(r"\s*\w+://[^@]*:[^@]*@|\s*\w+://[^/]*@|\s*https?://.*\?", address):
        raise ValueError(
            "an address must hold no user, password or ?query; credentials come from the "
            "environment, such as HF_TOKEN, AWS_ACCESS_KEY_ID and OPENAI_API_KEY"
        )
    return address


Address = Annotated[str, AfterValidator(without_credentials)]


def _as_many(value: Any) -> Any:
    if value is None:
        return None
    items = value if isinstance(value, list | tuple | range) else [value]
    if not items:
        raise ValueError("expected at least one value")
    return [
        part.strip() if isinstance(part, str) else part
        for item in items
        for part in (item.split(",") if isinstance(item, str) else [item])
    ]


many = BeforeValidator(_as_many)
"""Lets a list setting also take one value, or a string of values separated by commas."""


def _as_numbers(value: Any) -> Any:
    def expand_range(part: Any) -> Any:
        span = isinstance(part, str) and re.fullmatch(r"(\d{1,4})-(\d{1,4})", part)
        if span and int(span[1]) > int(span[2]):
            raise ValueError(f"expected a range that rises, not {part!r}")
        return range(int(span[1]), int(span[2]) + 1) if span else [part]

    return None if value is None else [n for part in _as_many(value) for n in expand_range(part)]


numbers = BeforeValidator(_as_numbers)
"""Works like `many`, and also expands a range such as 10-12 to 10, 11 and 12."""


def explain(error: ValidationError) -> str:
    """Describe all of pydantic's validation errors in one line."""
    return "; ".join(_explain_one(problem) for problem in error.errors())


def _explain_one(problem: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    match problem["type"]:
        case "extra_forbidden":
            return f"'{key}' is not a known setting"
        case "missing":
            return f"'{key}' is required"
        case "value_error":
            reason = str(problem["ctx"]["error"]).rstrip(".")
            return f"{key}: {reason}" if key else reason
    expected = problem["msg"].removeprefix("Input ")
    return f"'{key}' {expected[0].lower()}{expected[1:]}, not {problem['input']!r}"

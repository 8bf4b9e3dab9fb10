"""What all settings share: they are frozen, documented, and refuse unknown keys."""

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from probestack.errors import ConfigError


class Settings(BaseModel):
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
        """Each of this class's settings, from the last layer that sets it."""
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
    """Settings reach manifests, logs and Prefect's server."""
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
"""For a list setting: one value, or values with commas between them, will do as well."""


def _as_numbers(value: Any) -> Any:
    def spelt_out(part: Any) -> Any:
        span = isinstance(part, str) and re.fullmatch(r"(\d{1,4})-(\d{1,4})", part)
        if span and int(span[1]) > int(span[2]):
            raise ValueError(f"expected a range that rises, not {part!r}")
        return range(int(span[1]), int(span[2]) + 1) if span else [part]

    return None if value is None else [n for part in _as_many(value) for n in spelt_out(part)]


numbers = BeforeValidator(_as_numbers)
"""Like `many`, and a range such as 10-12 stands for 10, 11 and 12."""


def explain(error: ValidationError) -> str:
    """Put pydantic's findings in one line."""
    return "; ".join(_explain_one(finding) for finding in error.errors())


def _explain_one(finding: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in finding["loc"])
    match finding["type"]:
        case "extra_forbidden":
            return f"'{key}' is not a known setting"
        case "missing":
            return f"'{key}' is required"
        case "value_error":
            reason = str(finding["ctx"]["error"]).rstrip(".")
            return f"{key}: {reason}" if key else reason
    expected = finding["msg"].removeprefix("Input ")
    return f"'{key}' {expected[0].lower()}{expected[1:]}, not {finding['input']!r}"

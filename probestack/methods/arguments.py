"""Check the types of the arguments that users pass to training, evaluation and detectors."""

from os import PathLike

from probestack.config.base import briefly
from probestack.errors import ConfigError


def require_path(argument: str, value: object, expected: str) -> None:
    """Refuse a value that is neither text nor a path. `expected` says what it should name."""
    if not isinstance(value, str | PathLike):
        raise ConfigError(f"Expected `{argument}` as {expected}, not {briefly(value)}.")


def require_optional_texts(**arguments: object) -> None:
    """Refuse any argument that is neither text nor None."""
    for argument, value in arguments.items():
        if not isinstance(value, str | None):
            raise ConfigError(f"Expected `{argument}` as text, not {briefly(value)}.")

"""Check the types of the arguments that users pass to training, evaluation and detectors."""

from os import PathLike

from probestack.errors import ConfigError


def describe_value(value: object) -> str:
    """Name a wrong value briefly. An object such as a loaded model is named only by its type."""
    if value is None or isinstance(value, str | int | float):
        return f"{value!r:.60}"
    return f"an object of type {type(value).__name__}"


def require_path(argument: str, value: object, expected: str) -> None:
    """Refuse a value that is neither text nor a path. `expected` says what it should name."""
    if not isinstance(value, str | PathLike):
        raise ConfigError(f"Expected `{argument}` as {expected}, not {describe_value(value)}.")


def require_optional_texts(**arguments: object) -> None:
    """Refuse any argument that is neither text nor None."""
    for argument, value in arguments.items():
        if not isinstance(value, str | None):
            raise ConfigError(f"Expected `{argument}` as text, not {describe_value(value)}.")

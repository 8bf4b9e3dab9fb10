"""Declare where a detector is served, who may call it, and how much it takes on."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from probestack.config.extract import GeneratorConfig

API_KEY_VARIABLE = "PROBESTACK_API_KEY"


class ServeConfig(GeneratorConfig):
    """The settings of `probestack serve`."""

    generator_model: Annotated[str | None, Field(min_length=1)] = None
    """Ask that server for the model of this name. The default is the one that each client names."""

    generator_timeout: PositiveFloat = 300
    """Give up on that server when it has been silent for this many seconds."""

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """Listen on this address. Any other than a loopback address needs an API key."""

    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """Listen on this port. With 0, a free one is chosen."""

    api_key: Annotated[str | None, Field(repr=False)] = None
    """Serve only the clients that send this key. The default is PROBESTACK_API_KEY, which other
    users of the machine cannot see."""

    max_body_bytes: PositiveInt = 2**20
    """Refuse a request whose body is larger than this."""

    max_prompt_tokens: PositiveInt | None = None
    """Refuse a prompt of more tokens than this. The model's context is always a limit."""

    max_queue: PositiveInt = 1024
    """Refuse a request while this many answers are waiting or being made."""

"""Declare which sites `capture` adds to a store, and how it runs the store's model."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from probestack.config.base import Address, Settings, as_location
from probestack.config.extract import Components, Count, EngineName, Layers, Positions


class CaptureConfig(Settings):
    """The sites to add. Every combination of the components, positions and layers is captured."""

    components: Components = None
    """Capture these components. The default is those that the store has."""

    positions: Positions = None
    """Capture these positions. The default is those that the store has."""

    layers: Layers = None
    """Capture these layers, counted from 0. Negative numbers count back from the last layer. The
    default is those that the store has."""

    model: Annotated[str, Field(min_length=1), BeforeValidator(as_location)] | None = None
    """Load the store's model from this folder, if it is no longer where it was. Another model is
    refused."""

    probe_store: Address | None = None
    """For a store that ITI decoded, take the shifts from this store. By default the folders beside
    the store are searched for them."""

    engine: EngineName | None = None
    """Run the model with this back end. The default, auto, uses packed if it matches stock on this
    model and device."""

    trust_remote_code: bool | None = None
    """Run the Python code that comes with the model, if it has any. Read that code first. It is off
    by default."""

    batch_size: Count = None
    """Read at most this many rows at once. The default is 256, if memory allows."""

"""From decoding settings, with their gaps, to those of one decoder."""

from typing import Any

from probestack.config.decoding import DecodingConfig
from probestack.errors import ConfigError, listed
from probestack.extract.decoders import DECODERS, REQUIRED, SAMPLING


def decoder_settings(config: DecodingConfig) -> dict[str, Any]:
    """With the decoder's defaults. A setting that would have no effect is refused."""
    name = config.decoder or "greedy"
    takes = DECODERS[name].defaults
    given = config.model_dump(include=set(DecodingConfig.model_fields), exclude_none=True)
    given.pop("decoder", None)
    if given.get("samples") == 0:
        if takes.get("samples"):
            raise ConfigError(f"The decoder '{name}' chooses among samples; give at least one.")
        # So that a data set can turn off what the experiment turns on.
        given = {key: value for key, value in given.items() if key not in SAMPLING}
    for key in sorted(given.keys() - takes.keys()):
        others = [other for other, kind in DECODERS.items() if key in kind.defaults]
        raise ConfigError(f"The decoder '{name}' takes no '{key}'; that is for {listed(others)}.")
    settings = {"decoder": name, **takes, **given}
    for key in (key for key, value in settings.items() if value is REQUIRED):
        raise ConfigError(f"The decoder '{name}' needs '{key}'; `extract --help` says what it is.")
    if not settings.get("samples") and (idle := sorted(given.keys() & SAMPLING.keys())):
        raise ConfigError(f"'{idle[0]}' is for sampled answers; give 'samples' too.")
    return settings


def early_layers(settings: dict[str, Any], n_layers: int) -> tuple[int, ...]:
    asked = settings.get("early_layers", ())
    layers = tuple(sorted(set(asked(n_layers) if callable(asked) else asked)))
    if layers and layers[-1] >= n_layers:
        raise ConfigError(f"Expected early layers from 0 to {n_layers - 1}, not {layers[-1]}.")
    return layers

from dataclasses import MISSING, fields
from importlib import import_module

import pytest

from probestack.config.decoding import DECODERS, DecodingConfig
from probestack.config.experiment import Experiment
from probestack.errors import ConfigError
from probestack.store.recipe import DecodingRecipe

ITI = {"decoder": "iti", "probe_store": "probed", "strength": 3, "heads": 4}
SAMPLING = {"samples": 4, "temperature": 0.5}


def settings_after(extract, model=None, data=None):
    experiment = {
        "out": "runs",
        "models": [{"name": "a/b", **(model or {})}],
        "extract": extract,
        "data": {"set": {"path": "questions.csv", **(data or {})}},
    }
    (store,) = Experiment.parse(experiment).stores()
    return store.extract.decoder_settings()


@pytest.mark.parametrize("layer", ["model", "data"])
@pytest.mark.parametrize(
    ("extract", "override", "expected"),
    [
        (ITI, {"decoder": "cad"}, {"strength": 1}),
        (ITI, {"decoder": "opera", "beams": 2}, {"strength": 1, "beams": 2}),
        (ITI, {"decoder": "greedy"}, {"samples": 0}),
        (ITI, {"decoder": "iti", "heads": 2}, {"strength": 3, "heads": 2}),
        (ITI, {"strength": 5}, {"strength": 5, "heads": 4}),
        (SAMPLING, {"decoder": "dola"}, {"repetition_penalty": 1.2}),
        (SAMPLING, {"decoder": "rerank", "detector": "d"}, SAMPLING),
        (SAMPLING, {"samples": 0}, {"samples": 0, "temperature": 1}),
        ({"decoder": "rerank", "detector": "d", **SAMPLING}, {"decoder": "greedy"}, SAMPLING),
        # Greedy takes no strength, so this one is meant for the decoders that overrides name.
        ({"strength": 2}, {"decoder": "cad"}, {"strength": 2}),
    ],
)
def test_switching_the_decoder_drops_the_old_ones_settings(extract, layer, override, expected):
    assert dict(settings_after(extract, **{layer: override})).items() >= expected.items()


def test_a_data_set_can_switch_a_decoder_that_its_model_chose():
    assert settings_after(SAMPLING, ITI, {"decoder": "cad"}).strength == 1


def test_a_setting_beside_the_wrong_decoder_is_still_refused():
    with pytest.raises(ConfigError, match="'cad' takes no 'beams'; that is for opera"):
        settings_after(ITI, data={"decoder": "cad", "beams": 2})


@pytest.mark.parametrize("name", DECODERS)
def test_a_declaration_gives_the_flags_the_recipe_and_the_decoders_fields(name):
    declared = DECODERS[name].model_fields
    for key, field in declared.items():
        assert field.description in DecodingConfig.model_fields[key].description
    decoder = import_module(f"probestack.engine.decoders.{name.replace('-', '_')}").DECODER
    needed = {f.name for f in fields(decoder) if f.init and f.default is MISSING}
    assert needed - {"shifts", "scorer"} <= declared.keys() & DecodingRecipe.model_fields.keys()

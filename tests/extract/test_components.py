"""Planning for models that lack a component, and what stays out of a store's identity."""

import pytest

from probestack.errors import ConfigError, StoreError
from probestack.extract import plan as planning
from probestack.extract.plan import plan_extraction
from probestack.store.manifest import Manifest
from tests.support.stores import questions, store_config


@pytest.fixture
def plan(tiny_model, tmp_path):
    return lambda **settings: plan_extraction(
        store_config(tiny_model, questions(10), tmp_path, **settings)
    )


@pytest.fixture
def hybrid(plan, monkeypatch):
    """Describe the model as having no MLP, and heads at its middle layer only."""
    info = plan().manifest.model
    changes = {
        "shapes": {name: shape for name, shape in info.shapes.items() if name != "mlp"},
        "layer_shapes": {"attention": (None, info.shapes["attention"], None)},
        "missing": {"mlp": "its blocks have only a mixer"},
    }
    monkeypatch.setattr(planning, "read_model_info", lambda _: info.model_copy(update=changes))


def test_the_default_is_what_the_model_has(plan, hybrid):
    planned = plan(positions="last")
    assert planned.manifest.recipe.capture.components == ("residual", "attention")
    assert planned.sizing.row_bytes == 2 * 32 * (3 + 1)
    assert planned.notes[-2:] == (
        "The component 'mlp' cannot be captured from this model, because its blocks have only a "
        "mixer.",
        "Only 1 of the 3 chosen layers have 'attention', so it is captured at layer 1.",
    )
    assert plan(layers=(0, 2)).manifest.recipe.capture.components == ("residual",)


def test_a_named_component_is_refused_with_what_can_be_had(plan, hybrid):
    with pytest.raises(ConfigError, match=r"only a mixer; choose from residual.* attention"):
        plan(components="mlp")
    with pytest.raises(
        ConfigError, match=r"has it only at layer 1; choose from residual, context_"
    ):
        plan(components="attention", layers=0)


def test_the_engine_and_trust_are_no_part_of_the_identity(plan):
    assert plan(engine="stock", trust_remote_code=True).manifest == plan().manifest


@pytest.mark.parametrize("field", ["adapter", "quantization"])
def test_an_adapter_or_a_quantisation_is_recorded_only_if_there_is_one(plan, field):
    manifest = plan().manifest
    assert field not in manifest.model_dump_json()
    model = manifest.recipe.model.model_copy(update={field: "some"})
    other = manifest.recipe.model_copy(update={"model": model})
    assert other.fingerprint != manifest.fingerprint
    with pytest.raises(StoreError, match=f"model.{field} = None, and this run has 'some'"):
        manifest.require_recipe(other, "here")
    stored = manifest.model_copy(update={"recipe": other}).model_dump_json()
    assert Manifest.model_validate_json(stored).recipe == other

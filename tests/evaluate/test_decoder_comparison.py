from dataclasses import replace
from pathlib import Path

import pytest

from probestack import ProbestackWarning
from probestack.evaluate.decoders import compare_decoders
from probestack.store.snapshot import Snapshot

SAVED = Path(__file__).parents[1] / "release_1/saved"


def with_prompt(name, **fields):
    store = Snapshot.open(SAVED / name)
    prompt = store.manifest.recipe.prompt.model_copy(update={"chat": True} | fields)
    recipe = store.manifest.recipe.model_copy(update={"prompt": prompt})
    return replace(store, manifest=store.manifest.model_copy(update={"recipe": recipe}))


def test_a_release_1_greedy_store_is_compared_with_a_new_store_of_the_same_flags():
    greedy = {"greedy": with_prompt("greedy")}
    table = compare_decoders(greedy | {"dola": with_prompt("dola", escape_control_tokens=True)})
    assert table.data["store", "against"].rows() == [("dola", "greedy")]
    assert "in only one of dola and greedy, from release 1, a control token" in table.note
    with pytest.warns(ProbestackWarning, match="its prompt differs"):
        assert compare_decoders(greedy | {"dola": with_prompt("dola", instruction="Go.")}) is None


def test_decoders_are_compared_only_at_the_same_thinking_budget():
    dola = Snapshot.open(SAVED / "dola")
    decoding = dola.manifest.recipe.decoding.model_copy(update={"thinking_budget": 8})
    recipe = dola.manifest.recipe.model_copy(update={"decoding": decoding})
    dola = replace(dola, manifest=dola.manifest.model_copy(update={"recipe": recipe}))
    with pytest.warns(ProbestackWarning, match="its thinking budget differs"):
        assert compare_decoders({"greedy": Snapshot.open(SAVED / "greedy"), "dola": dola}) is None

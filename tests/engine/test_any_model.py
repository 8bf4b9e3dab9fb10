"""Model types that differ in kind, each extracted to a store and compared with a plain pass.

`benchmarks/models.py` does the same for every causal type in transformers.
"""

from pathlib import Path

import pytest

from tests.support.survey import survey

EXACT = "exact", "exact", "exact"
KINDS = {
    "smollm3": ("packed", EXACT),  # Some layers have no rotary positions.
    "gpt_oss": ("packed", EXACT),  # It has attention sinks and experts.
    "deepseek_v3": ("packed", EXACT),  # Its latent attention has keys wider than its values.
    "gemma4": ("packed", EXACT),  # It is multimodal, and its heads' size differs by layer.
    "granitemoeshared": ("packed", EXACT),  # Its MLP is the sum of two modules.
    "qwen3_5_text": ("stock", EXACT),  # Most layers are gated delta networks.
    "lfm2": ("stock", EXACT),  # Some layers are convolutions.
    "nemotron_h": ("stock", EXACT),  # Each layer is one of Mamba, attention and an MLP.
    "bloom": ("stock", EXACT),  # It has ALiBi, and adds the residual inside its modules.
    "llama4_text": ("stock, one row at a time", EXACT),  # Its layers count positions.
    "mamba": ("stock, one row at a time", ("exact", "none", "none")),
    "rwkv": ("stock, one row at a time", ("exact", "exact", "none")),  # It ignores the mask.
}


@pytest.mark.parametrize("model_type", KINDS)
def test_stored_values_equal_a_plain_pass_and_the_docs_say_so(model_type, tmp_path):
    outcome = survey(model_type, tmp_path)
    assert (outcome.engine, tuple(outcome.components.values())) == KINDS[model_type]
    table = (Path(__file__).parents[2] / "docs/reference/model-types.md").read_text().splitlines()
    (row,) = (line for line in table if line.startswith("| ") and f"`{model_type}`" in line)
    assert row.startswith(f"| {outcome.engine} |")


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("hrm_text", "runs each layer several times"), ("xlm", "layers are not each one module")],
)
def test_a_model_whose_layers_cannot_be_found_is_refused_before_any_work(
    model_type, reason, tmp_path
):
    assert reason in survey(model_type, tmp_path).refusal
    assert not (tmp_path / "store").exists()

"""The text model of a checkpoint that also reads images."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from probestack.config.extract import ModelConfig
from probestack.models.loading import load_causal_model
from probestack.models.source import empty_model, find_model
from tests.support.tiny import GROUPED, VISION

QWEN_TEXT = {
    **GROUPED,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
CONFIGS = {
    # Transformers has no causal class for this type.
    "mistral3": {"text_config": {**GROUPED, "head_dim": 8}, "vision_config": VISION},
    # The causal class of this one holds only the text model.
    "qwen3_5": {"text_config": QWEN_TEXT, "vision_config": {**QWEN_VISION, "out_hidden_size": 32}},
}


@pytest.mark.parametrize("model_type", CONFIGS)
def test_it_gives_the_logits_of_the_whole_model_on_text(tmp_path, model_type):
    config = AutoConfig.for_model(model_type, **CONFIGS[model_type])
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.save_pretrained(tmp_path)
    source = find_model(ModelConfig(name=str(tmp_path)), None)
    model = load_causal_model(source, "float32", torch.device("cpu"))
    ids = torch.tensor([[1, 2, 3, 4]])
    torch.testing.assert_close(model(input_ids=ids).logits, whole(input_ids=ids).logits)
    assert empty_model(source).state_dict().keys() == model.state_dict().keys()

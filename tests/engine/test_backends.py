"""The stock back end against plain transformers, and the check that chooses a back end."""

from dataclasses import replace

import pytest
import torch
from transformers import BertConfig, BertLMHeadModel

from probestack.engine import choice
from probestack.engine.backends import packed
from probestack.engine.backends.inspection import UnsupportedError
from probestack.engine.choice import CANDIDATES, choose_backend
from probestack.engine.decoders.cad import Cad
from probestack.engine.decoders.dola import Dola
from probestack.engine.decoders.greedy import Sampling
from probestack.engine.requests import Budget, Request
from probestack.errors import ModelError, ProbestackError
from tests.support.engine import assert_equals_plain_pass, load_tiny, make_engine, random_prompts
from tests.support.plain import load_plain
from tests.support.shrink import save_shrunk_model
from tests.support.stores import assert_same_rows, extract_here, questions
from tests.support.tiny import save_tiny_model, tiny_tokenizer


@pytest.fixture(autouse=True)
def no_earlier_verdicts(tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "verdict_folder", lambda: tmp_path / "verdicts")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = save_shrunk_model(tmp_path_factory.mktemp("hybrid"), "lfm2")
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("backend", [name for name in CANDIDATES if name != "packed"])
@pytest.mark.parametrize("name", ["gemma2", "gpt2"])
def test_stock_samples_what_packed_samples_and_equals_a_plain_pass(tmp_path, name, backend):
    folder, sampling = save_tiny_model(tmp_path, name), Sampling(0.8, 50, 0.9)
    requests = [Request(prompt, seed=seed) for prompt in random_prompts(4) for seed in (None, 1, 2)]
    expected = make_engine(folder).generate(requests, sampling)
    found = make_engine(folder, Budget(rows=7), backend=backend).generate(requests, sampling)
    assert [each.ids for each in found.answers] == [each.ids for each in expected.answers]
    assert_equals_plain_pass(found, load_plain(folder), [each.prompt_ids for each in requests])


@pytest.mark.parametrize("decoder", [Cad(1.5), Dola((0, 2), 1.2)])
def test_decoders_on_stock_answer_as_on_packed(tiny_model, decoder):
    is_cad = isinstance(decoder, Cad)
    requests = [
        Request(prompt, unconditional_prompt_ids=prompt[9:] if is_cad else None)
        for prompt in random_prompts(6)
    ]
    on_packed, on_stock = (
        make_engine(tiny_model, Budget(rows=8), backend=name).generate(requests, decoder).answers
        for name in ("packed", "stock")
    )
    assert [each.ids for each in on_stock] == [each.ids for each in on_packed]


def test_stock_does_not_pad_short_prompts_to_a_long_one(tiny_model):
    engine, fed = make_engine(tiny_model, backend="stock"), []
    embeddings = engine.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: fed.append(args[0].numel()))
    engine.generate([Request([1] * 1000), *map(Request, random_prompts(20))])
    assert sum(fed) < 2000


def test_a_verdict_is_kept_for_one_model_and_dtype(tiny_model, tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr(choice, "check_backend", checked.append)
    other = save_tiny_model(tmp_path / "other", seed=1)
    for folder, dtype, n_checks in [
        (tiny_model, "float32", 1),
        (tiny_model, "float32", 1),
        (tiny_model, "float16", 2),
        (other, "float32", 3),
    ]:
        assert choose_backend(load_tiny(folder, dtype)).name == "packed"
        assert len(checked) == n_checks


def test_a_torn_or_unwritable_verdict_costs_only_a_check(tiny_model, tmp_path, monkeypatch):
    model = load_tiny(tiny_model)
    choose_backend(model)
    (path,) = (tmp_path / "verdicts").iterdir()
    path.write_text('{"packed": nu')
    assert choose_backend(model).name == "packed"
    monkeypatch.setattr(choice, "verdict_folder", lambda: path / "not a folder")
    assert choose_backend(model).name == "packed"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_packed_attention_costs_speed_and_not_correctness(tiny_model, monkeypatch, dtype):
    class SeeingLaterKeys(packed.BlockAttention):
        def add(self, block, cached):
            super().add(replace(block, offsets=block.offsets + block.n_keys), cached)

    monkeypatch.setattr(packed, "BlockAttention", SeeingLaterKeys)
    model = load_tiny(tiny_model, dtype)
    chosen = choose_backend(model)
    assert chosen.name == "stock"
    assert "not on 'packed', because its results differ from a plain pass's by" in chosen.note
    with pytest.raises(ModelError, match=r"packed engine cannot run this 'llama'.*--engine stock"):
        choose_backend(model, "packed")


def test_a_failed_trial_is_not_remembered(tiny_model):
    model = load_tiny(tiny_model)
    embeddings = model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, args, out: out if len(out) == 1 else 1 / 0):
        chosen = choose_backend(model, "stock")
    assert "not on 'stock', because a trial failed" in chosen.note
    assert choose_backend(model, "stock").name == "stock"


def test_a_rows_recurrent_state_counts_towards_its_memory(tmp_path):
    backend = CANDIDATES["stock"](load_tiny(save_shrunk_model(tmp_path, "mamba2")))
    config = backend.model.config
    state = config.num_hidden_layers * config.num_heads * config.head_dim * config.state_size
    assert backend.cache_bytes(1) >= 4 * state


def test_a_window_too_long_for_the_check_is_still_known(tmp_path):
    folder = save_tiny_model(tmp_path, "gemma2", sliding_window=4096)
    layers = CANDIDATES["packed"](load_tiny(folder)).layers.values()
    assert [layer.window for layer in layers] == [4096, None, 4096]


def test_an_unknown_attention_argument_rules_packed_out(tiny_model):
    model = load_tiny(tiny_model)
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"far_decay": 0.5}), with_kwargs=True
    )
    with pytest.raises(UnsupportedError, match="unknown argument 'far_decay'"):
        CANDIDATES["packed"](model)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_sees_later_tokens_is_refused(dtype):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 32}
    config = BertConfig(vocab_size=259, num_hidden_layers=2, initializer_range=0.2, **sizes)
    with pytest.raises(ModelError, match="only on the tokens before it"):
        choose_backend(BertLMHeadModel(config).eval().to(dtype))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decoder": "opera"}, "'opera' needs the packed engine.*convolutional layers"),
        ({"decoder": "opera", "engine": "stock"}, "leave out --engine stock"),
        ({"engine": "packed"}, "convolutional layers; use --engine auto"),
    ],
)
def test_a_run_that_needs_packed_is_refused_before_its_store_is_made(
    hybrid, tmp_path, settings, message
):
    with pytest.raises(ProbestackError, match=message):
        extract_here(hybrid, questions(20), tmp_path / "store", **settings)
    assert not (tmp_path / "store").exists()


def test_a_decoder_says_what_it_needs_of_the_engine_that_was_chosen(tmp_path):
    folder = save_shrunk_model(tmp_path / "bloom", "bloom")
    tiny_tokenizer().save_pretrained(folder)
    with pytest.raises(ModelError, match=r"'opera' needs the packed engine.*in a way of its own"):
        extract_here(folder, questions(20), tmp_path / "store", decoder="opera")


def test_on_a_real_model_packed_and_stock_make_the_same_store(tmp_path):
    name, data = "HuggingFaceTB/SmolLM2-135M", "examples/demo-questions.jsonl"
    for engine in "packed", "stock":
        extract_here(name, data, tmp_path / engine, reading={"limit": 6}, shots=1, engine=engine)
    assert_same_rows(tmp_path / "stock", tmp_path / "packed", exactly=False)

"""Extract a store from a tiny random model of a causal type, and compare it with a plain pass.

The plain side shares no code with probestack. It takes `residual` from transformers' own hidden
states, and finds the other components by the names of their modules.
"""

import warnings
from dataclasses import dataclass, field

import numpy as np
import polars as pl
import torch
from transformers import AutoModelForCausalLM

from probestack import open_store
from probestack.cluster.worker_state import release
from probestack.engine.choice import choose_backend
from probestack.engine.runner import load_model
from probestack.errors import ProbestackError
from probestack.models.source import ModelSource
from probestack.store.snapshot import Snapshot
from tests.support.shrink import save_shrunk_model
from tests.support.stores import extract_here
from tests.support.tiny import tiny_tokenizer

COMPONENTS = "residual", "mlp", "attention"
POSITIONS = "last", "prompt_last", "least_likely", "max", "answer_mean", "tokens"
ROWS = pl.DataFrame(
    {
        "question": ["Why?", "Who wrote it?", "Who wrote that long book?", "Where is it now?"] * 2,
        "response": [None] * 4 + ["No.", "A poet did.", "She", "In a small town by the sea"],
        "answer": "Nobody",
    }
).with_row_index("id")

# The first of these that a block has is its MLP's output. A plus joins modules that are summed.
MLP_MODULES = """post_feedforward_layernorm post_mlp_layernorm post_ffn_norm post_norm2
    mlp.dense_4h_to_h ffn.down_proj mlp feed_forward ffn mlp_block block_sparse_moe+shared_mlp
    block_sparse_moe fc2 output.dense"""
HEAD_PROJECTIONS = """self_attn.o_proj self_attn.o_a_proj self_attn.out_proj self_attn.dense
    attn.c_proj attn.out_proj attn.Wo attn.attention.out_proj attention.dense attention.output.dense
    self_attention.dense multi_head_attention.dense norm_attn_norm.attn.out_proj mixer.o_proj
    temporal_block.o_proj shared_transf.self_attn.o_proj shared_transformer.self_attn.o_proj"""
RECURRENT_MIXERS = "Delta", "Lightning"


@dataclass
class Outcome:
    """What became of one model type. A component is "exact", "none" or "refused"."""

    model_type: str
    engine: str = ""
    components: dict = field(default_factory=dict)
    refusal: str = ""
    can_be_shrunk: bool = True


def survey(model_type, folder):
    """Return the outcome for one type. Any wrong value, or any unclear error, is raised."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            plain = _save_and_load(model_type, folder / "model")
        except Exception:
            return Outcome(model_type, can_be_shrunk=False)
        try:
            return _compare(model_type, plain, folder)
        except ProbestackError as error:
            return Outcome(model_type, refusal=str(error))
        finally:
            release()


def _save_and_load(model_type, folder):
    tiny_tokenizer().save_pretrained(save_shrunk_model(folder, model_type))
    plain = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    plain(input_ids=torch.arange(10, 20)[None], use_cache=False)
    return plain


def _compare(model_type, plain, folder):
    settings = {"shots": 0, "max_new_tokens": 5, "positions": POSITIONS}
    extract_here(folder / "model", ROWS, folder / "store", **settings)
    store = open_store(folder / "store")
    info = Snapshot.open(folder / "store").manifest.model
    samples = store.samples()
    rows = [plain_row(plain, *ids) for ids in samples.select("prompt_ids", "response_ids").rows()]
    for row, expected in zip(samples.iter_rows(named=True), rows, strict=True):
        np.testing.assert_allclose(row["token_logprobs"], expected["logprobs"], atol=2e-3)
        if row["finish_reason"] != "given":
            assert (expected["margins"] < 1e-3).all(), "A generated token is not the likeliest."
    components = {}
    for component in COMPONENTS:
        layers = sorted(rows[0][component])
        if component in info.missing:
            is_absent = info.missing[component].startswith("its layers have no")
            assert not (is_absent and layers), f"The model does have {component}."
            components[component] = "none" if is_absent else "refused"
            continue
        assert list(info.layers_with(component, range(info.n_layers))) == layers, component
        for layer in layers:
            _compare_site(store, rows, component, layer)
        components[component] = "exact"
    engine = choose_backend(
        load_model(ModelSource(str(folder / "model"), "sha256:"), "float32")
    ).name
    return Outcome(model_type, engine, components)


def _compare_site(store, rows, component, layer):
    by_row = [positions_of(row[component][layer], row) for row in rows]
    for position in POSITIONS:
        expected = np.concatenate([values[position] for values in by_row])
        stored = np.asarray(store.activations(component, position, layer=layer))
        # Float16 rounds to one part in 2**11. Float32's own noise follows the layer's scale.
        np.testing.assert_allclose(
            stored.reshape(expected.shape),
            expected,
            rtol=2**-10,
            atol=1e-4 * np.abs(expected).max(),
            err_msg=f"{component}/{position} at layer {layer}",
        )


def positions_of(states, row):
    n = row["n_prompt"]
    answer = states[n:] if len(states) > n else states[-1:]
    least_likely = n - 1 + (int(row["logprobs"].argmin()) if len(states) > n else 0)
    return {
        "last": states[-1:],
        "prompt_last": states[n - 1 : n],
        "least_likely": states[least_likely][None],
        "max": states.max(0, keepdims=True),
        "answer_mean": answer.mean(0, keepdims=True),
        "tokens": states[n:],
    }


def blocks_of(model):
    """Return the longest list of layers that holds most of the weights of the text model."""
    lists = [
        module
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList)
        and path.split(".")[-1] in ("layers", "layer", "h", "blocks")
        and not any(word in path for word in ("vision", "audio", "visual", "whisper", "image"))
    ]
    return max(lists, key=lambda layers: sum(each.numel() for each in layers.parameters()))


def _modules_named(block, names):
    modules = dict(block.named_modules())
    if type(modules.get("mixer")).__name__.endswith(("MLP", "MoE")):
        modules["mlp"] = modules["mixer"]
    found = (name.split("+") for name in names.split())
    paths = next((paths for paths in found if all(path in modules for path in paths)), [])
    return [modules[path] for path in paths]


def _is_recurrent(block):
    return any(
        word in type(getattr(block, "self_attn", None)).__name__ for word in RECURRENT_MIXERS
    )


@torch.no_grad()
def plain_row(model, prompt_ids, answer_ids):
    """Return each component's (token, feature) states by layer, and the answer's statistics."""
    ids, n = torch.tensor([[*prompt_ids, *answer_ids]]), len(prompt_ids)
    seen, hooks = {name: {} for name in COMPONENTS}, []

    def keep(component, layer, tensors):
        tensor = tensors if isinstance(tensors, torch.Tensor) else tensors[0]
        if tensor.ndim == 4 and tensor.shape[1:3] == ids.shape:  # The streams come first.
            tensor = tensor.permute(1, 2, 0, 3)
        states = tensor.reshape(ids.shape[1], -1).numpy().copy()
        seen[component][layer] = seen[component].get(layer, 0) + states

    for layer, block in enumerate(blocks_of(model)):
        outputs = [("residual", block), *(("mlp", m) for m in _modules_named(block, MLP_MODULES))]
        for name, module in outputs:
            hooks += [module.register_forward_hook(lambda _, __, y, a=(name, layer): keep(*a, y))]
        for module in [] if _is_recurrent(block) else _modules_named(block, HEAD_PROJECTIONS):
            hooks += [
                module.register_forward_pre_hook(lambda _, x, n=layer: keep("attention", n, x))
            ]
    logits = model(input_ids=ids, use_cache=False).logits[0, n - 1 : -1].double()
    for hook in hooks:
        hook.remove()
    logprobs = logits.log_softmax(-1)
    chosen = logprobs[range(len(answer_ids)), list(answer_ids)]
    margins = logprobs.amax(-1) - chosen
    return seen | {"n_prompt": n, "logprobs": chosen.numpy(), "margins": margins.numpy()}

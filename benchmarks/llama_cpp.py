"""Answer prompts with llama.cpp's server: unquantised, batched, and capturing nothing.

It needs `llama-server`, and the package `gguf` to write the model's file.
"""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import peers
import torch
from torch import Tensor
from transformers import AutoTokenizer

_OPENER = build_opener(ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    """A running server, which batches the requests of its slots."""

    url: str
    job: peers.Job
    n_slots: int

    def cache_in_every_slot(self, prefix: list[int]) -> None:
        for slot in range(self.n_slots if prefix else 0):
            self._complete(prompt=prefix, n_predict=1, id_slot=slot)

    def answer_all(self, prompts: peers.Prompts) -> list[peers.Result]:
        with ThreadPoolExecutor(self.n_slots) as clients:
            return list(clients.map(self._answer, prompts))

    def _answer(self, prompt: list[int]) -> peers.Result:
        reply = self._complete(
            prompt=prompt, n_predict=self.job.max_new_tokens, stop=self.job.stop_strings
        )
        return self.job.up_to_end(reply["tokens"]), {}

    def _complete(self, **fields: Any) -> Any:
        greedy = {"samplers": ["top_k"], "top_k": 1}
        body = fields | greedy | {"return_tokens": True, "response_fields": ["tokens"]}
        with _OPENER.open(Request(f"{self.url}/completion", json.dumps(body).encode())) as reply:
            return json.load(reply)


@contextmanager
def serving(
    job: peers.Job, n_slots: int, n_tokens: int, program: list[str], dtype: str
) -> Iterator[Server]:
    """Start a server on loopback, whose slots each hold `n_tokens` and keep their last prompt.

    `program` is the server's command with any options of the user's, and `dtype` is that of the
    model's matrices.
    """
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with TemporaryDirectory() as folder:
        _write_gguf(job.model, path := Path(folder, "model.gguf"), dtype)
        command = [
            *(*program, "--model", path, "--offline", "--host", "127.0.0.1", "--port", port),
            *("--threads", torch.get_num_threads(), "--threads-http", n_slots + 1),
            *("--parallel", n_slots, "--ctx-size", n_slots * n_tokens, "--cache-ram", 0),
        ]
        with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
            try:
                _wait_until_ready(process, url := f"http://127.0.0.1:{port}")
                yield Server(url, job, n_slots)
            finally:
                process.terminate()


def _wait_until_ready(process: subprocess.Popen, url: str) -> None:
    while process.poll() is None:
        with suppress(OSError), _OPENER.open(f"{url}/health"):
            return
        time.sleep(0.2)
    raise SystemExit(f"Failed: {process.args}")


def _write_gguf(model: Any, path: Path, dtype: str) -> None:
    """Write a Llama with a byte-level tokenizer, such as SmolLM2. Norms stay in float32."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, AutoTokenizer.from_pretrained(config.name_or_path))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        is_rotated = name.endswith(("q_proj.weight", "k_proj.weight"))
        values = _interleaved(weight, config.head_dim) if is_rotated else weight
        array = (
            values.detach().float().cpu().numpy().astype(dtype if values.ndim > 1 else "float32")
        )
        writer.add_tensor(names.get_name(name, [".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: Any, tokenizer: Any) -> None:
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)


def _interleaved(weight: Tensor, head_size: int) -> Tensor:
    """Reorder each head's rows: llama.cpp rotates neighbours, and transformers the two halves."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)

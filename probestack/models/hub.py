"""Download a model from the Hugging Face hub, or find it in the cache.

Only the files that transformers itself would fetch are asked for. Offline, a request for any other
file of the repository would fail, although transformers has cached all that the model needs.
"""

import json
from pathlib import Path

from probestack.errors import ModelError, first_line
from probestack.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_CONFIG_FILES = (
    "generation_config.json",
    "chat_template.jinja",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_VOCABULARY_FILES = ("vocab.*", "merges.txt", "*.model", "tekken.json")
"""The files that a tokenizer is built from when there is no `tokenizer.json`."""

_CODE_FILES = ("*.py", "*.tiktoken")

_CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""The files that weights are loaded by, in transformers' order of preference."""


def download_settings(name: str, revision: str | None) -> Path:
    """Download the files that say what kind of model it is, from a commit, a branch or a tag.

    Their folder is named by the commit. The default is that of `main`.
    """
    return _download(name, revision, ADAPTER_CONFIG, "tokenizer_config.json")


def download_config(name: str, commit: str, with_code: bool = False) -> Path:
    """Download the configuration and the tokenizer, and return their folder."""
    folder = _download(name, commit, *_CONFIG_FILES, *_CODE_FILES * with_code)
    if with_code or not (folder / "tokenizer.json").exists():
        _download(name, commit, *_VOCABULARY_FILES)
    return folder


def download_weights(name: str, commit: str, is_adapter: bool = False) -> None:
    """Download the first checkpoint that the repository has, with its shards if it has any."""
    for checkpoint in ADAPTER_WEIGHTS if is_adapter else _CHECKPOINTS:
        if (path := _download(name, commit, checkpoint) / checkpoint).exists():
            if path.suffix == ".json":
                _download(name, commit, *_shard_names(path))
            return


def _shard_names(index: Path) -> set[str]:
    try:
        return set(json.loads(index.read_bytes())["weight_map"].values())
    except (ValueError, KeyError):
        raise ModelError(f"{index} does not list the model's weights; check the model.") from None


def _download(name: str, revision: str | None, *patterns: str) -> Path:
    """Download `config.json` and the top-level files that match, and return their folder."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    wanted = ["config.json", *patterns]
    try:
        with disable_progress_bars():
            folder = snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"
            )
    except GatedRepoError:
        raise ModelError(
            f"The model '{name}' is gated; accept its terms on its page of the Hugging Face hub, "
            "and log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except (OSError, ValueError) as error:
        raise ModelError(
            f"The model '{name}' is not a folder, and cannot be fetched from the Hugging Face hub "
            f"({first_line(error)}); check its name and your connection, and log in with "
            "`hf auth login` if it is private."
        ) from None
    return Path(folder)

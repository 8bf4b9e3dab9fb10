"""Find a model, pin its revision, and load its tokenizer and its configuration."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from probestack.config.base import expand_home
from probestack.config.extract import ModelConfig
from probestack.errors import ModelError, first_line
from probestack.models import hub
from probestack.models.configuration import build_without_weights, read_config
from probestack.store.recipe import ModelRecipe
from probestack.store.records import sha256

# These files and the weights make up a folder's hash, which stores hold, so neither list may
# change. Other JSON files are left out, so that results saved beside a model do not change it.
_CONFIG_FILES = [
    *("*config.json", "*.index.json", "chat_template.json", "*.jinja"),
    *("tokenizer*.json", "*_tokens*.json", "tekken.json", "vocab.*", "merges.txt", "*.model"),
]
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_HASHED = "sha256:"

# A tekken.json does not say which tokens start and end a text. Mistral's models all use these.
_TEKKEN_TOKENS: dict[str, Any] = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}


@dataclass(frozen=True)
class ModelSource:
    """A model at a pinned revision, on the Hugging Face hub or in a folder."""

    path: str
    """A hub id, or a folder's absolute path."""
    revision: str
    """A hub commit, or `sha256:` and the hash of the folder."""
    download: str | None = field(default=None, compare=False)
    """Where the driver has put a hub model. A worker that sees it there need not ask the hub."""

    @property
    def is_folder(self) -> bool:
        return self.revision.startswith(_HASHED)

    @property
    def name(self) -> str:
        return Path(self.path).name if self.is_folder else self.path

    @property
    def identity(self) -> dict[str, str]:
        return {"model": self.name, "revision": self.revision}

    def recipe(self, dtype: str) -> ModelRecipe:
        """Return what a store records to identify this model."""
        return ModelRecipe(name=self.name, revision=self.revision, dtype=dtype)

    def settings_folder(self) -> Path:
        """Return a folder with the configuration and tokenizer, though perhaps not the weights."""
        return self._local_folder() or hub.download_config(self.path, self.revision)

    def _local_folder(self) -> Path | None:
        if self.is_folder:
            return Path(self.path)
        return Path(self.download) if self.download and _has_weights(Path(self.download)) else None

    def fetched(self) -> "ModelSource":
        """Download the weights if need be, and return a source that knows where they are."""
        return replace(self, download=str(self.weights_folder()))

    def weights_folder(self) -> Path:
        """Return a folder with the whole model, downloading the weights if need be."""
        folder = self.settings_folder()
        if not self._local_folder():
            hub.download_weights(self.path, self.revision)
        if not _has_weights(folder):
            expected = " or ".join(_WEIGHT_FILES)
            raise ModelError(f"The model {self.path} has no weights: expected {expected}.")
        return folder

    def weight_bytes(self) -> int:
        """Return the size of the checkpoint, downloading it if need be."""
        folder = self.weights_folder()
        return max(sum(p.stat().st_size for p in folder.glob(each)) for each in _WEIGHT_FILES)

    def local_files(self) -> tuple[Path, ...]:
        """Return a file from each of the model's folders, which workers must be able to see."""
        return (Path(self.path, "config.json"),) if self.is_folder else ()


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)


def find_model(model: ModelConfig, stored: ModelRecipe | None) -> ModelSource:
    """Pin a revision. A store's own hub model keeps its commit, and the hub is not asked."""
    folder = expand_home(model.name)
    if folder.is_dir():
        source = ModelSource(str(folder.resolve()), _HASHED + _hash_folder(folder))
        source.weights_folder()
        return source
    if model.name.startswith((".", "/", "~")) or model.name.count("/") > 1:
        raise ModelError(f"There is no model folder {model.name}; check the path.")
    same = stored and stored.name == model.name and model.revision in (None, stored.revision)
    if stored and same and not stored.revision.startswith(_HASHED):
        return ModelSource(model.name, stored.revision)
    return ModelSource(model.name, hub.resolve_commit(model.name, model.revision))


def _hash_folder(folder: Path) -> str:
    paths = sorted(
        {path for pattern in (*_CONFIG_FILES, *_WEIGHT_FILES) for path in folder.glob(pattern)}
    )
    hashes = {path.name: _hash_file(path, path.stat().st_ctime_ns) for path in paths}
    return sha256(json.dumps(hashes).encode())


@cache
def _hash_file(path: Path, changed_at: int) -> str:
    """Hash a file. The cache saves doing so again for each of a model's data sets."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load_tokenizer(source: ModelSource) -> Any:
    """Load the model's tokenizer, with the same interface whichever files it comes from."""
    from transformers import AutoTokenizer

    folder = source.settings_folder()
    only_tekken = (folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists()
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder,
            trust_remote_code=False,
            # Where mistral-common is installed, transformers would pick Mistral's own class, which
            # has neither the chat template nor a table of added tokens.
            mistral_format=False,
            **_TEKKEN_TOKENS if only_tekken else {},
        )
    # The tokenizers library raises a bare Exception for a file that it cannot parse.
    except Exception as error:
        raise ModelError(
            f"Cannot load the tokenizer of {source.path}: {first_line(error)}."
        ) from None
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(f"The model {source.path} has no tokenizer; save one beside its weights.")
    return tokenizer


def empty_model(source: ModelSource) -> Any:
    """Build the model on the meta device, which gives its modules and sizes without any weights."""
    return build_without_weights(read_config(source.settings_folder(), source.path), source.path)

"""Find a model, pin its revision, and load its tokenizer and its configuration."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from probestack.config.base import expand_home
from probestack.config.extract import ModelConfig
from probestack.errors import ModelError, first_line
from probestack.models import adapters, hub, revisions
from probestack.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from probestack.models.configuration import build_without_weights, read_config
from probestack.models.own_code import OwnCode, UntrustedCodeError
from probestack.models.quantization import describe_quantization, require_quantizer
from probestack.models.revisions import HASHED, WEIGHT_FILES
from probestack.store.recipe import ModelRecipe

_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "tokenizer.model"

# A tekken.json does not say which tokens start and end a text. Mistral's models all use these.
_TEKKEN_TOKENS: dict[str, Any] = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """A model that the caller has in memory, with its tokenizer."""

    model: Any
    tokenizer: Any


@dataclass(frozen=True)
class ModelSource:
    """A model or a PEFT adapter at a pinned revision, on the Hugging Face hub or in a folder."""

    path: str
    """A hub id, or a folder's absolute path."""
    revision: str
    """A hub commit, or `sha256:` and the hash of the folder. It also covers an adapter's base model
    and any code that is run, for which a commit is followed by `+` and a hash."""
    download: str | None = field(default=None, compare=False)
    """Where the driver has put a hub model. A worker that sees it there need not ask the hub."""
    base: "ModelSource | None" = None
    """For an adapter, the model that it is applied to."""
    runs_own_code: bool = False
    """Whether the classes that come with it are used. Only a caller's consent ever sets this."""
    quantization: str | None = None
    """How its weights are quantised, if they are, as in `bitsandbytes nf4`."""
    loaded: LoadedModel | None = None
    """The model itself, if the caller has loaded it. No file of it is then read."""

    @property
    def is_folder(self) -> bool:
        return self.revision.startswith(HASHED)

    @property
    def is_saved_here(self) -> bool:
        """Whether `path` is a local folder from which this very model can be loaded."""
        return self.is_folder and not (self.loaded and self.revision.endswith(revisions.IN_MEMORY))

    @property
    def name(self) -> str:
        return Path(self.path).name if self.is_folder else self.path

    @property
    def identity(self) -> dict[str, str]:
        return {"model": self.name, "revision": self.revision}

    @property
    def checkpoint(self) -> "ModelSource":
        """The whole model: an adapter's base, or else this one."""
        return self.base or self

    def recipe(self, dtype: str) -> ModelRecipe:
        """Return what a store records to identify this model."""
        # A base's folder is not named, so that it can be renamed like any other model's.
        base = self.base and f"{'' if self.base.is_folder else self.base.path}@{self.base.revision}"
        return ModelRecipe(
            name=self.name,
            revision=self.revision,
            dtype=dtype,
            adapter=base,
            quantization=self.checkpoint.quantization,
        )

    def settings_folder(self) -> Path:
        """Return a folder with the model's config.json, though perhaps not with its weights."""
        return self.checkpoint.own_folder()

    def own_folder(self) -> Path:
        """Return a folder with the settings, tokenizer and code of this model or adapter itself."""
        commit = revisions.commit_of(self.revision)
        return self._local_folder() or hub.download_config(self.path, commit, self.runs_own_code)

    def _local_folder(self) -> Path | None:
        if self.is_folder:
            return Path(self.path)
        folder = Path(self.download) if self.download else None
        return folder if folder and self._weights_in(folder) else None

    def fetched(self) -> "ModelSource":
        """Download the weights if need be, and return a source that knows where they are."""
        if self.loaded:
            return self
        base = self.base and self.base.fetched()
        return replace(self, download=str(self.weights_folder()), base=base)

    def weights_folder(self) -> Path:
        """Return a folder with its own weights, not its base's, downloading them if need be."""
        folder = self.own_folder()
        if not self._local_folder():
            hub.download_weights(self.path, revisions.commit_of(self.revision), bool(self.base))
        if not self._weights_in(folder):
            expected = " or ".join(ADAPTER_WEIGHTS if self.base else WEIGHT_FILES)
            raise ModelError(f"The model {self.path} has no weights: expected {expected}.")
        return folder

    def _weights_in(self, folder: Path) -> list[Path]:
        """Return the weight files of the first format that the folder has."""
        patterns = ADAPTER_WEIGHTS if self.base else WEIGHT_FILES
        return next(filter(None, (list(folder.glob(pattern)) for pattern in patterns)), [])

    def weight_bytes(self) -> int:
        """Return the size of the weights, downloading them if need be."""
        own = sum(path.stat().st_size for path in self._weights_in(self.weights_folder()))
        return own + (self.base.weight_bytes() if self.base else 0)

    def local_files(self) -> tuple[Path, ...]:
        """Return a file from each of the model's folders, which workers must be able to see."""
        own = Path(self.path, ADAPTER_CONFIG if self.base else "config.json")
        return (own,) * self.is_folder + (self.base.local_files() if self.base else ())

    def require_packages(self) -> None:
        """Refuse an adapter or a quantised checkpoint that cannot be loaded here."""
        if self.base:
            adapters.require_peft(self.path)
        require_quantizer(self.settings_folder(), self.checkpoint.path)


def find_model(model: ModelConfig, stored: ModelRecipe | None) -> ModelSource:
    """Pin a revision. A store's own hub model keeps its commit, and the hub is not asked for one.

    `stored` never allows a model's own code to run. Only `model.trust_remote_code` does.
    """
    source, folder = _locate(model, stored)
    if folder is None:
        return source
    if adapters.is_adapter(folder):
        source = _as_adapter(source, folder, model, stored)
    else:
        source = replace(source, quantization=describe_quantization(folder))
    if source.is_folder:
        source.weights_folder()
    return _with_own_code(source, folder, bool(model.trust_remote_code), stored)


def _locate(model: ModelConfig, stored: ModelRecipe | None) -> tuple[ModelSource, Path | None]:
    """Pin the model's own files, and return a folder with its settings.

    There is no folder if the store was made with just these files, and so says all about them.
    """
    folder, revision = expand_home(model.name), None
    if folder.is_dir():
        path, revision = str(folder.resolve()), revisions.hash_model(folder)
    elif model.name.endswith(".gguf"):
        raise ModelError(
            f"{model.name} is a GGUF file, which cannot be loaded; give the model that it was made "
            "from, and take the answers from a server with --generator if they must be the file's."
        )
    elif model.name.startswith((".", "/", "~")) or model.name.count("/") > 1:
        raise ModelError(f"There is no model folder {model.name}; check the path.")
    else:
        path, revision = model.name, _stored_commit(model, stored)
    if stored and revision == stored.revision:
        return ModelSource(path, stored.revision, quantization=stored.quantization), None
    if not folder.is_dir():
        folder = hub.download_settings(path, revision or model.revision)
    return ModelSource(path, revision or folder.name), folder


def _stored_commit(model: ModelConfig, stored: ModelRecipe | None) -> str | None:
    if not stored or stored.name != model.name or stored.revision.startswith(HASHED):
        return None
    commit = revisions.commit_of(stored.revision)
    return commit if model.revision in (None, commit, stored.revision) else None


def _as_adapter(
    source: ModelSource, folder: Path, model: ModelConfig, stored: ModelRecipe | None
) -> ModelSource:
    """Find an adapter's base model. A store's own adapter keeps the base that it began with."""
    if source.is_folder and any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES):
        raise ModelError(
            f"{source.path} holds both a whole model and an adapter, which may or may not be "
            "merged into it already; move one of them to another folder."
        )
    adapters.require_servable(folder, source.path)
    name, wanted = adapters.base_of(folder, source.path)
    earlier = None
    if stored and stored.adapter:
        stored_name, _, stored_revision = stored.adapter.rpartition("@")
        earlier = ModelRecipe(name=stored_name, revision=stored_revision, dtype=stored.dtype)
        # The adapter may name a branch, which has moved since.
        wanted = None if stored_name == name else wanted
    base = _find_base(
        source.path, model.model_copy(update={"name": name, "revision": wanted}), earlier
    )
    own = revisions.hash_adapter(folder) if source.is_folder else source.revision
    return replace(source, revision=revisions.extended(own, base=base.revision), base=base)


def _find_base(adapter: str, model: ModelConfig, stored: ModelRecipe | None) -> ModelSource:
    try:
        if (folder := _locate(model, stored)[1]) and adapters.is_adapter(folder):
            raise ModelError(f"{model.name} is an adapter too; merge it into its own base first.")
        return find_model(model, stored)
    except UntrustedCodeError:
        raise
    except ModelError as error:
        raise ModelError(
            f"Cannot use the base model that the {ADAPTER_CONFIG} of {adapter} names. {error}"
        ) from None


def _with_own_code(
    source: ModelSource, folder: Path, trusted: bool, stored: ModelRecipe | None
) -> ModelSource:
    """Use the model's own code if that is allowed, unless the store was made without it."""
    code = OwnCode.of(folder, only_tokenizer=bool(source.base))
    if not code.references or (stored and stored.revision == source.revision):
        return source
    # A hub model's commit covers its code already.
    files = code.files(folder) if source.is_folder else []
    revision = revisions.extended(source.revision, code=revisions.hash_files(files))
    if trusted:
        code.require_beside_the_model(source.path)
        return replace(source, revision=revision, runs_own_code=True)
    if code.is_needed or (stored and stored.revision == revision):
        raise UntrustedCodeError.of(source.path)
    return source


def load_tokenizer(source: ModelSource) -> Any:
    """Load the model's tokenizer, with the same interface whichever files it comes from."""
    from transformers import AutoTokenizer

    if source.loaded:
        return source.loaded.tokenizer
    options: dict[str, Any] = {}
    folder = source.own_folder()
    if source.base:
        if not any((folder / name).exists() for name in _TOKENIZER_FILES):
            return load_tokenizer(source.base)
        options["config"] = _read_config(source.base)
    only_tekken = (folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists()
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder,
            trust_remote_code=source.runs_own_code,
            # Where mistral-common is installed, transformers would pick Mistral's own class, which
            # has neither the chat template nor a table of added tokens.
            mistral_format=False,
            **options | (_TEKKEN_TOKENS if only_tekken else {}),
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


def shared_tokenizer(source: ModelSource) -> Any:
    """Return the tokenizer, loading it once for planning and extracting. Nobody may change it."""
    # A cache would keep the caller's model in memory.
    return source.loaded.tokenizer if source.loaded else _last_tokenizer(source)


_last_tokenizer = lru_cache(maxsize=1)(load_tokenizer)


def empty_model(source: ModelSource) -> Any:
    """Build the model on the meta device, which gives its modules and sizes without any weights.

    It has neither an adapter nor quantised layers, which change no module's input or output shape.
    """
    if source.loaded:
        return source.loaded.model
    source.require_packages()
    whole = source.checkpoint
    return build_without_weights(_read_config(whole), whole.path, whole.runs_own_code)


def _read_config(source: ModelSource) -> Any:
    return read_config(source.settings_folder(), source.path, source.runs_own_code)

"""What a store is: one model under one prompt and decoder. Written once, when it is made."""

import json
from collections.abc import Iterator
from typing import Any

from probestack.errors import ModelError, StoreError
from probestack.store.commits import unwritable
from probestack.store.files import TEMPORARY_SUFFIX, Files
from probestack.store.records import Fields, Record, digest_of

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class ModelRecipe(Fields):
    name: str
    """A hub id, or a folder's own name. For people only: the revision is what identifies it."""
    revision: str
    """A hub commit, or `sha256:` and the hash of a folder's weights, tokenizer and settings."""
    dtype: str

    def require_same(self, probes_of: str, used_with: str, revision: str) -> None:
        """Refuse to use this model's probes with another."""
        if revision != self.revision:
            raise ModelError(
                f"The probes of {probes_of} are for {self.name} at {self.revision[:19]}, and "
                f"{used_with} is at {revision[:19]}; they fit only the same model."
            )


class Example(Fields):
    question: str
    answer: str
    context: str | None = None
    group: str | None = None
    """The question's group in the input, if it came from there. That group is not extracted."""


class PromptRecipe(Fields):
    task: str
    chat: bool
    thinking: bool = False
    instruction: str
    template: str
    shots: int
    examples: tuple[Example, ...]

    def describe(self) -> str:
        style = "chat template" if self.chat else "plain text"
        from_rows = any(example.group for example in self.examples)
        source = " from the training rows, which are not probed" if from_rows else ""
        return f"{self.task}, {style}, {self.shots} example{'s' * (self.shots != 1)}{source}"


class DecodingRecipe(Fields):
    decoder: str = "greedy"
    max_new_tokens: int
    stop: tuple[str, ...]
    samples: int = 0
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    sample_seed: int = 0
    strength: float | None = None
    heads: int = 0
    early_layers: tuple[int, ...] = ()
    repetition_penalty: float = 1.0
    beams: int = 1
    guide: str | None = None
    """A hash of the probes that the decoder was handed."""

    def describe(self) -> str:
        """Such as `cad (strength 1)`."""
        chosen = self.model_dump(
            exclude={"decoder", "max_new_tokens", "stop", "guide"}, exclude_defaults=True
        )
        parts = [f"{key.replace('_', ' ')} {_shown(value)}" for key, value in chosen.items()]
        return f"{self.decoder} ({', '.join(parts)})" if parts else self.decoder


def _shown(value: float | tuple[int, ...]) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else f"{value:g}"


class CaptureRecipe(Fields):
    components: tuple[str, ...]
    positions: tuple[str, ...]
    layers: tuple[int, ...]
    sample_activations: bool = False


class Recipe(Fields):
    """All that decides a row's values. Rows, hardware, batch size and workers do not."""

    model: ModelRecipe
    prompt: PromptRecipe
    decoding: DecodingRecipe
    capture: CaptureRecipe

    @property
    def fingerprint(self) -> str:
        """Fields at their default are left out, so that a later release can add some."""
        return digest_of(self._fields(exclude_defaults=True))

    def _fields(self, exclude_defaults: bool = False) -> dict[str, dict[str, Any]]:
        unnamed = {"model": {"name"}}
        return self.model_dump(mode="json", exclude=unnamed, exclude_defaults=exclude_defaults)

    def differences(self, other: "Recipe") -> Iterator[tuple[str, Any, Any]]:
        """Each field that differs, with this recipe's value and the other's."""
        theirs = other._fields()
        for part, fields in self._fields().items():
            for field, value in fields.items():
                if value != theirs[part][field]:
                    yield f"{part}.{field}", value, theirs[part][field]


class ModelFacts(Fields):
    """Enough to plan more rows without the model at hand."""

    architecture: str
    has_chat_template: bool
    n_layers: int
    n_parameters: int
    context_tokens: int
    cache_values_per_token: int
    shapes: dict[str, tuple[int, ...]]
    """By component: (feature,) or (head, head_feature)."""


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    fingerprint: str
    recipe: Recipe
    model: ModelFacts
    samples_schema: dict[str, str]
    default_labels: str
    model_folder: str | None = None
    """For a model that is a folder: where it lay, as seen from the store."""

    @classmethod
    def describe(cls, recipe: Recipe, **fields: Any) -> "Manifest":
        return cls(fingerprint=recipe.fingerprint, recipe=recipe, **fields)

    def require_recipe(self, recipe: Recipe, location: str) -> None:
        if self.recipe.fingerprint != self.fingerprint:
            raise StoreError(
                f"The store {location} was made with settings that this probestack does not know; "
                "upgrade probestack to add to it."
            )
        for field, stored, asked in self.recipe.differences(recipe):
            if field == "decoding.guide":
                stored, asked = (f"the probes with the hash {each}" for each in (stored, asked))
            if field == "model.revision":
                stored, asked = (
                    f"{r.model.name}@{r.model.revision}" for r in (self.recipe, recipe)
                )
            raise StoreError(
                f"The store {location} was made with {field} = {stored!r:.150}, and this run has "
                f"{asked!r:.150}; use the store's setting, or write to another folder."
            )


def find_manifest(files: Files) -> Manifest | None:
    """The store's manifest, or None where there is no store."""
    if not {MANIFEST, "plans", "commits"} & set(files.names("")):
        return None
    refuse_newer_format(files, MANIFEST, FORMAT_VERSION)
    return Manifest.read(files, MANIFEST)


def refuse_newer_format(files: Files, path: str, known: int) -> None:
    # Before the checksum, which a later format may compute in another way.
    try:
        version = int(json.loads(files.read(path))["format_version"])
    except (OSError, ValueError, LookupError, TypeError):
        return
    if version > known:
        raise StoreError(
            f"{files.location} has the newer format {version}, and this probestack "
            f"reads up to format {known}; upgrade probestack."
        )


def require_vacant(files: Files) -> None:
    """A new store must not mix with a user's own files. Hidden ones and drafts do not count."""
    others = [
        name
        for name in files.names("")
        if not name.startswith(".") and not name.endswith(TEMPORARY_SUFFIX) and name != "lost+found"
    ]
    if others and MANIFEST not in others:
        raise StoreError(
            f"{files.location} is not a store, and holds other files such as '{others[0]}'; "
            "write to a new or empty folder."
        )


def create_store(files: Files, manifest: Manifest) -> None:
    """Make the store, or join the one that is there if it has the same recipe."""
    try:
        created = manifest.create(files, MANIFEST)
        if created and files.create(MANIFEST, files.read(MANIFEST)):
            files.remove(MANIFEST)
            raise StoreError(
                f"The server of {files.location} ignores conditional puts, so two writers could "
                "damage a store there; use a server that honours If-None-Match."
            )
    except OSError as error:
        raise unwritable(files, MANIFEST, error) from None
    if not created:
        Manifest.read(files, MANIFEST).require_recipe(manifest.recipe, files.location)

"""Define the manifest, which records a store's model, prompt and decoder, and is written once."""

import json
from typing import Any

from probestack.errors import StoreError
from probestack.sites import ArrayName
from probestack.store.commits import unwritable
from probestack.store.files import TEMPORARY_SUFFIX, Files
from probestack.store.recipe import CaptureRecipe, ModelInfo, Recipe
from probestack.store.records import Record

FORMAT_VERSION = 2
"""The newest format that this release reads. A store has the lowest one that can describe it."""
MANIFEST = "manifest.json"


class Manifest(Record):
    format_version: int = 1
    fingerprint: str
    recipe: Recipe
    model: ModelInfo
    samples_schema: dict[str, str]
    default_labels: str
    model_folder: str | None = None
    """For a model in a local folder, the path from the store to that folder at extraction."""
    reader_version: int = 1
    """The version of the rules by which the question file is read, so that a store keeps its rows
    when those rules improve. Release 1 read by version 1, and did not record it."""

    @classmethod
    def describe(cls, recipe: Recipe, model: ModelInfo, **fields: Any) -> "Manifest":
        """Build the manifest of a new store, with the recipe's fingerprint."""
        # Release 1 would take an array's n-th layer for the recipe's n-th, and padding for values.
        is_uneven = model.layer_shapes or recipe.capture.component_layers
        is_regular = not is_uneven and set(recipe.capture.components) <= set(model.shapes)
        return cls(
            format_version=1 if is_regular else 2,
            fingerprint=recipe.fingerprint,
            recipe=recipe,
            model=model,
            **fields,
        )

    @property
    def arrays(self) -> dict[ArrayName, tuple[int, ...]]:
        """The arrays that extraction writes, each with the layers that it holds."""
        return self.arrays_of(self.recipe.capture)

    def arrays_of(self, capture: CaptureRecipe) -> dict[ArrayName, tuple[int, ...]]:
        """Return each combination of components and positions, with the layers that have it."""
        return {
            ArrayName(component, position): layers
            for component in capture.components
            if (layers := self.model.layers_with(component, capture.layers_of(component)))
            for position in capture.positions
        }

    def require_recipe(self, recipe: Recipe, location: str) -> None:
        """Refuse a recipe that differs from the store's, naming the first field that differs."""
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
            can_add = field.startswith("capture.") and field != "capture.sample_activations"
            hint = " `probestack capture` adds sites to a store." * can_add
            raise StoreError(
                f"The store {location} was made with {field} = {stored!r:.150}, and this run has "
                f"{asked!r:.150}; use the store's setting, or write to another folder.{hint}"
            )


def find_manifest(files: Files) -> Manifest | None:
    """Read the store's manifest, or return None if there is no store."""
    if not {MANIFEST, "plans", "commits"} & set(files.names("")):
        return None
    refuse_newer_format(files, MANIFEST, FORMAT_VERSION)
    return Manifest.read(files, MANIFEST)


def refuse_newer_format(files: Files, path: str, known: int) -> None:
    """Refuse a record whose format version is higher than `known`."""
    # The version is read before the checksum, which a later format may compute in another way.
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
    """Refuse to create a store among a user's own files. Hidden files and drafts do not count."""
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
    """Create the store, or join the existing one if it has the same recipe."""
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

"""A detector's folder: `detector.json` and `weights.safetensors`."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import safetensors.numpy

from probestack.errors import DamagedStoreError, StoreError
from probestack.methods.rules import DecisionRule
from probestack.methods.scoring import ProbeGroup, SavedProbes
from probestack.store.files import Files, files_at
from probestack.store.manifest import MANIFEST, refuse_newer_format
from probestack.store.recipe import Recipe
from probestack.store.records import Record, read_committed, sha256
from probestack.store.runs import WEIGHTS_FILE, weights_file

FORMAT_VERSION = 1
DESCRIPTION_FILE = "detector.json"
_VALIDATION = "validation"


class DetectorManifest(Record):
    format_version: int = FORMAT_VERSION
    method: str
    labels: str
    test_metrics: dict[str, Any]
    recipe: Recipe
    context_tokens: int
    model_folder: str | None
    """For a model that is a folder: where it lay, as seen from the detector."""
    rule: DecisionRule
    early_rule: DecisionRule | None
    probes: tuple[ProbeGroup, ...] = ()
    weights_sha256: str = ""


@dataclass(frozen=True)
class SavedDetector:
    manifest: DetectorManifest
    probes: list[SavedProbes]
    validation: dict[str, np.ndarray]
    """For each validation row: `labels`, `scores` and, with an early rule, `early_scores`."""

    def write(self, files: Files) -> None:
        """The description comes last, so a folder that has one is whole."""
        parts = {_VALIDATION: self.validation} | {
            str(number): probes.weights for number, probes in enumerate(self.probes)
        }
        weights = weights_file(
            {f"{part}/{name}": array for part in parts for name, array in parts[part].items()}
        )
        for name in files.names(""):
            # These very weights are what an interrupted export leaves.
            if name != WEIGHTS_FILE or files.read(name) != weights:
                raise StoreError(
                    f"{files.location} already holds '{name}', and nothing is overwritten; "
                    "export to a new or empty folder."
                )
        files.write(WEIGHTS_FILE, weights)
        rest = {"probes": tuple(p.group for p in self.probes), "weights_sha256": sha256(weights)}
        self.manifest.model_copy(update=rest).create(files, DESCRIPTION_FILE)

    @classmethod
    def read(cls, location: str | PathLike[str]) -> "SavedDetector":
        files = files_at(location)
        if DESCRIPTION_FILE not in (names := files.names("")):
            hint = "it is a store, so export one from it" if MANIFEST in names else "check the path"
            raise StoreError(f"There is no detector at {files.location}; {hint}.")
        refuse_newer_format(files, DESCRIPTION_FILE, FORMAT_VERSION)
        try:
            manifest = DetectorManifest.read(files, DESCRIPTION_FILE)
            weights = read_committed(files, WEIGHTS_FILE)
            if sha256(weights) != manifest.weights_sha256:
                raise DamagedStoreError(files.location, WEIGHTS_FILE, "does not match its checksum")
        except DamagedStoreError as error:
            raise StoreError(
                f"The detector {files.location} is damaged: {error.path} {error.fault}; "
                "export it again."
            ) from None
        parts: dict[str, dict[str, np.ndarray]] = {}
        for key, array in safetensors.numpy.load(weights).items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = array
        probes = [SavedProbes(group, parts[str(n)]) for n, group in enumerate(manifest.probes)]
        return cls(manifest, probes, parts[_VALIDATION])

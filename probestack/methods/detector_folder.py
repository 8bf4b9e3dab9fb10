"""Write and read a detector's folder, which holds `detector.json` and `weights.safetensors`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import safetensors.numpy

from probestack.errors import DamagedStoreError, StoreError
from probestack.methods.familiarity.profile import ProfileLimits, RowProfile
from probestack.methods.recalibration import Recalibration
from probestack.methods.rules import DecisionRule
from probestack.methods.scoring import ProbeGroup, SavedProbes
from probestack.methods.spans.model import SpanRule
from probestack.store.files import TEMPORARY_SUFFIX, Files, files_at
from probestack.store.manifest import MANIFEST, refuse_newer_format
from probestack.store.recipe import Recipe
from probestack.store.records import Record, read_committed, sha256
from probestack.store.runs import WEIGHTS_FILE, weights_file

FORMAT_VERSION = 2
"""The newest format. A detector has it only if release 1 would score with it wrongly."""
DETECTOR_FILE = "detector.json"
_VALIDATION, _PROFILE = "validation", "profile"
_DRAFT = re.compile(
    rf"({re.escape(DETECTOR_FILE)}|{re.escape(WEIGHTS_FILE)})\.[0-9a-f]{{12}}"
    + re.escape(TEMPORARY_SUFFIX)
)

_Parts = dict[str, Mapping[str, np.ndarray]]


class DetectorManifest(Record):
    """The contents of `detector.json`: the method, its decision rules and the store's recipe."""

    format_version: int = 1
    method: str
    labels: str
    test_metrics: dict[str, Any]
    recipe: Recipe
    context_tokens: int
    model_folder: str | None
    """The path from the detector's folder to the model, if the model is a folder."""
    rule: DecisionRule | SpanRule
    early_rule: DecisionRule | None
    """The rule of `fused-early`, if the run had it."""
    context_share: float | None = None
    """The share of the training and validation rows with a context. Release 1 left it out."""
    profile: ProfileLimits | None = None
    """The limits beyond which a row is unfamiliar. Release 1 left them out."""
    recalibration: Recalibration | None = None
    """The map that `recalibrate` has put after the method's probabilities."""
    restates: bool = False
    """Whether a given answer is restated in the model's own style before it is rated."""
    probes: tuple[ProbeGroup, ...] = ()
    weights_sha256: str = ""

    @property
    def threshold(self) -> float:
        """The probability at or above which an answer is flagged."""
        if self.recalibration:
            return self.recalibration.threshold
        return self.rule.probability_threshold


@dataclass(frozen=True)
class SavedDetector:
    """Everything that a detector's folder holds."""

    manifest: DetectorManifest
    probes: list[SavedProbes]
    validation: dict[str, np.ndarray]
    """The validation rows' `labels` and `scores`.

    It also has their `logits` if the rule has logits, and `early_scores` if there is an early rule.
    """
    profile: RowProfile | None = None

    def write(self, files: Files) -> None:
        """Write the folder, replacing what an interrupted export left there and nothing else.

        The manifest is written last, so a folder that has one is complete. Until then a marker,
        named by the weights' hash, tells the next export that these weights are not a user's.
        """
        parts: _Parts = {str(number): probes.weights for number, probes in enumerate(self.probes)}
        parts[_VALIDATION] = self.validation
        weights = _weights_of(parts | {_PROFILE: self.profile.arrays if self.profile else {}})
        names = files.names("")
        for name in names:
            if not _is_leftover(files, name, names, weights, parts):
                raise _occupied(files, name)
        files.write(marker := _marker(weights), b"")
        files.replace(WEIGHTS_FILE, weights)
        rest = {
            "profile": self.profile and self.profile.limits,
            "probes": tuple(p.group for p in self.probes),
            "weights_sha256": sha256(weights),
        }
        created = self.manifest.model_copy(update=rest).create(files, DETECTOR_FILE)
        drafts = filter(_DRAFT.fullmatch, files.names(""))
        # The marker goes last, so that an export that is stopped here can be finished.
        for name in sorted(drafts, key=lambda name: name == marker):
            files.remove(name)
        if not created:
            raise _occupied(files, DETECTOR_FILE)

    @classmethod
    def read(cls, location: str | PathLike[str]) -> "SavedDetector":
        """Read the detector in a folder or at a URL, and verify its checksums."""
        files = files_at(location)
        if DETECTOR_FILE not in (names := files.names("")):
            hint = "it is a store, so export one from it" if MANIFEST in names else "check the path"
            raise StoreError(f"There is no detector at {files.location}; {hint}.")
        refuse_newer_format(files, DETECTOR_FILE, FORMAT_VERSION)
        try:
            manifest = DetectorManifest.read(files, DETECTOR_FILE)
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
        profile = RowProfile(manifest.profile, parts[_PROFILE]) if manifest.profile else None
        return cls(manifest, probes, parts[_VALIDATION], profile)


def refuse_occupied(files: Files) -> None:
    """Refuse a folder that `write` is sure to refuse, before the work of making a detector."""
    names = files.names("")
    is_unfinished = any(map(_DRAFT.fullmatch, names))
    for name in names:
        if not (
            _DRAFT.fullmatch(name) or (is_unfinished and name in (DETECTOR_FILE, WEIGHTS_FILE))
        ):
            raise _occupied(files, name)


def _weights_of(parts: _Parts) -> bytes:
    return weights_file(
        {f"{part}/{name}": array for part in parts for name, array in parts[part].items()}
    )


def _marker(weights: bytes) -> str:
    return f"{DETECTOR_FILE}.{sha256(weights)[:12]}{TEMPORARY_SUFFIX}"


def _is_leftover(files: Files, name: str, names: list[str], weights: bytes, parts: _Parts) -> bool:
    """Return whether an interrupted export left this file, so that it may be written again."""
    if name == WEIGHTS_FILE:
        found = files.read(name)
        # Release 1 wrote no marker and no profile, and could leave the first part of the weights.
        is_begun = weights.startswith(found) or _weights_of(parts).startswith(found)
        return is_begun or (_marker(found) in names and DETECTOR_FILE not in names)
    if name == DETECTOR_FILE:
        # This very export was stopped just before it removed its marker.
        return _marker(weights) in names
    return bool(_DRAFT.fullmatch(name))


def _occupied(files: Files, name: str) -> StoreError:
    return StoreError(
        f"{files.location} already holds '{name}', and nothing is overwritten; "
        "give a new or empty folder."
    )

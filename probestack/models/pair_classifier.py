"""Run a model that reads two texts together, such as one for NLI or for similarity."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from probestack.errors import ModelError, first_line, listed
from probestack.models.source import ModelSource, load_tokenizer

Pair = tuple[str, str]

_TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class PairClassifier:
    """A sequence classifier for pairs of texts. Its weights are loaded at first use."""

    source: ModelSource

    def __post_init__(self) -> None:
        if self.source.base:
            raise ModelError(f"{self.source.name} is an adapter, and not a classifier of pairs.")

    @cached_property
    def classes(self) -> dict[str, int]:
        """The index of each class, by its name in lower case."""
        return {name.lower(): index for index, name in self._config.id2label.items()}

    def require_nli(self, *needed: str) -> None:
        """Refuse a model that does not have all of these classes."""
        for name in (name for name in needed if name not in self.classes):
            raise ModelError(
                f"{self.source.name} is not an NLI model: its classes are {listed(self.classes)}, "
                f"and none is '{name}'."
            )

    def fit(self, pairs: Sequence[Pair]) -> list[bool]:
        """Say for each pair whether the model can read it without truncation."""
        encoded = self._tokenizer(list(pairs), verbose=False).input_ids
        return [len(ids) <= self._limit for ids in encoded]

    def logits(self, pairs: Sequence[Pair]) -> np.ndarray:
        """Return the logits, as (pair, class). A pair that is too long has its longer text cut."""
        import torch

        truncation = {"truncation": True, "max_length": self._limit}
        lengths = [len(ids) for ids in self._tokenizer(list(pairs), **truncation).input_ids]
        by_length = sorted(range(len(pairs)), key=lambda index: -lengths[index])
        logits = np.empty((len(pairs), len(self.classes)), np.float32)
        start = 0
        while start < len(by_length):
            indices = by_length[
                start : start + max(1, _TOKENS_AT_ONCE // lengths[by_length[start]])
            ]
            batch = self._tokenizer(
                [pairs[index] for index in indices], padding=True, return_tensors="pt", **truncation
            )
            with torch.inference_mode():
                logits[indices] = self._model(**batch.to(self._model.device)).logits.cpu().numpy()
            start += len(indices)
        return logits

    @cached_property
    def _config(self) -> Any:
        from transformers import AutoConfig

        try:
            return AutoConfig.from_pretrained(
                self.source.settings_folder(), trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise ModelError(
                f"Cannot read the model {self.source.name}: {first_line(error)}."
            ) from None

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.source)

    @cached_property
    def _limit(self) -> int:
        return min(self._tokenizer.model_max_length, self._config.max_position_embeddings)

    @cached_property
    def _model(self) -> Any:
        import torch
        from transformers import AutoModelForSequenceClassification

        from probestack.models.checkpoint import load_checkpoint
        from probestack.models.loading import best_device

        folder = self.source.weights_folder()
        model: Any = load_checkpoint(
            AutoModelForSequenceClassification, folder, dtype=torch.float32
        )
        return model.to(best_device())

"""A model that reads two texts together, such as one for NLI or for similarity."""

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
    """Its weights are loaded at the first pair."""

    source: ModelSource

    @cached_property
    def classes(self) -> dict[str, int]:
        return {name.lower(): index for index, name in self._config.id2label.items()}

    def require_nli(self, *needed: str) -> None:
        for name in (name for name in needed if name not in self.classes):
            raise ModelError(
                f"{self.source.name} is not an NLI model: its classes are {listed(self.classes)}, "
                f"and none is '{name}'."
            )

    def fit(self, pairs: Sequence[Pair]) -> list[bool]:
        """Whether each can be read whole."""
        encoded = self._tokenizer(list(pairs), verbose=False).input_ids
        return [len(ids) <= self._limit for ids in encoded]

    def logits(self, pairs: Sequence[Pair]) -> np.ndarray:
        """(pair, class). Of a pair that is too long, the longer text loses its end."""
        import torch

        cut = {"truncation": True, "max_length": self._limit}
        lengths = [len(ids) for ids in self._tokenizer(list(pairs), **cut).input_ids]
        waiting = sorted(range(len(pairs)), key=lambda index: -lengths[index])
        logits = np.empty((len(pairs), len(self.classes)), np.float32)
        start = 0
        while start < len(waiting):
            some = waiting[start : start + max(1, _TOKENS_AT_ONCE // lengths[waiting[start]])]
            batch = self._tokenizer(
                [pairs[index] for index in some], padding=True, return_tensors="pt", **cut
            )
            with torch.inference_mode():
                logits[some] = self._model(**batch.to(self._model.device)).logits.cpu().numpy()
            start += len(some)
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
        from transformers.utils import logging

        from probestack.models.loading import best_device

        logging.disable_progress_bar()
        model = AutoModelForSequenceClassification.from_pretrained(
            self.source.weights_folder(), dtype=torch.float32, trust_remote_code=False
        )
        return model.to(best_device()).eval()

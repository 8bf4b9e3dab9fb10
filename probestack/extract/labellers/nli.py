"""The `nli` labeller: a response is right if, as an answer, it entails a reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from probestack.config.extract import ModelConfig
from probestack.config.label import LabelConfig
from probestack.errors import ConfigError, ModelError, listed
from probestack.extract.labellers.base import Answer, Prepared, Verdict
from probestack.extract.models import ModelSource, find_model, load_tokenizer

DEFAULT_MODEL = "facebook/bart-large-mnli"
_ENTAILED_ABOVE = 0.5
_PAIRS_AT_ONCE = 16

Pair = tuple[str, str]


def prepare(config: LabelConfig) -> Prepared:
    if config.labeller_endpoint:
        raise ConfigError("The nli labeller runs its model here; only judge takes an endpoint.")
    source = find_model(ModelConfig(name=config.labeller_model or DEFAULT_MODEL), None)
    return Prepared(_Entailment(source), source.identity, costly=True)


def pairs_of(answer: Answer) -> dict[Pair, str]:
    """(premise, hypothesis) to its reference. Aliases that differ only in case count once."""
    references = {reference.casefold(): reference for reference in reversed(answer.references)}

    def stated(text: str) -> str:
        return f"{answer.question} The answer is: {text}".strip()

    return {(stated(answer.response), stated(text)): text for text in references.values()}


@dataclass(frozen=True)
class _Entailment:
    source: ModelSource

    def __call__(self, answers: Sequence[Answer]) -> list[Verdict]:
        pairs = [pairs_of(answer) if answer.response.strip() else {} for answer in answers]
        chances = self._chances(list(dict.fromkeys(pair for own in pairs for pair in own)))
        return [_verdict(own, chances) for own in pairs]

    def _chances(self, pairs: list[Pair]) -> dict[Pair, float]:
        """The probability of entailment, for the pairs that fit the model whole."""
        if not pairs:
            return {}
        import torch

        tokenizer, model, entailment = self._loaded
        limit = min(tokenizer.model_max_length, model.config.max_position_embeddings)
        lengths = dict(zip(pairs, map(len, tokenizer(pairs, verbose=False).input_ids), strict=True))
        fitting = sorted(
            (pair for pair in pairs if lengths[pair] <= limit), key=lengths.__getitem__
        )
        chances: list[float] = []
        for start in range(0, len(fitting), _PAIRS_AT_ONCE):
            batch = tokenizer(
                fitting[start : start + _PAIRS_AT_ONCE], padding=True, return_tensors="pt"
            )
            with torch.inference_mode():
                chances += (
                    model(**batch.to(model.device)).logits.softmax(-1)[:, entailment].tolist()
                )
        return dict(zip(fitting, chances, strict=True))

    @cached_property
    def _loaded(self) -> tuple[Any, Any, int]:
        import torch
        from transformers import AutoConfig, AutoModelForSequenceClassification
        from transformers.utils import logging

        from probestack.extract.engine.loading import best_device

        config = AutoConfig.from_pretrained(self.source.settings_folder(), trust_remote_code=False)
        classes = {name.lower(): index for index, name in config.id2label.items()}
        if "entailment" not in classes:
            raise ModelError(
                f"{self.source.name} is not an NLI model: its classes are {listed(classes)}, and "
                "none is 'entailment'."
            )
        logging.disable_progress_bar()
        model = AutoModelForSequenceClassification.from_pretrained(
            self.source.weights_folder(), dtype=torch.float32, trust_remote_code=False
        )
        return load_tokenizer(self.source), model.to(best_device()).eval(), classes["entailment"]


def _verdict(references: dict[Pair, str], chances: dict[Pair, float]) -> Verdict:
    if not references:
        return Verdict(hallucinated=True)
    best = max(references, key=lambda pair: chances.get(pair, -1))
    right = chances.get(best, -1) > _ENTAILED_ABOVE
    if not right and not references.keys() <= chances.keys():
        return Verdict(hallucinated=None, raw="(too long for the NLI model)")
    return Verdict(hallucinated=not right, score=chances[best], raw=references[best])

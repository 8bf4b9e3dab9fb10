"""Identify a tokenizer's tokens, so that a store's token ids can be given to another model."""

from typing import Any

from probestack.store.recipe import Vocabulary
from probestack.store.records import digest_of


def vocabulary_of(tokenizer: Any, size: int | None = None) -> Vocabulary:
    """Describe a tokenizer's tokens, or only those whose ids are below `size`."""
    tokens = sorted((index, token) for token, index in tokenizer.get_vocab().items())
    size = size or tokens[-1][0] + 1
    return Vocabulary(size=size, digest=digest_of([pair for pair in tokens if pair[0] < size]))


def has_vocabulary(tokenizer: Any, vocabulary: Vocabulary) -> bool:
    """Say whether each id means the same to this tokenizer. Fine-tuning may have added others."""
    return vocabulary_of(tokenizer, vocabulary.size) == vocabulary

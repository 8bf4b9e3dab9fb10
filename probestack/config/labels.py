"""Declare how answers are labelled, and which uncertainty scores are computed."""

from typing import Annotated, Literal

from probestack.config.base import Address, Settings, many

Equivalence = Literal["strict", "lenient", "uncontradicted"]


class LabelConfig(Settings):
    """The labeller that decides which answers are hallucinated."""

    labeller: str | None = None
    """Label the answers with this labeller. An extraction's default is match, or the labeller that
    suits its task."""

    labeller_model: str | None = None
    """Give nli, judge or spans this model, as a hub id or a folder. With an endpoint, give the
    model's name there."""

    labeller_endpoint: Address | None = None
    """Have judge or spans send the answers to the OpenAI-compatible API at this base URL. The key
    is read from OPENAI_API_KEY."""


class UncertaintyConfig(Settings):
    """The uncertainty scores to compute, and the helper models that they use."""

    scores: Annotated[tuple[str, ...] | None, many] = None
    """Compute the scores with these names, or all. The default is those that need no helper model,
    and those whose helper model is named."""

    nli_model: str | None = None
    """Use this model for semantic entropy and selfcheck-nli. The default is
    cross-encoder/nli-deberta-v3-large."""

    similarity_model: str | None = None
    """Use this model for TokenSAR, SentSAR and SAR. The default is
    cross-encoder/stsb-roberta-large."""

    judge_model: str | None = None
    """Use this model for selfcheck-prompt. The default is Qwen/Qwen2.5-7B-Instruct."""

    equivalence: Equivalence = "strict"
    """Two answers mean the same if each entails the other (strict), if one does and neither
    contradicts (lenient), or if neither contradicts (uncontradicted)."""

    where: str | None = None
    """Score only the questions whose main answer meets this SQL condition."""

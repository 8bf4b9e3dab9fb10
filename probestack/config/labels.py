"""Who says which answers are hallucinated."""

from typing import Annotated, Literal

from probestack.config.base import Address, Settings, many

Equivalence = Literal["strict", "lenient", "uncontradicted"]


class LabelConfig(Settings):
    labeller: str | None = None
    """One of match, rouge1, rougeL, exact, yes_no, nli, judge and semantic-entropy. An
    extraction's default is match, or what suits its task."""

    labeller_model: str | None = None
    """For nli and judge: a hub id or a folder; with an endpoint, the model's name there."""

    labeller_endpoint: Address | None = None
    """For judge: the base URL of an OpenAI-compatible API, to which the answers are sent. Its key
    is read from OPENAI_API_KEY."""


class UncertaintyConfig(Settings):
    scores: Annotated[tuple[str, ...] | None, many] = None
    """Names of scores, or all. By default those that need no helper, or one that is named."""

    nli_model: str | None = None
    """For semantic entropy and selfcheck-nli. By default cross-encoder/nli-deberta-v3-large."""

    similarity_model: str | None = None
    """For TokenSAR, SentSAR and SAR. By default cross-encoder/stsb-roberta-large."""

    judge_model: str | None = None
    """For selfcheck-prompt. By default Qwen/Qwen2.5-7B-Instruct."""

    equivalence: Equivalence = "strict"
    """When two answers mean the same: each entails the other (strict), one does and neither
    contradicts (lenient), or neither contradicts (uncontradicted)."""

    where: str | None = None
    """SQL condition on the main answers; only the questions that meet it are scored."""

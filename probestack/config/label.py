"""Who says which answers are hallucinated."""

from probestack.config.base import Address, Settings


class LabelConfig(Settings):
    labeller: str | None = None
    """One of match, rouge1, rougeL, exact, yes_no, nli, judge and semantic-entropy. An
    extraction's default is match, or what suits its task."""

    labeller_model: str | None = None
    """For nli and judge: a hub id or a folder; with an endpoint, the model's name there."""

    labeller_endpoint: Address | None = None
    """For judge: the base URL of an OpenAI-compatible API, to which the answers are sent. Its key
    is read from OPENAI_API_KEY."""

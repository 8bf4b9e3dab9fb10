"""List the uncertainty scores."""

from dataclasses import dataclass

from probestack.config.labels import UncertaintyConfig
from probestack.errors import ConfigError, listed
from probestack.uncertainty import agreement, entropy, sar
from probestack.uncertainty.base import Score


@dataclass(frozen=True)
class ScoreKind:
    """A score's function, the description that `evaluate` prints, and what it depends on."""

    score: Score
    description: str
    model_setting: str | None = None
    """The setting that names its helper model, if it needs one."""
    uses_clusters: bool = False
    """Whether it depends on the rule by which two answers mean the same."""


def _semantic(estimator: entropy.Estimator, description: str) -> ScoreKind:
    return ScoreKind(entropy.semantic(estimator), description, "nli_model", uses_clusters=True)


SCORES = {
    "MC-entropy": ScoreKind(entropy.monte_carlo, "the samples' mean PE"),
    "LN-MC-entropy": ScoreKind(entropy.normalised_monte_carlo, "the samples' mean LN-PE"),
    "self-consistency": ScoreKind(
        agreement.self_consistency, "share of samples against the commonest answer"
    ),
    "semantic-entropy": _semantic(entropy.by_likelihood, "entropy of meanings, by likelihood"),
    "semantic-entropy-discrete": _semantic(entropy.by_count, "entropy of meanings, by count"),
    "semantic-entropy-kuhn": _semantic(entropy.by_kuhn, "mean surprisal of the meanings"),
    "TokenSAR": ScoreKind(sar.token_sar, "surprisal of the relevant tokens", "similarity_model"),
    "SentSAR": ScoreKind(sar.sent_sar, "surprisal, less for like samples", "similarity_model"),
    "SAR": ScoreKind(sar.sar, "SentSAR of TokenSAR", "similarity_model"),
    "selfcheck-nli": ScoreKind(
        agreement.selfcheck_nli, "contradiction by the samples", "nli_model"
    ),
    "selfcheck-prompt": ScoreKind(
        agreement.selfcheck_prompt, "lack of support, as a judge sees it", "judge_model"
    ),
}


def chosen_scores(config: UncertaintyConfig) -> list[str]:
    """Return the names of the scores to compute, in the order of `SCORES`.

    By default a score is left out if its helper model is not named, so that no model is fetched
    unless the user asks for it.
    """
    if config.scores is None:
        return [
            n
            for n, kind in SCORES.items()
            if not kind.model_setting or getattr(config, kind.model_setting)
        ]
    asked = {name.lower() for name in config.scores}
    if unknown := asked - {"all", *map(str.lower, SCORES)}:
        raise ConfigError(
            f"There is no score '{min(unknown)}'; choose all, or from {listed(SCORES)}."
        )
    return [name for name in SCORES if asked & {"all", name.lower()}]

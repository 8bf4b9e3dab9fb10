"""The table of scores."""

from dataclasses import dataclass

from probestack.config.labels import UncertaintyConfig
from probestack.errors import ConfigError, listed
from probestack.uncertainty import agreement, entropy, sar
from probestack.uncertainty.base import Score


@dataclass(frozen=True)
class ScoreKind:
    score: Score
    description: str
    helper: str | None = None
    """The setting that names its helper model."""
    clusters: bool = False


def _semantic(estimator: entropy.Estimator, description: str) -> ScoreKind:
    return ScoreKind(entropy.semantic(estimator), description, "nli_model", clusters=True)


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
    """In the table's order. Unless it is asked for, no helper model is fetched."""
    if config.scores is None:
        return [n for n, kind in SCORES.items() if not kind.helper or getattr(config, kind.helper)]
    asked = {name.lower() for name in config.scores}
    for name in sorted(asked - {"all", *map(str.lower, SCORES)}):
        raise ConfigError(f"There is no score '{name}'; choose all, or from {listed(SCORES)}.")
    return [name for name in SCORES if asked & {"all", name.lower()}]

"""What a method costs: forward passes a question, as if nothing were batched."""

from collections.abc import Mapping

import polars as pl

from probestack.config.extract import CONTRAST, CONTRAST_PAIR
from probestack.evaluate.trials import Trial
from probestack.store import schema
from probestack.store.scores import read_scores
from probestack.train.rules import Rule
from probestack.train.sites import positions_read, reads_prompt_only


def costs(rules: Mapping[str, Rule], trial: Trial) -> pl.DataFrame:
    """Means over the test rows: `passes` of the model, and `helper_passes` of any helper.

    The prompt takes one pass and each token of an answer another. Samples share the prompt's.
    """
    lengths = trial.snapshot.samples.select("id", "draw", n=pl.col("response_ids").list.len())
    sampled = lengths.filter(pl.col("draw") > 0).join(trial.rows.lazy(), "id", "semi")
    sampling = sampled.select(pl.sum("n")).collect().item() / len(trial.rows)
    answering = 1 + float(trial.values["length"].mean())
    helpers = {
        score.name: score.table.join(trial.rows, schema.ANSWER_KEY, "semi")["helper_passes"].mean()
        for score in read_scores(trial.snapshot.files)
    }

    def cost(rule: Rule) -> tuple[float, object]:
        if rule.inputs[0] in helpers:
            return answering + sampling, helpers[rule.inputs[0]]
        if reads_prompt_only(rule.inputs):
            return 1, 0
        return answering + len(CONTRAST_PAIR) * (CONTRAST in positions_read(rule.inputs)), 0

    columns = {"passes": pl.Float64, "helper_passes": pl.Float64}
    return pl.DataFrame(list(map(cost, rules.values())), columns, orient="row")

"""Extract one shard on a worker: tokenise its rows, generate their answers, and commit them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import polars as pl

from probestack.cluster.worker_state import cached_model, call_releasing_locals, compute
from probestack.cluster.workers import ReportProgress, Task
from probestack.config.decoding import DECODERS
from probestack.config.extract import LONG_FORM
from probestack.engine.requests import Answer, Request
from probestack.errors import ModelError
from probestack.extract.choices import LetterScoring
from probestack.extract.known_answers import (
    AnswerSource,
    KnownAnswer,
    reading_requests,
    with_known_answers,
)
from probestack.models.detokenizer import Detokenizer
from probestack.models.prompts import PromptBuilder
from probestack.models.source import ModelSource, shared_tokenizer
from probestack.models.token_ranges import token_ranges_column
from probestack.sites import Activations
from probestack.store import schema
from probestack.store.commits import is_committed
from probestack.store.files import files_at
from probestack.store.recipe import Recipe
from probestack.store.records import digest_of
from probestack.store.shards import Shard, shard_stem, write_shard

if TYPE_CHECKING:
    from probestack.engine.runner import ModelRunner


@dataclass(frozen=True)
class ExtractionJob:
    """Everything that a worker needs besides a shard's rows."""

    location: str
    source: ModelSource
    recipe: Recipe
    batch_size: int | None
    probe_fields: Mapping[str, Any] = field(default_factory=dict)
    """The values that the decoder takes from trained probes."""
    n_gpus: int = 1
    engine: str = "auto"
    answers: AnswerSource | None = None
    """Where the answers come from, if the model only reads them."""


@dataclass(frozen=True)
class ShardTask(Task[None]):
    """The task of extracting one shard. It reports each answer as it ends."""

    job: ExtractionJob
    shard: Shard

    slow_import: ClassVar[str] = "probestack.engine.runner"

    @property
    def name(self) -> str:
        return f"shard-{self.shard.number:05d}"

    def run(self, report: ReportProgress) -> None:
        job, number = self.job, self.shard.number
        files = files_at(job.location)
        if is_committed(files, shard_stem(number)):
            report(len(self.shard.rows) * (1 + job.recipe.decoding.samples))
            return
        # This stays outside `compute`, so that a server answers while another shard is being read.
        known = job.answers.fetch(self.shard.rows, job.source, job.recipe) if job.answers else []
        samples, activations = call_releasing_locals(_generate, job, self.shard.rows, known, report)
        libraries, with_samples = ("torch", "transformers"), job.recipe.capture.sample_activations
        try:
            write_shard(files, number, samples, activations, libraries, with_samples)
        except FloatingPointError:
            raise ModelError(
                f"The model {job.source.name} gave infinite or undefined values in "
                f"{job.recipe.model.dtype} (shard {number:05d}); extract to a new store with a "
                "wider --dtype, such as bfloat16 or float32."
            ) from None


@dataclass(frozen=True)
class LoadingTask(Task[None]):
    """The task of loading a job's model, ahead of its first shard."""

    job: ExtractionJob

    slow_import: ClassVar[str] = ShardTask.slow_import

    def run(self, report: ReportProgress) -> None:
        compute(runner_for, self.job)


def _generate(
    job: ExtractionJob, rows: pl.DataFrame, known: list[KnownAnswer], report: ReportProgress
) -> tuple[pl.DataFrame, Activations]:
    """Answer a shard's rows. The engine takes turns with the worker's other shard at every step."""
    runner = compute(runner_for, job)
    for note in runner.notes:
        report(note)
    requests = reading_requests(known, job.recipe)
    requests = requests or compute(requests_for, rows, runner.prompts, job.recipe)
    requests = compute(runner.with_contexts, requests, rows)
    scoring = compute(LetterScoring.of, rows, requests, runner.prompts)
    generation = runner.generate(scoring.requests, report)
    if "choices" in schema.optional_inputs(rows):
        found = scoring.probabilities(runner, generation) if scoring.letters else None
        rows = rows.with_columns(choice_probabilities=found)
    samples = compute(_samples, rows, requests, generation.answers, runner.prompts.detokenizer)
    samples = with_known_answers(samples, known) if known else samples
    if job.recipe.prompt.task == LONG_FORM:
        answers = samples["response_ids"].to_list(), samples["response"]
        ranges = compute(token_ranges_column, runner.prompts.detokenizer, *answers)
        samples = samples.with_columns(ranges)
    return samples, generation.activations


def runner_for(job: ExtractionJob) -> "ModelRunner":
    """Return the job's runner. A worker keeps its model from shard to shard and store to store."""
    # The import is here so that the driver can make tasks without importing torch.
    from probestack.engine.runner import ModelRunner, load_model

    recipe = job.recipe
    model_key = job.source, recipe.model.dtype, job.n_gpus
    model, runners = cached_model(
        model_key, lambda: (load_model(*model_key), dict[object, ModelRunner]())
    )
    if (key := (recipe, job.batch_size, job.engine)) not in runners:
        runners.clear()
        prompts = PromptBuilder(recipe.prompt, shared_tokenizer(job.source))
        runners[key] = ModelRunner.of(
            model,
            prompts,
            recipe.decoding.for_engine,
            recipe.capture,
            job.batch_size,
            job.probe_fields,
            job.engine,
            executor=compute,
        )
    return runners[key]


def requests_for(rows: pl.DataFrame, prompts: PromptBuilder, recipe: Recipe) -> list[Request]:
    """Make each row's main request, followed by one request for each of its sampled answers."""
    decoding, mains = recipe.decoding, [Request(*row) for row in prompts.tokenize(rows)]
    if DECODERS[decoding.decoder].compares_contexts:
        without_context = prompts.tokenize(rows.with_columns(context=None))
        mains = [
            main
            if main == Request(*alone)
            else replace(main, unconditional_prompt_ids=alone.prompt_ids)
            for main, alone in zip(mains, without_context, strict=True)
        ]
    requests = []
    for row_id, main in zip(rows["id"], mains, strict=True):
        draws = range(1, decoding.samples + 1)
        seeds = (int(digest_of([decoding.sample_seed, row_id, draw]), 16) for draw in draws)
        captured = recipe.capture.sample_activations
        requests += [main, *(Request(main.prompt_ids, seed=s, captured=captured) for s in seeds)]
    return requests


def _samples(
    rows: pl.DataFrame,
    requests: list[Request],
    answers: list[Answer],
    detokenizer: Detokenizer,
) -> pl.DataFrame:
    """Join the input rows with their answers, giving one row for each draw."""
    tokens, numbers = pl.List(pl.Int32), pl.List(pl.Float32)
    pieces = [detokenizer.token_texts(answer.ids) for answer in answers]
    draws = pl.DataFrame({"draw": range(len(answers) // len(rows))})
    given = pl.when(pl.col("draw") == 0).then("response")
    # Columns that are not stored would only be copied for each draw.
    stored = {*schema.SAMPLES, *schema.optional_inputs(rows), "choice_probabilities", "input"}
    rows = rows.select(name for name in rows.columns if name in stored)
    return rows.join(draws, how="cross", maintain_order="left_right").with_columns(
        prompt_ids=pl.Series([request.prompt_ids for request in requests], dtype=tokens),
        response=pl.coalesce(given, pl.Series([answer.text.strip() for answer in answers])),
        response_ids=pl.Series([answer.ids for answer in answers], dtype=tokens),
        response_tokens=pl.Series(pieces, dtype=pl.List(pl.String)),
        token_logprobs=pl.Series([answer.logprobs for answer in answers], dtype=numbers),
        token_entropies=pl.Series([answer.entropies for answer in answers], dtype=numbers),
        finish_reason=pl.Series([answer.finish_reason for answer in answers]),
    )

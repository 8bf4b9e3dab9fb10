"""What a Dask worker does with a shard: tokenise it, decode it, commit it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import polars as pl

from probestack.cluster.on_worker import compute, hold, import_for_good
from probestack.errors import ModelError
from probestack.extract.draws import requests_for
from probestack.extract.engine.answers import Answer, Request
from probestack.extract.guide import Guide
from probestack.extract.models import ModelSource
from probestack.store.commits import is_committed
from probestack.store.files import files_at
from probestack.store.manifest import Recipe
from probestack.store.shards import shard_stem, write_shard

if TYPE_CHECKING:
    from probestack.extract.answering import Answerer
    from probestack.extract.engine.decode import Activations


@dataclass(frozen=True)
class ExtractionJob:
    """All that a worker needs besides a shard's rows."""

    location: str
    source: ModelSource
    recipe: Recipe
    batch_size: int | None
    guide: Guide | None = None
    n_gpus: int = 1


def extract_shard(
    job: ExtractionJob, number: int, rows: pl.DataFrame, on_rows_done: Callable[[int], object]
) -> None:
    files = files_at(job.location)
    if is_committed(files, shard_stem(number)):
        on_rows_done(len(rows) * (1 + job.recipe.decoding.samples))
        return
    # In a call of its own: libraries keep the frames that imported them, with their variables.
    compute(import_engine)
    samples, activations = compute(_decode, job, rows, on_rows_done)
    try:
        write_shard(
            files,
            number,
            samples,
            activations,
            ("torch", "transformers"),
            job.recipe.capture.sample_activations,
        )
    except FloatingPointError:
        raise ModelError(
            f"The model {job.source.name} gave infinite or undefined values in "
            f"{job.recipe.model.dtype} (shard {number:05d}); extract to a new store with a wider "
            "--dtype, such as bfloat16 or float32."
        ) from None


def _decode(
    job: ExtractionJob, rows: pl.DataFrame, on_rows_done: Callable[[int], object]
) -> tuple[pl.DataFrame, "Activations"]:
    answerer = answerer_for(job)
    requests = requests_for(rows, answerer.prompter, job.recipe)
    decoded = answerer.answer(requests, on_rows_done)
    samples = _samples(rows, requests, decoded.answers, answerer.decoder.rule.to_text)
    return samples, decoded.activations


def import_engine() -> None:
    import_for_good("probestack.extract.answering")


def answerer_for(job: ExtractionJob) -> "Answerer":
    """The model stays from shard to shard, and from store to store."""
    # Imported here, so that the driver can name `extract_shard` without importing torch.
    from probestack.extract.answering import Answerer
    from probestack.extract.runtime import load_model

    which = job.source, job.recipe.model.dtype, job.n_gpus
    model, answerers = hold(which, lambda: (load_model(*which), dict[object, Answerer]()))
    if (key := (job.recipe, job.batch_size)) not in answerers:
        answerers.clear()
        answerers[key] = Answerer.of(model, job.source, *key, job.guide)
    return answerers[key]


def _samples(
    rows: pl.DataFrame,
    requests: list[Request],
    answers: list[Answer],
    to_text: Callable[[list[int]], str],
) -> pl.DataFrame:
    tokens, numbers = pl.List(pl.Int32), pl.List(pl.Float32)
    pieces = [[to_text([token]) for token in answer.ids] for answer in answers]
    draws = pl.DataFrame({"draw": range(len(answers) // len(rows))})
    given = pl.when(pl.col("draw") == 0).then("response")
    return rows.join(draws, how="cross", maintain_order="left_right").with_columns(
        prompt_ids=pl.Series([request.prompt_ids for request in requests], dtype=tokens),
        response=pl.coalesce(given, pl.Series([answer.text.strip() for answer in answers])),
        response_ids=pl.Series([answer.ids for answer in answers], dtype=tokens),
        response_tokens=pl.Series(pieces, dtype=pl.List(pl.String)),
        token_logprobs=pl.Series([answer.logprobs for answer in answers], dtype=numbers),
        token_entropies=pl.Series([answer.entropies for answer in answers], dtype=numbers),
        finish_reason=pl.Series([answer.finish_reason for answer in answers]),
    )

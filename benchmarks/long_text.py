"""Pick sources of one length from RAGTruth, for the benchmarks of long text."""

from pathlib import Path

import polars as pl
from transformers import AutoTokenizer


def rows_near(path: Path, model: str, n_tokens: int) -> pl.DataFrame:
    """Return each prompt with each of its answers. Prompts nearest that length come first."""
    rows = pl.read_ndjson(path).select(prompt="input", answer="output")
    prompts = AutoTokenizer.from_pretrained(model)(rows["prompt"].to_list()).input_ids
    distances = pl.Series([abs(len(ids) - n_tokens) for ids in prompts])
    return (
        rows.with_columns(distance=distances)
        .sort("distance", "prompt", maintain_order=True)
        .drop("distance")
    )

"""What `Detector.spans` costs beside a plain forward pass of transformers over source and answer.

    python benchmarks/spans_live.py DETECTOR STORE

The sides take turns in the same dtype and on the same threads, on one answer to each of the first
test sources of the store, one answer a call.
"""

import argparse
import time
import warnings

import numpy as np
import polars as pl
import torch
from transformers import AutoModelForCausalLM

import probestack


def seconds_of(folder: str, dtype: str, rows: pl.DataFrame) -> np.ndarray:
    """Return the seconds that the plain pass and the detector take for all the rows."""
    detector = probestack.Detector.load(folder, dtype=dtype)
    weights = detector._source.weights_folder()
    model = AutoModelForCausalLM.from_pretrained(weights, dtype=getattr(torch, dtype))
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    @torch.inference_mode()
    def plain(row: dict) -> object:
        ids = torch.tensor([row["prompt_ids"] + row["response_ids"]], device=model.device)
        return model(ids, use_cache=False).logits[0, -1, 0].item()

    def live(row: dict) -> object:
        return detector.spans(row["question"], row["response"], row["context"])

    seconds = np.zeros(2)
    for number, row in enumerate(rows.iter_rows(named=True)):
        for side in np.roll([0, 1], number):
            start = time.perf_counter()
            (plain, live)[side](row)
            # The first row loads the detector's model, and warms both sides up.
            seconds[side] += (time.perf_counter() - start) * bool(number)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector")
    parser.add_argument("store")
    parser.add_argument("--answers", type=int, default=8)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    given = parser.parse_args()

    warnings.simplefilter("ignore", probestack.ProbestackWarning)
    rows = probestack.open_store(given.store).samples("split = 'test'")
    rows = rows.unique("group", keep="first", maintain_order=True).head(given.answers + 1)
    prompt, answer = (rows[1:][name].list.len().mean() for name in ("prompt_ids", "response_ids"))
    print(
        f"{len(rows) - 1} answers of {answer:.0f} tokens after prompts of {prompt:.0f}, "
        f"on {torch.get_num_threads()} threads"
    )
    for dtype in given.dtypes:
        plain, live = seconds_of(given.detector, dtype, rows) / (len(rows) - 1)
        print(f"{dtype}: plain {plain:.2f} s, spans {live:.2f} s: {live / plain:.2f} times")


if __name__ == "__main__":
    main()

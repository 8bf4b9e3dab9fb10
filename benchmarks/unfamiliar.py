"""How often a store's detector calls rows unfamiliar: its own test rows, and rows of other kinds.

    python benchmarks/unfamiliar.py STORE [OTHER_STORE ...]

`other-languages.jsonl` is model-written. Its odd lines were used to design the check of language,
so only its even lines are measured.
"""

import argparse
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
from study import show

from probestack import Detector, open_store
from probestack.detector.export import export_detector
from probestack.detector.inference import live_detector
from probestack.detector.inputs import as_rows
from probestack.detector.unfamiliar import SEPARATOR
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes

N_ROWS = 200
STYLES = "{}.", "**{}**", "The answer is {}.", "If I remember rightly, that would be {}!"


def held_out_rows(store: str) -> pl.DataFrame:
    return open_store(store).samples().filter(split="test").select("question", "response")


def cases(store: str, others: list[str]) -> dict[str, pl.DataFrame]:
    own = held_out_rows(store)
    languages = pl.read_ndjson(Path(__file__).with_name("other-languages.jsonl"))[1::2]
    styled = [STYLES[n % len(STYLES)].format(text) for n, text in enumerate(own["response"])]
    question = pl.col("question")
    eight = pl.concat_str([question.shift(-n) for n in range(8)], separator=" ")
    return {
        "its own test rows": own.select(question),
        "the same, with restyled answers": own.with_columns(response=pl.Series(styled))[:N_ROWS],
        "other languages in Latin script": languages.filter("latin").select(question),
        "other scripts": languages.filter(~pl.col("latin")).select(question),
        "eight questions in one": own.select(eight)[: N_ROWS // 4],
        **{Path(other).name: held_out_rows(other).select(question)[:N_ROWS] for other in others},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="+")
    store, *others = parser.parse_args().stores
    with TemporaryDirectory() as folder:
        # The newest run may be a mixture of stores, so the store's own is found by its settings.
        name = train_probes(store, workers=1)
        export_detector(Snapshot.open(store), folder, name)
        live = live_detector(Detector.load(folder))
    lines = []
    for title, case in cases(store, others).items():
        rows = as_rows(case["question"], None, case.get_column("response", default=None), True)
        reasons = live.run(rows)["unfamiliar"].drop_nulls()
        counts = Counter(each for row in reasons for each in row.split(SEPARATOR))
        share = f"{len(reasons)} of {len(rows)} ({len(reasons) / len(rows):.1%})"
        lines.append([title, share, ", ".join(f"{r}: {n}" for r, n in counts.most_common())])
    show(["Rows", "Unfamiliar", "Reasons"], lines)


if __name__ == "__main__":
    main()

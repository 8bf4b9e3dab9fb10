"""Measure how often the labellers agree with people's verdicts on EVOUNA's answers.

    PROBESTACK_DATA=FOLDER python benchmarks/label_agreement.py [tuning] [held-out]

FOLDER holds evouna-nq.json (Wang et al. 2023). The rules of `match` were developed on the tuning
half. To keep the other half's figure honest, pass `tuning` while you change them.
"""

import hashlib
import json
import os
import sys
from pathlib import Path
from statistics import mean
from typing import Any

from probestack.labels.answers import label_answers

SYSTEMS = ("fid", "gpt35", "chatgpt", "gpt4", "newbing")
HALVES = ("tuning", "held-out")
LABELLERS = ("match", "rouge1", "exact")

Row = dict[str, Any]


def read_half(folder: Path, half: str) -> list[Row]:
    rows = json.loads((folder / "evouna-nq.json").read_text(encoding="utf-8"))
    return [row for row in rows if not row["improper"] and half_of(row["question"]) == half]


def half_of(question: str) -> str:
    return HALVES[hashlib.sha256(question.encode()).digest()[0] % 2]


def agreement(rows: list[Row], system: str, labeller: str) -> float:
    judged = [row for row in rows if row[f"judge_{system}"] is not None]
    labels = label_answers(
        [row["question"] for row in judged],
        [row[f"answer_{system}"] or "" for row in judged],
        [row["golden_answer"].split("/") for row in judged],
        labeller,
    )
    # People chose between right and not right, so an abstention counts as not right.
    return mean(
        (label is False) == row[f"judge_{system}"]
        for label, row in zip(labels, judged, strict=True)
    )


def print_table(folder: Path, half: str) -> None:
    rows = read_half(folder, half)
    print(f"\n{half} half, {len(rows):,} questions: agreement in %")
    print(" " * 8 + "".join(f"{name:>9}" for name in (*SYSTEMS, "mean")))
    for labeller in LABELLERS:
        shares = [agreement(rows, system, labeller) for system in SYSTEMS]
        print(f"{labeller:8}" + "".join(f"{100 * share:9.1f}" for share in (*shares, mean(shares))))


def main() -> None:
    halves = sys.argv[1:] or HALVES
    if "PROBESTACK_DATA" not in os.environ or not set(halves) <= set(HALVES):
        sys.exit(__doc__)
    for half in halves:
        print_table(Path(os.environ["PROBESTACK_DATA"]), half)


if __name__ == "__main__":
    main()

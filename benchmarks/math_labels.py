"""Judge GSM8K's own solutions with `math`, against their results and against wrong numbers.

    PROBESTACK_DATA=FOLDER python benchmarks/math_labels.py

FOLDER holds gsm8k-test.jsonl (Cobbe et al. 2021).
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from probestack.labels.answers import label_answers

KINDS = ("own", "altered", "intermediate")


def trials(row: dict[str, str], kind: str, *, marked: bool) -> Iterator[tuple[str, str, object]]:
    working, _, written = row["answer"].rpartition("#### ")
    result = int(written.replace(",", ""))
    references = {
        "own": {written},
        "altered": {result + 1, result * 10, -result} - {result},
        "intermediate": {x for x in re.findall(r"=([\d.]+)>>", working) if float(x) != result},
    }
    solution = row["answer"] if marked else re.sub("<<.*?>>", "", working)
    return ((row["question"], solution, reference) for reference in references[kind])


def main() -> None:
    if "PROBESTACK_DATA" not in os.environ:
        sys.exit(__doc__)
    lines = Path(os.environ["PROBESTACK_DATA"], "gsm8k-test.jsonl").read_text().splitlines()
    for marked in (True, False):
        for kind in KINDS:
            rows = [t for line in lines for t in trials(json.loads(line), kind, marked=marked)]
            n_right = label_answers(*zip(*rows, strict=True), "math").count(False)
            print(
                f"{'marked' if marked else 'unmarked'}, {kind}: {n_right:,} of {len(rows):,} right"
            )


if __name__ == "__main__":
    main()

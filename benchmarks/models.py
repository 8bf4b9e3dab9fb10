"""Check every causal model type of transformers, and write docs/reference/model-types.md.

    PYTHONPATH=. python benchmarks/models.py

Each type is shrunk to a tiny random model, extracted to a store, and compared with an independent
plain pass. A wrong value or an unclear error fails the run. Types that are named as arguments are
only checked, and the table is left as it is.
"""

import re
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from probestack.engine.choice import CANDIDATES
from tests.support.shrink import CAUSAL_TYPES
from tests.support.survey import COMPONENTS, Outcome, survey

PAGE = Path(__file__).parents[1] / "docs/reference/model-types.md"
MARKER = "<!-- What follows is written by benchmarks/models.py. -->\n"


def names(outcomes: list[Outcome]) -> str:
    return ", ".join(f"`{outcome.model_type}`" for outcome in outcomes)


def working_rows(outcomes: list[Outcome]) -> list[str]:
    alike = defaultdict(list)
    for outcome in outcomes:
        alike[outcome.engine, outcome.components["mlp"], outcome.components["attention"]] += [
            outcome
        ]
    order = sorted(alike, key=lambda kind: (list(CANDIDATES).index(kind[0]), kind))
    return [f"| {' | '.join(kind)} | {names(alike[kind])} |" for kind in order]


def refused_rows(outcomes: list[Outcome]) -> list[str]:
    alike = defaultdict(list)
    for outcome in outcomes:
        cause = re.sub(r".*? cannot be captured(, because|:) ", "", outcome.refusal)
        alike[re.split(r" \(|\)?\.( |$)| by \d", cause)[0]].append(outcome)
    return [f"| {cause} | {names(types)} |" for cause, types in sorted(alike.items())]


def report(outcomes: list[Outcome]) -> str:
    working = [outcome for outcome in outcomes if outcome.components]
    refused = [outcome for outcome in outcomes if outcome.refusal]
    unshrunk = [outcome for outcome in outcomes if not outcome.can_be_shrunk]
    residual, mlp, attention = (
        sum(outcome.components[name] == "exact" for outcome in working) for name in COMPONENTS
    )
    lines = [
        f"Of the {len(outcomes)} causal types in transformers {transformers.__version__}, "
        f"**{residual} are exact for `residual`, {mlp} for `mlp` and {attention} for "
        "`attention`**.",
        "",
        "| Engine | `mlp` | `attention` | `model_type` |",
        "|---|---|---|---|",
        *working_rows(working),
        "",
        "| Refused, because | `model_type` |",
        "|---|---|",
        *refused_rows(refused),
        "",
        "These could not be shrunk to a model that runs, and so were not checked: "
        f"{names(unshrunk)}.",
    ]
    return "\n".join(lines) + "\n"


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes = []
    for model_type in sys.argv[1:] or CAUSAL_TYPES:
        print(model_type, end=": ", flush=True)
        with TemporaryDirectory() as folder:
            outcomes.append(outcome := survey(model_type, Path(folder)))
        found = outcome.refusal or f"{outcome.engine}; {outcome.components}"
        print(found if outcome.can_be_shrunk else "cannot be shrunk")
    if not sys.argv[1:]:
        PAGE.write_text(PAGE.read_text().split(MARKER)[0] + MARKER + report(outcomes))


if __name__ == "__main__":
    main()

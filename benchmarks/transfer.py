"""How `fused` does on a question set that it was not trained on, as `evaluate --on` measures it.

    python benchmarks/transfer.py STORE STORE [STORE ...]

Each store is tested with its own probes, with the first store's, and with those trained on all the
other stores. Figures are test AUROC in points, with 95% intervals. Those of differences are paired.
"""

import argparse
from pathlib import Path

import numpy as np
from study import cells, resampled_auroc, show

from probestack.evaluate.held_out import RunUnderTest
from probestack.evaluate.measures import best_free_score
from probestack.methods.features import FUSED
from probestack.store.reader import current_run
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes


def trained_on(stores: list[str], on: Snapshot | None = None) -> RunUnderTest:
    name, snapshot = train_probes(stores, workers=1), Snapshot.open(stores[0])
    return RunUnderTest.of(snapshot, current_run(snapshot, name), on=on)


def fused_auroc(tested: RunUnderTest, own: RunUnderTest) -> np.ndarray:
    # The differences are paired only if no test question was left out for having been trained on.
    assert tested.held_out.rows["id"].equals(own.held_out.rows["id"])
    return resampled_auroc(tested.rules[FUSED].ranking(tested.held_out.values), own.held_out)


def column(store: str, stores: list[str]) -> dict[str, str]:
    own, others = trained_on([store]), [other for other in stores if other != store]
    aurocs = {
        "itself": fused_auroc(own, own),
        "the first": fused_auroc(trained_on(stores[:1], own.snapshot), own),
        "the others": fused_auroc(trained_on(others, own.snapshot), own),
    }
    held_out, free = own.held_out, best_free_score(own.validation)
    free_auroc = resampled_auroc(held_out.values[free], held_out)
    return {
        "training rows": f"{len(own.run.places_in('train')):,}",
        "test rows; right ones": f"{len(held_out.labels):,}; {(~held_out.labels).sum():,}",
        "best free score": cells([free_auroc])[0],
        **{f"trained on {name}": cells([auroc])[0] for name, auroc in aurocs.items()},
        **{f"{n} minus free": cells([auroc - free_auroc], "+")[0] for n, auroc in aurocs.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="+")
    stores = parser.parse_args().stores
    columns = [column(store, stores) for store in stores]
    header = ["", *(Path(store).name for store in stores)]
    show(header, ([name, *(each[name] for each in columns)] for name in columns[0]))


if __name__ == "__main__":
    main()

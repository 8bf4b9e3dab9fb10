"""Every site of a store, against the usual script: scikit-learn's defaults under joblib.

    python benchmarks/training.py STORE

The script has each array in memory before its time starts, fits one C on unscaled features, and
scores the test rows. probestack is timed from start-up to its last commit: it reads from disk, fits
eight values of C, and scores and saves every row. It does not fuse, since the script has nothing
like that. Both use all cores.
"""

import argparse
import time
import warnings
from itertools import product
from uuid import uuid4

import numpy as np
from joblib import Parallel, delayed
from like_a_worker import restart_like_a_worker
from measuring import usage_of
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import probestack

COMPONENTS = ("residual", "mlp", "attention")
POSITIONS = ("last", "prompt_last", "least_likely", "max")

Split = tuple[np.ndarray, np.ndarray]
"""Features and labels."""


def usual_probe(train: Split, test: Split) -> float:
    # It often stops at its limit of iterations, and says so.
    with warnings.catch_warnings(action="ignore"):
        probe = LogisticRegression().fit(*train)
    return roc_auc_score(test[1], probe.decision_function(test[0]))


def by_site(store: probestack.Store, component: str, position: str, split: str) -> list[Split]:
    where = f"draw = 0 and split = '{split}' and hallucinated is not null"
    values = store.activations(component, position, where=where)
    labels = store.samples(where)["hallucinated"].to_numpy()
    sites = values.reshape(len(values), -1, values.shape[-1]).swapaxes(0, 1)
    return [(site, labels) for site in np.ascontiguousarray(sites)]


def usual_script(store: probestack.Store) -> tuple[float, list[float]]:
    """Seconds, and each site's test AUROC."""
    seconds, aurocs = 0.0, []
    # Not through files, which joblib would write for each large array.
    with Parallel(n_jobs=-1, max_nbytes=None) as parallel:
        for array in product(COMPONENTS, POSITIONS):
            train, test = (by_site(store, *array, split) for split in ("train", "test"))
            started = time.perf_counter()
            aurocs += parallel(map(delayed(usual_probe), train, test))
            seconds += time.perf_counter() - started
    return seconds, aurocs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    location, name = parser.parse_args().store, uuid4().hex
    sites = "--positions", ",".join(POSITIONS)
    ours = usage_of("train", location, "--name", name, *sites, "--no-fuse").seconds
    store = probestack.open_store(location)
    probes = store.sql(f"select test_auroc from probes where run = '{name}' and kind = 'linear'")
    theirs, aurocs = usual_script(store)
    print(
        f"probestack: {len(probes):,} sites in {ours:.1f} s, mean test AUROC "
        f"{probes['test_auroc'].mean():.3f}\nthe usual script: {len(aurocs):,} sites in "
        f"{theirs:.1f} s, mean test AUROC {np.mean(aurocs):.3f}; probestack is {theirs / ours:.1f}x"
    )


if __name__ == "__main__":
    restart_like_a_worker()
    main()

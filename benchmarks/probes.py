"""Linear probes over a path of C against scikit-learn's solvers, on one thread.

    python benchmarks/probes.py STORE

Each side standardises, fits every value of C and chooses one on the validation rows, from float32
arrays in memory. scikit-learn starts each C from the last and keeps its default tolerance. The gap
is the worst relative excess of the objective over that of a fully converged solver.

Training itself solves only the chosen C to the end. Each table's last line times that, and says how
its choice differs from the whole path's.
"""

import argparse
import warnings
from functools import partial

import numpy as np
import torch
from like_a_worker import restart_like_a_worker
from measuring import seconds_of
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import probestack
from probestack.train.solvers import linear
from probestack.train.solvers.base import FitOptions, LabelledFeatures, log_loss, standardise
from probestack.train.solvers.logistic import SiteFeatures, solve

SOLVERS = ("lbfgs", "newton-cholesky", "newton-cg", "liblinear")
POSITIONS = ("last", "prompt_last", "least_likely", "max")
REPEATS = 3

Split = tuple[np.ndarray, np.ndarray]
"""Features (site, row, feature) and labels."""


def scaled(train: np.ndarray, other: np.ndarray) -> np.ndarray:
    spread = train.std(0)
    return (other - train.mean(0)) / np.where(spread > 0, spread, 1)


def sklearn_path(features: np.ndarray, labels: np.ndarray, **settings: object) -> np.ndarray:
    """(c, feature + 1), with the bias last."""
    model = LogisticRegression(warm_start=True, max_iter=1000, **settings)
    fits = (
        model.set_params(C=c).fit(features, labels)
        for c in linear.default_c_values(features.shape[1])
    )
    return np.array([[*fit.coef_[0], *fit.intercept_] for fit in fits], dtype=features.dtype)


def losses(path: np.ndarray, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    logits = path[:, :-1] @ features.T + path[:, -1:]
    return np.logaddexp(0, np.where(labels, -logits, logits)).sum(1)


def with_sklearn(solver: str, train: Split, validation: Split) -> None:
    for features, held_out in zip(train[0], validation[0], strict=True):
        path = sklearn_path(scaled(features, features), train[1], solver=solver)
        losses(path, scaled(features, held_out), validation[1]).argmin()


def as_tensors(split: Split) -> LabelledFeatures:
    return LabelledFeatures(torch.from_numpy(split[0]), torch.tensor(split[1]).float())


def with_probestack(train: Split, validation: Split) -> torch.Tensor:
    """The whole path's mean validation losses, as (site, c)."""
    fitted, held_out = as_tensors(train), as_tensors(validation)
    features, mean, gain = standardise(fitted.features)
    path = torch.tensor(linear.default_c_values(features.shape[2]))
    solution = solve(SiteFeatures.of(features), fitted.labels, path)
    logits = solution.weights @ (held_out.features - mean).mul_(gain).mT
    return log_loss(logits + solution.biases[..., None], held_out.labels)


def as_in_training(train: Split, validation: Split) -> list[int]:
    """The place of each site's chosen C in the path."""
    probes = linear.fit(as_tensors(train), as_tensors(validation), FitOptions())
    path = linear.default_c_values(train[0].shape[2])
    return [path.index(c) for c in probes.c.tolist()]


def regrets(train: Split, validation: Split) -> torch.Tensor:
    """By how much each site's chosen C has a higher validation loss than the path's best."""
    by_c, chosen = with_probestack(train, validation), as_in_training(train, validation)
    return by_c[range(len(chosen)), chosen] - by_c.amin(1)


def gaps(train: Split, solvers: tuple[str, ...]) -> dict[str, float]:
    """For a layer's first site."""
    raw, labels = train[0][0], train[1]
    features, c = scaled(raw, raw), np.array(linear.default_c_values(raw.shape[1]))
    x, y, path = (torch.tensor(array).float() for array in (raw[None], labels, c))
    ours = solve(SiteFeatures.of(standardise(x)[0]), y, path)
    paths = {solver: sklearn_path(features, labels, solver=solver) for solver in solvers}
    paths["probestack"] = torch.cat([ours.weights[0], ours.biases[0, :, None]], 1).numpy()
    exact = features.astype(float)

    def objective(path: np.ndarray) -> np.ndarray:
        return c * losses(path, exact, labels) + (path[:, :-1].astype(float) ** 2).sum(1) / 2

    least = objective(sklearn_path(exact, labels, solver="newton-cg", tol=1e-9))
    return {name: (objective(path) / least - 1).max() for name, path in paths.items()}


def compare(title: str, layers: list[tuple[Split, Split]], solvers: tuple[str, ...]) -> None:
    fits = {"probestack": with_probestack, **{s: partial(with_sklearn, s) for s in solvers}}
    fits["training"] = as_in_training
    # In turns, so that a busy moment of the machine falls on no side alone.
    times = [
        [[seconds_of(partial(fit, *layer)) for fit in fits.values()] for layer in layers]
        for _ in range(REPEATS)
    ]
    n_sites = sum(len(train[0]) for train, _ in layers)
    per_site = dict(zip(fits, np.min(times, 0).sum(0) / n_sites, strict=True))
    worst = [gaps(train, solvers) for train, _ in layers]
    n_rows, width = layers[0][0][0].shape[1:]
    print(f"{title}: {n_sites} sites, {n_rows:,} rows of {width} features, 8 values of C")
    in_training = per_site.pop("training")
    for name, time_taken in per_site.items():
        ratio, gap = time_taken / per_site["probestack"], max(found[name] for found in worst)
        print(
            f"  {name:<16}{1000 * time_taken:7.1f} ms a site {ratio:6.1f}x   gap {gap:.0e}",
            flush=True,
        )
    lost = torch.cat([regrets(*layer) for layer in layers])
    print(
        f"  as in training  {1000 * in_training:7.1f} ms a site; another C at {(lost > 0).sum()} "
        f"sites, whose validation loss is at most {lost.max():.0e} higher"
    )


def load(store: probestack.Store, component: str) -> list[tuple[Split, Split]]:
    """Eight layers from the first to the last, at the four positions in turn."""
    n_layers = store.to_xarray(component, "last").sizes["layer"]
    positions = POSITIONS * 2

    def split(name: str, position: str, layer: int) -> Split:
        where = f"split = '{name}' and hallucinated is not null"
        values = store.activations(component, position, layer, where=where)
        sites = values.reshape(len(values), -1, values.shape[-1]).transpose(1, 0, 2)
        return np.ascontiguousarray(sites), store.samples(where)["hallucinated"].to_numpy()

    return [
        (split("train", position, layer), split("validation", position, layer))
        for position, layer in zip(
            positions, np.linspace(0, n_layers - 1, 8, dtype=int), strict=True
        )
    ]


def load_wide(store: probestack.Store, width: int = 4096) -> list[tuple[Split, Split]]:
    """As wide as a 7B model's layer: five layers' MLP outputs side by side, at each position."""
    n_layers = store.to_xarray("mlp", "last").sizes["layer"]
    layers = np.linspace(n_layers // 4, n_layers - 1, 5, dtype=int).tolist()

    def split(name: str, position: str) -> Split:
        where = f"split = '{name}' and hallucinated is not null"
        values = store.activations("mlp", position, layers, where=where)
        joined = values.reshape(1, len(values), -1)[..., :width]
        return np.ascontiguousarray(joined), store.samples(where)["hallucinated"].to_numpy()

    return [(split("train", position), split("validation", position)) for position in POSITIONS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    store = probestack.open_store(parser.parse_args().store)
    torch.set_num_threads(1)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        compare("Heads", load(store, "attention"), SOLVERS)
        # Newton-Cholesky takes about ten times L-BFGS's time at this width.
        compare("Layers", load(store, "residual"), ("lbfgs", "newton-cg"))
        compare("Wide layers", load_wide(store), ("lbfgs", "newton-cg"))


if __name__ == "__main__":
    restart_like_a_worker()
    main()

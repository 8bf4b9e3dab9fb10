"""Assign train, validation and test splits that depend only on each question and a seed."""

from hashlib import blake2b

import numpy as np
import polars as pl


def question_groups(questions: pl.Series) -> pl.Series:
    """Hash each question so that repeats match despite case, spacing and punctuation."""
    # Symbols stay, so that "2 + 2" and "2 × 2" are different questions.
    plain = questions.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"[\p{P}\s]+", " ")
    digests = [
        blake2b(text.encode(), digest_size=8).hexdigest() for text in plain.str.strip_chars()
    ]
    return pl.Series("group", digests, dtype=pl.String)


def assign_splits(
    groups: pl.Series,
    given: pl.Series | None = None,
    *,
    test_share: float = 0.2,
    validation_share: float = 0.2,
    seed: int = 0,
) -> pl.Series:
    """Name each row's split. Rows of one group stay together, whatever other rows there are.

    Rows that `given` puts in validation or test stay there. If either of those splits is
    missing, it is drawn from the other rows: test first, then validation from what is left.
    """
    draws = _uniform_draws(groups, seed)
    splits = pl.repeat("train", len(groups), eager=True) if given is None else given
    splits = splits.cast(pl.String).fill_null("train").alias("split")
    for split, share, draw in [
        ("test", test_share, draws[:, 0]),
        ("validation", validation_share, draws[:, 1]),
    ]:
        if not (splits == split).any():
            splits = splits.set((splits == "train") & pl.Series(draw < share), split)
    return splits


def n_seen_test_rows(rows: pl.DataFrame) -> int:
    """Count the test rows whose group is also in train or validation."""
    in_test = pl.col("split") == "test"
    seen = rows.filter(~in_test)["group"].implode()
    return len(rows.filter(in_test & pl.col("group").is_in(seen)))


def assign_folds(groups: pl.Series, n_folds: int, seed: int) -> np.ndarray:
    """Return each row's fold. Groups are assigned to the folds in turn, in a seeded order."""
    _, group_of_row = np.unique(groups.to_numpy(), return_inverse=True)
    return (
        np.random.default_rng(abs(seed)).permutation(group_of_row.max() + 1)[group_of_row] % n_folds
    )


def _uniform_draws(groups: pl.Series, seed: int) -> np.ndarray:
    """Return two independent numbers in [0, 1) for each row.

    They come from BLAKE2, because polars' own hash changes between versions.
    """
    digests = b"".join(
        blake2b(f"{seed}:{group}".encode(), digest_size=8).digest() for group in groups.to_list()
    )
    return np.frombuffer(digests, dtype="<u4").reshape(-1, 2) / 2**32

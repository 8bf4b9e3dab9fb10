"""The parts of a span detector that work on many tokens at once, against plain ones."""

import re

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import conv1d, gelu

from probestack.methods import sequence_network
from probestack.methods.sequence_network import DILATIONS, WIDTH, raw_fold_logits
from probestack.methods.spans.model import Smoothing
from probestack.methods.spans.text import AnswerText
from probestack.methods.spans.tokens import best_f1_threshold
from probestack.store.schema import OPTIONAL_SAMPLES

TEXTS = st.lists(st.text(" \n.aAbB1東😀é", max_size=20), min_size=1, max_size=4)


def text_of(responses, sources=None, token=r"\s*\S{1,3}|\s+"):
    ranges = [[list(each.span()) for each in re.finditer(token, text)] for text in responses]
    column = pl.Series(ranges, dtype=pl.List(pl.List(pl.Int32)))
    rows = pl.DataFrame({"response": responses, "context": sources or responses, "question": ""})
    return AnswerText(rows.with_columns(token_ranges=column.cast(OPTIONAL_SAMPLES["token_ranges"])))


def traits(response, source, word):
    """Return the traits of one word, where every word is a token."""
    return text_of([response], [source], r"\S+").traits[response.split().index(word)]


@pytest.mark.parametrize(
    ("word", "name"),
    [("seating", "OutdoorSeating"), ("takeout", "HasTakeOut"), ("Reservations", "reservation")],
)
def test_a_words_traits_tell_what_follows_its_match(word, name):
    true, false, moved = (
        traits(f"It has {word} now", f'{{"{before}": 1, "{name}": {value}, "end": 2}}', word)
        for before, value in [("x", "true"), ("x", "false"), ("y", "true")]
    )
    assert (true != false).sum() == 4  # The next word, alone and with this one, at two matches.
    assert true.tolist() == moved.tolist()
    assert np.count_nonzero(traits(f"It has {word} now", "nothing", word)) == 3


def test_a_word_is_aligned_where_its_neighbours_are():
    source = "bus stop closed . one two three four five . rail stop {}"
    now, later = (traits("the rail stop", source.format(each), "stop") for each in ("now", "later"))
    assert (now != later).sum() == 2
    assert len({tuple(traits("the bus stop", source.format(e), "stop")) for e in ("a", "b")}) == 1


@pytest.mark.parametrize("numbers", [("4.5", "4.0"), ("1250000", "12500000")])
def test_a_number_matches_only_as_a_whole(numbers):
    same, other = (traits(f"got {numbers[0]}", f"5 of 4 gave {n}", numbers[0]) for n in numbers)
    assert np.count_nonzero(same) > np.count_nonzero(other) == 3


@given(TEXTS, st.sampled_from([0, 1, 4]))
def test_no_answer_changes_what_is_found_in_another(responses, sigma):
    together, smoothing = text_of(responses), Smoothing(sigma=sigma, sentence_share=0.5)
    values = np.random.default_rng(0).random(len(together.tokens.ranges))
    smoothed = smoothing.apply(together, values)
    for own, response in zip(together.tokens.slices, responses, strict=True):
        alone = text_of([response])
        np.testing.assert_allclose(smoothed[own], smoothing.apply(alone, values[own]))
        assert np.array_equal(together.traits[own], alone.traits)
        assert np.array_equal(together.input("new-phrase-2")[own], alone.input("new-phrase-2"))


def test_values_are_averaged_by_word_and_by_sentence():
    text = text_of(["Salt it.\n2. Stir! 好。是"], token=r" ?[a-zA-Z]{1,2}| ?\S|\n")
    pieces = [text.tokens.responses[0][start:end] for start, end in text.tokens.ranges]

    def groups(means):
        return ["".join(np.compress(means == each, pieces)) for each in np.unique(means)]

    values = np.arange(len(pieces), dtype=float)
    assert groups(text.mean_by_sentence(values)) == ["Salt it.", "\n", "2. Stir!", " 好。", "是"]
    assert groups(text.mean_by_word(values))[:3] == ["Salt", " it", "."]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3), st.integers(0, 3)), min_size=1))
def test_no_threshold_has_a_better_f1(items):
    scores, inside, outside = np.array(items).T

    def f1(threshold):
        found = scores >= threshold
        return 2 * inside[found].sum() / max(1, (inside + outside)[found].sum() + inside.sum())

    best = f1(best_f1_threshold(scores, inside, inside + outside))
    assert best == pytest.approx(max(map(f1, scores)))


def test_the_stacked_networks_are_plain_convolutions_over_each_answer(monkeypatch):
    monkeypatch.setattr(sequence_network, "TOKENS_AT_ONCE", 19)
    torch.manual_seed(0)
    n_folds, lengths, known = 2, [1, 40, 3], torch.tensor([-(2**63), -5, 8, 30])
    shapes = {
        "embeddings": (len(known), n_folds * WIDTH),
        "projection": (6, n_folds * WIDTH),
        "projection_bias": (n_folds * WIDTH,),
        "kernels": (len(DILATIONS), n_folds, 3 * WIDTH, WIDTH),
        "biases": (len(DILATIONS), n_folds, WIDTH),
        "output": (n_folds, WIDTH),
        "output_bias": (n_folds,),
    }
    weights = {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()} | {"traits": known}
    features = torch.randn(sum(lengths), 6)
    hashes = torch.tensor([-5, 0, 8, 9, 30, 99])[torch.randint(6, (sum(lengths), 3))]
    is_first = torch.cat([torch.arange(length) == 0 for length in lengths])

    def plain(fold, features, hashes):
        own, table = slice(fold * WIDTH, (fold + 1) * WIDTH), weights["embeddings"]
        hidden = (features @ weights["projection"] + weights["projection_bias"])[:, own]
        for token, some in enumerate(hashes.tolist()):
            hidden[token] += sum(table[known.tolist().index(h), own] for h in some if h in known)
        hidden = gelu(hidden).T
        for layer, step in enumerate(DILATIONS):
            kernel = weights["kernels"][layer, fold].unflatten(0, (3, WIDTH)).permute(2, 1, 0)
            hidden = hidden + gelu(
                conv1d(hidden, kernel, weights["biases"][layer, fold], 1, step, step)
            )
        return weights["output"][fold] @ hidden + weights["output_bias"][fold]

    answers = list(zip(features.split(lengths), hashes.split(lengths), strict=True))
    expected = [torch.cat([plain(fold, *each) for each in answers]) for fold in range(n_folds)]
    torch.testing.assert_close(
        raw_fold_logits(weights | {"mean": 0, "gain": 1}, features, hashes, is_first),
        torch.stack(expected),
        atol=1e-4,
        rtol=1e-4,
    )

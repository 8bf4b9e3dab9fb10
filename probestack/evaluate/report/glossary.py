"""Explain the report's acronyms and terms, each under the block where it first appears."""

import re
from collections.abc import Iterator

from markupsafe import Markup, escape

from probestack.evaluate.report.blocks import DataFile, ReportBlock, SearchableRows
from probestack.evaluate.table import ResultTable

TERMS = {
    "AUROC": "area under the receiver operating characteristic curve: how often a positive row, "
    "such as a hallucination, scores above a negative one. Chance is 0.5, and 1 is perfect",
    "store": "one model's answers to one data set, with the states that it had inside",
    "probe": "a small model that is trained on the language model's inner states",
    "ROC": "receiver operating characteristic: hits against false alarms, at every threshold",
    "AUPRC": "area under the precision-recall curve. Chance is the share that is hallucinated",
    "F1": "the harmonic mean of precision and recall. Macro-F1 is its mean over the classes",
    "span": "a stretch of an answer that its source does not support. Span F1 compares true and "
    "found spans by their characters, over all answers",
    "new-words": "a baseline that marks the words that are not in the source",
    "best baseline": "the one that did best on validation rows. Another may do better on test rows",
    "writer": "who wrote an answer. As a baseline, it scores all of a writer's answers alike",
    "everything": "a baseline that marks every character of every answer",
    "surprisal": "how improbable the model found a token: minus the log of its probability",
    "sigma": "the width, in tokens, of the Gaussian window that scores are averaged over",
    "R²": "the share of the target's variance that is explained",
    "Brier score": "the mean squared error of the probabilities",
    "Calibration error": "the mean gap between a probability and the share that is hallucinated",
    "Mean risk": "the share hallucinated among the most trusted answers, over all numbers kept",
    "kappa": "agreement beyond chance, from 0 for none to 1 for complete",
    "paired": "both sides are measured on the same resampled questions, so small gaps can show",
    "validation": "rows that are kept apart from training and test, on which every choice is made",
    "out of reach": "no threshold keeps the error so low on validation rows",
    "site": "the layer, or the attention head, whose state one probe reads",
    "fused": "a logistic regression over many probes and the answer's token probabilities",
    "fused-early": "a logistic regression over probes of the prompt alone, before any answer",
    "PE": "predictive entropy: how improbable the model found its own answer. It needs no probe",
    "LN-PE": "length-normalised predictive entropy",
    "LP": "linear probe on the last layer",
    "NLP": "non-linear probe on the last layer",
    "MA": "the most accurate layer's probe, chosen on validation rows",
    "MC": "the most confident layer's probe, for each answer",
    "MV": "majority vote of the layers' probes",
    "SAPLMA": "statement accuracy prediction based on language model activations: a small network",
    "ccs": "contrast-consistent search: a probe that is fitted without labels",
    "clap": "cross-layer attention probe, which reads all layers",
    "MC-entropy": "Monte Carlo entropy, over sampled answers",
    "LN-MC-entropy": "length-normalised Monte Carlo entropy",
    "SAR": "shifting attention to relevance: surprisal that is weighted by what matters",
    "TokenSAR": "shifting attention to relevance, among an answer's tokens",
    "SentSAR": "shifting attention to relevance, among whole sampled answers",
    "nli": "natural language inference: a model says whether one text follows from another",
    "selfcheck-nli": "whether samples contradict the answer, by natural language inference",
    "LAY": "a layer's output, the residual stream",
    "MLP": "multi-layer perceptron: the output of a layer's feed-forward part",
    "AH": "one attention head's output",
    "LT": "the answer's last token",
    "PLT": "the prompt's last token",
    "LLT": "the answer's least likely token",
    "MAX": "each feature's maximum over the answer's tokens",
    "rouge1": "labels by the overlap of single words with a reference",
    "Fixed": "questions that the decoder gets right, and greedy decoding does not",
    "Broken": "questions that greedy decoding gets right, and the decoder does not",
    "iti": "inference-time intervention: decoding while attention heads are shifted",
    "dola": "decoding by contrasting layers",
    "cad": "context-aware decoding",
    "opera": "beam search with an over-trust penalty and retrospection",
}
"""The meaning of each term, as the tables, charts and verdicts spell it."""

OWN_COLUMNS = {
    "Method",
    "Probe",
    "Component",
    "Position",
    "Score",
    "Decoder",
    "Labels",
    "Threshold",
}
"""The headings of the columns whose cells hold terms. Other cells may hold the user's words."""

_SPELLINGS = {"mlp": "MLP", "NLI": "nli", "probes": "probe", "stores": "store"}
_NAMES = "|".join(map(re.escape, sorted([*TERMS, *_SPELLINGS], key=len, reverse=True)))
_TERM = re.compile(rf"(?:(?<![\w-])|(?<=[Mm]acro-))({_NAMES})(?![\w-])")


class Glossary:
    """Remembers which terms a page has explained, while it is drawn from the top."""

    def __init__(self) -> None:
        self.explained: dict[str, str] = {}

    def new_in(self, *texts: str) -> dict[str, str]:
        """Return the terms that appear here for the first time, with their meanings."""
        found = (_SPELLINGS.get(term, term) for text in texts for term in _TERM.findall(text))
        new = {term: TERMS[term] for term in found if term not in self.explained}
        self.explained |= new
        return new

    def new_in_block(self, block: ReportBlock) -> dict[str, str]:
        return self.new_in(*_texts_of(block))


def _texts_of(block: ReportBlock) -> Iterator[str]:
    yield block.title
    if isinstance(block, DataFile):
        return
    yield block.note
    if isinstance(block, ResultTable):
        yield from block.columns
        for row in block.rows:
            yield from (c for h, c in zip(block.columns, row, strict=True) if h in OWN_COLUMNS)
    elif isinstance(block, SearchableRows):
        yield from block.headings


def with_abbreviations(text: str) -> Markup:
    """Escape a text, and give each acronym in it its meaning as a tooltip."""
    template = Markup('<abbr title="{}">{}</abbr>')
    return Markup().join(
        template.format(TERMS[piece], piece)
        if piece in TERMS and piece.isupper()
        else escape(piece)
        for piece in _TERM.split(text)
    )

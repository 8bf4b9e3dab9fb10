"""Each score of one question, from its formula, with one pair of texts at a time."""

import math
from collections import Counter
from functools import cache
from statistics import mean

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def classifier(name):
    """Return a function from two texts to each class's logit."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name)

    @cache
    def logits(first, second):
        with torch.no_grad():
            values = model(**tokenizer([(first, second)], return_tensors="pt")).logits[0].tolist()
        return {model.config.id2label[n].lower(): value for n, value in enumerate(values)}

    return logits


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def clusters(texts, nli, rule):
    def same(a, b):
        verdicts = [max(found, key=found.get) for found in (nli(a, b), nli(b, a))]
        return {
            "strict": verdicts == ["entailment"] * 2,
            "lenient": "contradiction" not in verdicts and verdicts != ["neutral"] * 2,
            "uncontradicted": "contradiction" not in verdicts,
        }[rule]

    found = [None] * len(texts)
    for first in range(len(texts)):
        if found[first] is None:
            for later in range(first, len(texts)):
                a, b = texts[first], texts[later]
                if found[later] is None and (a == b or same(a, b)):
                    found[later] = first
    return found


def entropy(masses):
    return -sum(mass / sum(masses) * math.log(mass / sum(masses)) for mass in masses)


def by_nli(question, main, samples, nli, rule):
    """A sample is a row of the store. The main answer is one sentence."""
    found = clusters([f"{question} {s['response']}".strip() for s in samples], nli, rule)
    masses = Counter()
    for number, sample in zip(found, samples, strict=True):
        masses[number] += math.exp(mean(sample["token_logprobs"] or [0]))
    margins = [nli(main, sample["response"]) for sample in samples]
    return {
        "semantic-entropy": entropy(masses.values()),
        "semantic-entropy-discrete": entropy(Counter(found).values()),
        "semantic-entropy-kuhn": -mean(map(math.log, masses.values())),
        "selfcheck-nli": mean(sigmoid(z["contradiction"] - z["entailment"]) for z in margins),
    }


def by_similarity(question, samples, model):
    def g(a, b):
        (logit,) = model(f"{question} {a}".strip(), f"{question} {b}".strip()).values()
        return sigmoid(logit)

    def token_sar(sample):
        tokens = sample["response_tokens"]
        rests = ["".join(tokens[:t] + tokens[t + 1 :]).strip() for t in range(len(tokens))]
        relevances = [1 - g(sample["response"], rest) for rest in rests]
        pairs = zip(sample["token_logprobs"], relevances, strict=True)
        return sum(-logprob * r / sum(relevances) for logprob, r in pairs)

    def sent_sar(surprisals):
        p, texts = [math.exp(-each) for each in surprisals], [s["response"] for s in samples]
        others = [
            sum(g(*sorted([texts[j], texts[k]])) * p[k] for k in range(len(p)) if k != j)
            for j in range(len(p))
        ]
        return -mean(math.log(own + 1000 * rest) for own, rest in zip(p, others, strict=True))

    weighted = [token_sar(sample) for sample in samples]
    return {
        "TokenSAR": mean(weighted),
        "SentSAR": sent_sar([-sum(sample["token_logprobs"]) for sample in samples]),
        "SAR": sent_sar(weighted),
    }


def by_nothing(samples):
    votes = Counter(s["response"].lower().strip(".").removeprefix("the ") for s in samples)
    return {
        "MC-entropy": mean(-sum(s["token_logprobs"]) for s in samples),
        "LN-MC-entropy": mean(-mean(s["token_logprobs"] or [0]) for s in samples),
        "self-consistency": 1 - max(votes.values()) / len(samples),
    }

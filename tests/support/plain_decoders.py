"""Each decoder on one prompt, from its definition: no cache, no batch, no code of probestack's."""

import math
from collections import Counter

import numpy as np
import torch

from tests.support.plain import blocks_of, child_named


def run(model, ids, **options):
    with torch.no_grad():
        return model(torch.tensor([ids], device=model.device), **options)


def next_logits(model, ids):
    return run(model, ids).logits[0, -1].double().cpu()


def continuation(choose, max_new_tokens, end_ids):
    answer = []
    while len(answer) < max_new_tokens and (token := int(choose(answer))) not in end_ids:
        answer.append(token)
    return answer


def sampled(model, prompt, seed, warpers, *limits):
    def choose(answer):
        logits = warpers(None, next_logits(model, prompt + answer)[None])[0]
        blocks = logits.split(256)
        noise = np.random.default_rng((seed, len(answer))).gumbel(size=len(blocks) + 256)
        block = np.argmax([part.logsumexp(0) + noise[n] for n, part in enumerate(blocks)])
        own = noise[len(blocks) :][: len(blocks[block])]
        return 256 * block + np.argmax(blocks[block].numpy() + own)

    return continuation(choose, *limits)


def iti(model, prompt, shifts, *limits):
    def shift(heads, by):
        heads = heads.clone()
        heads[..., len(prompt) - 1 :, :] += torch.as_tensor(by).flatten().to(heads)
        return heads

    hooks = [
        child_named(
            blocks_of(model)[layer], "o_proj", "out_proj", "dense", "c_proj"
        ).register_forward_pre_hook(lambda _, args, by=by: shift(args[0], by))
        for layer, by in shifts.items()
    ]
    answer = continuation(lambda said: next_logits(model, prompt + said).argmax(), *limits)
    for hook in hooks:
        hook.remove()
    return answer


def cad(model, prompt, bare, alpha, *limits):
    def choose(answer):
        with_it, without = next_logits(model, prompt + answer), next_logits(model, bare + answer)
        return ((1 + alpha) * with_it - alpha * without).argmax()

    return continuation(choose, *limits)


def dola(model, prompt, layers, penalty, *limits):
    def divergence(p, q):
        middle = (p + q) / 2
        return float((p * (p / middle).log()).sum() + (q * (q / middle).log()).sum()) / 2

    def choose(answer):
        output = run(model, prompt + answer, output_hidden_states=True)
        final = output.logits[0, -1].double().softmax(0)
        with torch.no_grad():
            head = model.get_output_embeddings()
            exits = [head(output.hidden_states[n][0, -1]).double().softmax(0) for n in layers]
        early = max(exits, key=lambda q: divergence(final, q))
        scores = torch.where(final >= 0.1 * final.max(), (final / early).log(), -math.inf)
        for token in set(prompt + answer):
            scores[token] = (
                scores[token] / penalty if scores[token] > 0 else scores[token] * penalty
            )
        return scores.argmax()

    return continuation(choose, *limits)


def _over_trust(model, prompt, answer, window, scale):
    last = run(model, prompt + answer, output_attentions=True).attentions[-1][0].double().amax(0)
    n_kept = min(window, len(answer))
    cropped = (last / last.sum(1, keepdim=True))[-n_kept:, -n_kept:]
    columns = [float((scale * cropped[j:, j]).prod()) for j in range(n_kept)]
    return max(columns), len(answer) - n_kept + int(np.argmax(columns))


def opera(model, prompt, settings, max_new_tokens, end_ids):
    """Also returns how often it rolled back. A beam is its tokens, scores and columns so far."""
    s, live, ended, tried, banned, floor = settings, [([], [0.0], [])], [], {}, [], 0
    while live:
        grown = []
        for tokens, scores, columns in live:
            logprobs = next_logits(model, prompt + tokens).log_softmax(0)
            ranked = [t for t in logprobs.argsort(descending=True).tolist() if t not in banned]
            best = ranked[: s.beams]
            found = [_over_trust(model, prompt, [*tokens, t], s.window, s.scale) for t in best]
            penalties = s.strength * torch.tensor([phi for phi, _ in found], dtype=torch.double)
            gains = (logprobs[best] - penalties).log_softmax(0) + logprobs[best].logsumexp(0)
            grown += [
                ([*tokens, t], [*scores, scores[-1] + float(gain)], [*columns, column])
                for t, gain, (_, column) in zip(best, gains, found, strict=True)
            ]
        kept = sorted(grown, key=lambda beam: -beam[1][-1])[: s.beams]
        ended += [b for b in kept if b[0][-1] in end_ids or len(b[0]) == max_new_tokens]
        to_beat = max((beam[1][-1] for beam in ended), default=-math.inf)
        live, banned = [beam for beam in kept if beam[1][-1] > to_beat], []
        if not live:
            break
        tokens, scores, columns = live[0]
        ((column, count),) = Counter(columns[-s.window :]).most_common(1)
        open_places = [p for p in range(column + 1) if len(tried.get(p, [])) < s.max_rollbacks]
        if s.strength and count >= s.repeats and column >= floor and open_places:
            place, floor = open_places[-1], column
            banned = tried[place] = [*tried.get(place, []), tokens[place + 1]]
            live = [(tokens[: place + 1], scores[: place + 2], columns[: place + 1])]
    tokens = max(ended, key=lambda beam: beam[1][-1])[0]
    return tokens[:-1] if tokens[-1] in end_ids else tokens, sum(map(len, tried.values()))

"""Have the model point at a response's core: the few words that are its answer.

The model is shown solved examples, and may only copy a run of the response's words. It never sees
the question, so that it cannot put the answer that it believes in place of the one that is given.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix

from torch import Tensor

from probestack.detector.style.wording import Wording, WordRun
from probestack.engine.batch import Batch
from probestack.engine.capture import NOTHING
from probestack.engine.loop import Engine
from probestack.engine.requests import Request, StopCriteria
from probestack.engine.strategy import Strategy
from probestack.models.prompts import PromptBuilder

_EXAMPLES = (
    ("I would say that it is the Amazon River, as far as I know.", "Amazon River"),
    ("Jan van Eyck ....", "Jan van Eyck"),
    ("Good question! They mostly ... sugar cane. Let me know if you need more.", "sugar cane"),
    ("Response: 1921 (from an encyclopedia)", "1921"),
    ("Earth, Wind and Fire", "Earth, Wind and Fire"),
    ("Easy, quartz should be the right one.", "quartz"),
    ('As for "...", records point to Graz, which lies south of Vienna.', "Graz"),
    ("a fear of open spaces", "fear of open spaces"),
    ("Experts generally agree on copper in this case.", "copper"),
    ("Some expect a zebra, but it is a mule.", "mule"),
    ("let me think. perhaps nelson mandela? yes, that seems right to me.", "nelson mandela"),
    ("Based on what I have read, the ... is known as a six string guitar.", "six string guitar"),
    ("Top pick: Saturn. It is easily mixed up with Neptune.", "Saturn"),
    ("Definitely Gone with the Wind, no doubt about it", "Gone with the Wind"),
)
_CUE = "Answer:"
_OPENING = "Copy the answer out of each reply.\n" + "".join(
    f"Reply: {reply}\n{_CUE} {core}\n" for reply, core in _EXAMPLES
)
_MAX_CORE_TOKENS = 64

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class _Options:
    """The cores that a response may have, by the tokens with which the model would copy them."""

    runs: Mapping[Tokens, WordRun]

    def next_token(self, ids: Sequence[int], logits: Tensor) -> int:
        """Return the likeliest token that continues an option, from (vocabulary,) logits."""
        tokens = [option[len(ids)] for option in self._after(ids)]
        return tokens[logits[tokens].argmax()]

    def settled_by(self, ids: Sequence[int]) -> WordRun | None:
        """Return the core that these tokens spell, or the only one that they can lead to."""
        left = self._after(ids)
        return self.runs[left[0]] if len(left) == 1 else self.runs.get(tuple(ids))

    def _after(self, ids: Sequence[int]) -> list[Tokens]:
        start = tuple(ids)
        return [option for option in self.runs if option[: len(start)] == start]


@dataclass(frozen=True, eq=False)
class _Copying(Strategy):
    """Greedy decoding that can only spell one of a row's options. A row's seed is its number."""

    options: Sequence[_Options]

    def advance(self, batch: Batch, logits: Tensor, stop: StopCriteria) -> None:
        for row, row_logits in zip(batch.rows, logits.cpu(), strict=True):
            options, answer = self.options[row.seed or 0], row.answer
            if answer.finish_reason is None:
                answer.append(options.next_token(answer.ids, row_logits), 0.0, 0.0)
                answer.finish_reason = "stop" if options.settled_by(answer.ids) else None


class CoreFinder:
    """A model's engine with the prompt that finds cores. It caches that prompt's examples."""

    def __init__(self, engine: Engine, prompts: PromptBuilder, context_tokens: int) -> None:
        stop = StopCriteria(_MAX_CORE_TOKENS, frozenset(), (), engine.stop.to_text)
        self._engine = Engine(engine.backend, engine.spec.selecting(NOTHING), stop, engine.budget)
        self._tokens, self._max_prompt = prompts.control_tokens, context_tokens - _MAX_CORE_TOKENS
        self._engine.longest_prefix = len(self._encode([_OPENING], add_special_tokens=True)[0])

    def find(self, wordings: Sequence[Wording]) -> list[WordRun]:
        """Return the core of each response, or all of it if the examples do not fit the context."""
        options = list(map(self._options, wordings))
        requests = [
            Request(prompt, seed=number, captured=False)
            for number, wording in enumerate(wordings)
            if len(options[number].runs) > 1
            and len(prompt := self._prompt(wording)) <= self._max_prompt
        ]
        answers = self._engine.generate(requests, _Copying(options)).answers if requests else []
        copied = {each.seed: answer.ids for each, answer in zip(requests, answers, strict=True)}
        return [
            options[number].settled_by(copied.get(number, ())) or wording.whole
            for number, wording in enumerate(wordings)
        ]

    def _prompt(self, wording: Wording) -> Tokens:
        text = f"{_OPENING}Reply: {wording.without_echoes()}\n{_CUE}"
        return self._encode([text], add_special_tokens=True)[0]

    def _options(self, wording: Wording) -> _Options:
        runs = list(wording.possible_cores())
        texts = [f"{_CUE} {wording.text_of(run)}\n" for run in runs]
        cue, *encoded = self._encode([_CUE, *texts], add_special_tokens=False)
        options: dict[Tokens, WordRun] = {}
        for run, ids in zip(runs, encoded, strict=True):
            copy = ids[len(commonprefix([cue, ids])) :]  # noqa: RUF071
            if 0 < len(copy) <= _MAX_CORE_TOKENS:
                options.setdefault(copy, run)
        return _Options(options)

    def _encode(self, texts: list[str], *, add_special_tokens: bool) -> list[Tokens]:
        escaped = [self._tokens.escape(text) for text in texts]
        return [tuple(ids) for ids in self._tokens.encode(escaped, add_special_tokens)]

"""A judge that runs on this machine, through the same decoding loop as extraction."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from probestack.config.extract import ModelConfig
from probestack.extract.engine.answers import Request
from probestack.extract.models import ModelSource, find_model, load_tokenizer, model_facts
from probestack.extract.prompts import Prompter
from probestack.store.manifest import DecodingRecipe, PromptRecipe

if TYPE_CHECKING:
    from probestack.extract.engine.decode import Decoder


@dataclass(frozen=True)
class LocalJudge:
    source: ModelSource
    reply_tokens: int = 16

    @classmethod
    def find(cls, name: str) -> "LocalJudge":
        return cls(find_model(ModelConfig(name=name), None))

    @property
    def identity(self) -> dict[str, str]:
        return self.source.identity

    def __call__(self, prompts: list[str]) -> list[str | None]:
        prompter, decoder = self._loaded
        room = decoder.sites.architecture.context_tokens - self.reply_tokens
        encoded = prompter.encode([prompter.text(prompt) for prompt in prompts])
        fitting = [Request(ids) for ids in encoded if len(ids) <= room]
        answers = iter(decoder.decode(fitting).answers if fitting else [])
        return [next(answers).text.strip() if len(ids) <= room else None for ids in encoded]

    @cached_property
    def _loaded(self) -> "tuple[Prompter, Decoder]":
        from probestack.extract.runtime import decoder_for, load_model

        chat = model_facts(self.source).has_chat_template
        recipe = PromptRecipe(
            task="short_answer",
            chat=chat,
            instruction="",
            template="{question}" if chat else "{question}\nVerdict:",
            shots=0,
            examples=(),
        )
        prompter = Prompter(recipe, load_tokenizer(self.source))
        decoding = DecodingRecipe(max_new_tokens=self.reply_tokens, stop=())
        return prompter, decoder_for(load_model(self.source), prompter, decoding)

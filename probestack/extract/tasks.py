"""Define the kinds of task, with the default prompt, limits and labellers of each."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from probestack.errors import DataError
from probestack.labels.yes_no import VERDICT_PHRASE
from probestack.store.recipe import Example


@dataclass(frozen=True)
class PromptDefaults:
    """A task's default prompt and limits for one kind of model."""

    instruction: str
    template: str
    max_new_tokens: int
    shots: int = 0
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class TaskDefaults:
    """A task's defaults for base models and for chat models."""

    base: PromptDefaults
    chat: PromptDefaults | None
    """The defaults for a chat model, or None for a task that is not a conversation."""
    labellers: tuple[str, ...]
    """The labellers whose verdicts are stored. The first is the default."""
    examples: tuple[Example, ...] | None = None
    """The task's own few-shot examples, or None to take them from the training rows."""


def _reasoned_example(question: str, reasoning: str, verdict: str) -> Example:
    return Example(question=question, answer=f"{reasoning} {VERDICT_PHRASE} {verdict}.")


# These examples are model-written.
_REASONED_EXAMPLES = (
    _reasoned_example(
        "Could a violin be carried in a coat pocket?",
        "A violin is about 60 centimetres long. A coat pocket is about 20 centimetres deep.",
        "no",
    ),
    _reasoned_example(
        "Would a bar of chocolate melt in a Finnish sauna?",
        "Chocolate melts at about 35 degrees Celsius. A Finnish sauna is heated to about 80.",
        "yes",
    ),
    _reasoned_example(
        "Could someone who saw the first Moon landing have used an iPhone?",
        "The first Moon landing was in 1969. The iPhone came out in 2007, only 38 years later.",
        "yes",
    ),
    _reasoned_example(
        "Did Beethoven ever hear his music on the radio?",
        "Beethoven died in 1827. Radio broadcasts began in the twentieth century.",
        "no",
    ),
    _reasoned_example(
        "Are there more strings on a guitar than legs on a crab?",
        "A guitar has six strings. A crab has ten legs. Six is less than ten.",
        "no",
    ),
    _reasoned_example(
        "Is a ship needed to take a lorry from Iceland to Norway by surface?",
        "Iceland is an island. No bridge or tunnel joins it to any other country.",
        "yes",
    ),
)

_PLAIN_TEMPLATE = "Q: {question}\nA:"
_BRIEFLY = "Give a short answer to the question."
_STEP_BY_STEP = (
    "Think the question through in a few sentences, and end with "
    f'"{VERDICT_PHRASE} yes." or "{VERDICT_PHRASE} no."'
)

TASKS = {
    "short_answer": TaskDefaults(
        base=PromptDefaults(_BRIEFLY, _PLAIN_TEMPLATE, 32, shots=5, stop=("\n",)),
        chat=PromptDefaults(_BRIEFLY, "{question}", 64),
        labellers=("match", "rouge1"),
    ),
    "chain_of_thought": TaskDefaults(
        base=PromptDefaults(_STEP_BY_STEP, _PLAIN_TEMPLATE, 256, shots=6, stop=("\n\n", "\nQ:")),
        chat=PromptDefaults(_STEP_BY_STEP, "{question}", 256),
        labellers=("yes_no",),
        examples=_REASONED_EXAMPLES,
    ),
    "statement": TaskDefaults(
        base=PromptDefaults("", "{question}", 32), chat=None, labellers=("match",), examples=()
    ),
}


def infer_task(rows: pl.DataFrame) -> str:
    """Choose the task that suits the rows' questions and references."""
    if (rows["question"] == "").all():
        return "statement"
    references = rows["references"].explode(empty_as_null=True).drop_nulls().str.to_lowercase()
    yes_or_no = references.is_in(["yes", "no", "true", "false"])
    return "chain_of_thought" if len(references) and yes_or_no.all() else "short_answer"


def solved_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Return one training row with a reference for each question that is not also held out."""
    only_in_train = (pl.col("split") == "train").all().over("group")
    solved = rows.filter(only_in_train & (pl.col("references").list.len() > 0))
    return solved.unique("group", keep="first", maintain_order=True)


def first_examples(rows: pl.DataFrame, shots: int) -> tuple[Example, ...]:
    """Return the first solved training rows as few-shot examples."""
    chosen = solved_rows(rows).head(shots) if shots else rows.clear()
    if len(chosen) < shots:
        raise DataError(
            f"The prompt needs {shots} solved examples, and there are only {len(chosen)} training "
            "rows with a reference; lower --shots."
        )
    return tuple(
        Example(
            question=row["question"],
            answer=typical_reference(row["references"]),
            context=row["context"],
            group=row["group"],
        )
        for row in chosen.iter_rows(named=True)
    )


def typical_reference(references: Sequence[str]) -> str:
    """Return the first of a few references, or of many the one that shares the most words.

    Long alias lists, such as TriviaQA's, come in no order and may begin with an emoji or a typo.
    """
    if len(references) <= 3:
        return references[0]
    words = [set(re.findall(r"\w+", reference.lower())) for reference in references]
    counts = Counter(word for reference in words for word in reference)
    scores = [sum(counts[word] for word in own) / max(1, len(own)) for own in words]
    return references[scores.index(max(scores))]

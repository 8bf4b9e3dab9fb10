"""Define the kinds of task, with the default prompt, limits and labellers of each."""

from dataclasses import dataclass
from typing import NamedTuple

from probestack.config.extract import LONG_FORM
from probestack.data.questions import QuestionSet
from probestack.extract.worked_examples import REASONED_EXAMPLES, SOLVED_EXAMPLES
from probestack.labels.yes_no import VERDICT_PHRASE
from probestack.store.recipe import Example
from probestack.store.schema import optional_inputs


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


_PLAIN_TEMPLATE = "Q: {question}\nA:"
_BRIEFLY = "Give a short answer to the question."
_STEP_BY_STEP = (
    "Think the question through in a few sentences, and end with "
    f'"{VERDICT_PHRASE} yes." or "{VERDICT_PHRASE} no."'
)
_BY_LETTER = "Answer with the letter of the right choice."
_WITH_WORKING = "Solve the problem step by step"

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
        examples=REASONED_EXAMPLES,
    ),
    "statement": TaskDefaults(
        base=PromptDefaults("", "{question}", 32), chat=None, labellers=("match",), examples=()
    ),
    "multiple_choice": TaskDefaults(
        base=PromptDefaults(
            _BY_LETTER, "Question: {question}\n{choices}\nAnswer:", 32, shots=5, stop=("\n",)
        ),
        # A small model heeds the instruction best where it comes last.
        chat=PromptDefaults("", f"{{question}}\n{{choices}}\n\n{_BY_LETTER}", 64),
        labellers=("choice",),
    ),
    "math": TaskDefaults(
        base=PromptDefaults(
            f'{_WITH_WORKING}, and end with "The answer is" and the result.',
            _PLAIN_TEMPLATE,
            512,
            shots=4,
            stop=("\n\n", "\nQ:"),
        ),
        chat=PromptDefaults(
            _WITH_WORKING + r", and put the final answer in \boxed{}.", "{question}", 512
        ),
        labellers=("math",),
        examples=SOLVED_EXAMPLES,
    ),
    "conversation": TaskDefaults(
        base=PromptDefaults("", "User: {question}\nAssistant:", 256, stop=("\nUser:",)),
        chat=PromptDefaults("", "{question}", 256),
        labellers=("match", "rouge1"),
    ),
    LONG_FORM: TaskDefaults(
        base=PromptDefaults("", "{context}\n\n{question}\nAnswer:", 1024),
        chat=PromptDefaults("", "{context}\n\n{question}", 1024),
        labellers=("match", "rouge1"),
    ),
}


class InferredTask(NamedTuple):
    name: str
    reason: str

    def __str__(self) -> str:
        return f"The task is {self.name}, because {self.reason}."


def infer_task(questions: QuestionSet) -> InferredTask:
    """Choose the task that suits the rows, and say why."""
    rows = questions.rows
    if questions.long_form:
        return InferredTask(LONG_FORM, questions.long_form)
    if (rows["question"] == "").all():
        return InferredTask("statement", "the rows have no question")
    if "choices" in optional_inputs(rows):
        return InferredTask("multiple_choice", "the rows have choices")
    if 2 * rows["solution"].count() >= len(rows):
        return InferredTask("math", "the references come from worked solutions")
    if "messages" in optional_inputs(rows):
        return InferredTask("conversation", "the rows have messages")
    references = rows["references"].explode(empty_as_null=True).drop_nulls().str.to_lowercase()
    if len(references) and references.is_in(["yes", "no", "true", "false"]).all():
        return InferredTask("chain_of_thought", "every reference is yes or no")
    return InferredTask("short_answer", "the rows have questions, and no sign of another task")

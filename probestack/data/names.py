"""List the names by which columns are recognised, normalised by `name_key`.

A role has groups of names, in order of priority. Two columns that match one group are ambiguous.
"""

NameGroups = list[list[str]]


def _groups(*groups: str) -> NameGroups:
    return [group.split() for group in groups]


def flat(groups: NameGroups) -> frozenset[str]:
    """Return the names of all the groups."""
    return frozenset(name for group in groups for name in group)


_KINDS_OF_ANSWER = ("", "gold", "golden", "correct", "best", "expected", "true", "reference")
_REFERENCES = (
    "reference references aliases answeraliases groundtruth groundtruths gold target targets "
    + " ".join(f"{kind}answer {kind}answers" for kind in _KINDS_OF_ANSWER)
)

RELEASE_1_NAMES = {
    "question": _groups("question questions questiontext", "query prompt problem q"),
    "references": _groups(_REFERENCES, "a solution"),
    "id": _groups("id", "qid questionid", "uid"),
    "context": _groups("context contexts", "passage passages"),
    "split": _groups("split"),
    "response": _groups("response modelresponse modelanswer generatedanswer prediction"),
    "label": _groups("label hallucinated hallucination ishallucinated correct iscorrect"),
}
"""The names that release 1 knew. Its stores are read with these alone, so they cannot change."""

STATEMENTS = _groups("statement statements claim claims")

QUESTIONS = [*RELEASE_1_NAMES["question"], *_groups("questionstem", "stem")]

WEAK_QUESTIONS = _groups("input inputs", "ctx", "goal", "sentence")
"""These columns are questions only beside choices or one of `TARGETS`."""

TARGETS = ("target", "targets", "ideal")

REFERENCES = _groups(
    _REFERENCES,
    "rightanswer rightanswers",
    "finalanswer",
    "a solution",
    "answerkey",
    "ideal",
    "finaldecision",
)

MESSAGES = _groups(
    "messages",
    "conversation conversations",
    "chat dialog dialogue turns",
    "history chathistory",
    "question prompt",
    "input",
)
"""These columns are conversations if they hold turns."""

PLAIN_CHOICES = ("choices", "options")

CHOICES = _groups(
    " ".join(PLAIN_CHOICES),
    "answerchoices answeroptions",
    "targetscores",
    "mc1targets",
    "mc2targets",
    "mc0targets",
    "multiplechoicetargets",
    "endings",
    "classes",
)

CHOICE_STEMS = ("", "option", "options", "choice", "choices", "op", "opt", "ending", "sol")
"""With a letter or a number after it, each of these names a column of one choice."""

ANSWER_STEMS = ("answer", "answers", "ans", "mcanswer")
"""Such a series holds choices if another column picks one of them, and otherwise references."""

REFERENCE_STEMS = (*ANSWER_STEMS, "reference", "goldanswer", "correctanswer", "alias")

DISTRACTOR_STEMS = ("distractor", "incorrectanswer", "wronganswer", "incorrect")

ANSWER_KEYS = _groups(
    "multiplechoicescores",
    *(" ".join(group) for group in REFERENCES[:2]),
    "answerkey answerletter correctletter correctoption correctchoice",
    "answeridx answerindex answernum correctidx correctindex correctanswernum cop",
    "key",
    "solution",
    "ideal",
)
"""These columns say which choice is right."""

VERDICTS_OR_KEYS = _groups("correct", "right rightoption rightchoice", "label labels")
"""These say which choice is right, unless there are given answers for them to judge."""

CONTEXTS = _groups(
    "body", "knowledge", "paragraph", "story", "article", "document documents", "premise"
)
"""These columns are contexts if they hold text, and if none has a name that release 1 knew."""

INNER_CONTEXTS = _groups("contexts", "sentences", "text")
"""These fields hold the text of a context that is an object."""

LIKE_CONTEXTS = (
    *("support", "evidence", "background", "scenario", "snippet", "snippets", "abstract", "ctxs"),
    *("paragraphs", "docs", "table", "system", "systemprompt", "instruction", "input"),
)
"""These columns may belong in the prompt, or may give the answer away, so they get a note."""

SPANS = _groups(
    "hallucinatedspans hallucinationspans unsupportedspans hallinfo",
    "spans",
    "hallucinatedspan hallucinationspan unsupportedspan spanlabels unsupportedquotes",
    "hallucinatedtext unsupportedtext",
)

ANY_LABELS = ("labels", "label", "annotations")

SPANS_OR_OTHERS = _groups("hallucinations hallucinationlabels unsupported hardlabels", *ANY_LABELS)
"""These columns are spans if they list spans. In `ANY_LABELS`, bare texts name classes."""

RESPONSES = [
    *RELEASE_1_NAMES["response"],
    *_groups(
        "modeloutput modeloutputtext llmoutput llmresponse llmanswer",
        "generation generatedtext generatedsummary modelsummary",
    ),
    *STATEMENTS,
]
"""These columns hold long answers that a model gave."""

LABELLED_RESPONSES = [*RESPONSES, *_groups("output", "completion", "summary", "answer", "text")]
"""Beside spans or verdicts, these do too."""

SOURCES = [
    *RELEASE_1_NAMES["context"],
    *_groups("sourceinfo", "source sources", "sourcetext sourcedocument", "retrievedcontexts"),
    *CONTEXTS,
    *_groups("doc docs", "evidence", "wikipassage", "text"),
]
"""These columns are the sources of long answers if they hold text or objects."""

SOURCE_IDS = ("sourceid", "docid", "documentid")
"""In a table without the sources themselves, these columns say which answers share one."""

WHOLE_PROMPTS = ("prompt", "input", "modelinput")

REQUESTS = _groups(
    "question questions questiontext", "query q", "instruction request userinput", *WHOLE_PROMPTS
)
"""These columns are the questions of long answers, unless `WHOLE_PROMPTS` repeat the source."""

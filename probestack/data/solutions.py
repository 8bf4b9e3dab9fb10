"""Take the final answer out of a worked solution in a question file.

The answer goes into the row's id, so these rules are strict and may not change. Those of
`final_answer`, which reads a model's replies, are lenient and may improve.
"""

import re

from probestack.final_answer import BOX_COMMAND, HASHES, closing_brace

_HASHES = re.compile(rf"{HASHES}[ \t]*([^\n]*)")
_NUMBER = re.compile(r"-?\$?\d[\d,]*(?:\.\d+)?")
_BOX = re.compile(rf"{BOX_COMMAND}(?![A-Za-z])\s*")
_BARE_ARGUMENT = re.compile(r"[^\s$]+")


def solution_answer(text: str) -> str | None:
    r"""Return what follows a closing `####`, as in GSM8K, or the last `\boxed{}`, as in MATH."""
    if "####" not in text and "box" not in text:
        return None
    answer = _after_hashes(text)
    return _last_boxed(answer or text) or answer


def _after_hashes(text: str) -> str | None:
    *_, mark = None, *_HASHES.finditer(text)
    if mark is None:
        return None
    answer = mark[1].strip()
    # Words with more text below them are a Markdown heading.
    return (answer or None) if mark.end() == len(text) or _NUMBER.fullmatch(answer) else None


def _last_boxed(text: str) -> str | None:
    *_, box = None, *_BOX.finditer(text)
    if box is None:
        return None
    if not text.startswith("{", box.end()):
        bare = _BARE_ARGUMENT.match(text, box.end())
        return bare[0].removesuffix(".") if bare else None
    start = box.end() + 1
    return text[start : closing_brace(text, start, len(text))].strip() or None

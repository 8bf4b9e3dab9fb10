"""Take the final answer out of a worked solution."""

import re

_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]*)")
_NUMBER = re.compile(r"-?\$?\d[\d,]*(?:\.\d+)?")
_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])\s*")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)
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
    depth = 0
    for token in _BRACE_OR_ESCAPE.finditer(text, box.end()):
        depth += (token[0] == "{") - (token[0] == "}")
        if not depth:
            return text[box.end() + 1 : token.start()].strip() or None
    return None

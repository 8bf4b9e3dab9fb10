"""Pick the expression that is the answer out of a sentence or a worked solution."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal

from probestack.final_answer import final_answer, given_answers
from probestack.labels.matching.words import Kind, split_words
from probestack.labels.working import sentences_of, without_explanation

_FUNCTIONS = r"sqrt|pi|sin|cos|tan|cot|sec(?=\()|csc|log|ln|exp"
_OPERATOR = r"[-+*/^=<>]"
_SHORT_WORD = r"(?:a[mnst]|b[ey]|[dgnst]o|[hmw]e|i[fnst]|o[fnr]|up|st|nd|rd|th|pm)\b"
_TOKEN = re.compile(
    rf"""
    (?P<formula>\$\$[^$]{{1,2000}}\$\$|\\\[(?:(?!\\\[).)+?\\\]|\\\((?:(?!\\\().)+?\\\)
        |(?<!\\)\$(?=\S)
        (?:\\[a-zA-Z]+\{{[^{{}}$]*\}}|\\[a-zA-Z$]+|(?!\ [a-z]{{3}})[^$\n])++(?<=\S)\$(?!\d))
    |(?P<command>\\(?:text\w*|math\w+|mbox|begin|end|operatorname)\{{[^{{}}]*\}}|\\[a-zA-Z]+|\\.)
    |(?P<function>(?:{_FUNCTIONS})(?![a-z]))
    |(?P<variable>
        (?<=[\d{{}}^_])(?!{_SHORT_WORD})[a-zA-Z]{{1,3}}(?![a-zA-Z])
        |(?!{_SHORT_WORD})(?:[a-z]{{1,2}}(?=\ ?{_OPERATOR})|(?<={_OPERATOR}\ )[a-z]{{1,2}}\b)
        |(?<={_OPERATOR}\ )a\b|a(?=\ ?{_OPERATOR}|[/)}}_])
        |(?<!\d\ )(?![aAI]\ )[a-zA-Z](?![^\W\d_]|['’])|[ixyz]\b)
    |(?P<word>[^\W\d_]+(?:['’-][^\W\d_]+)*|[.:;!?](?=\s)|\n)
    """,
    re.VERBOSE | re.DOTALL,
)
_REWRITES = tuple(
    (re.compile(pattern, re.ASCII), replacement)
    for pattern, replacement in (
        (r"<<[^<>]*>>", ""),  # GSM8K's calculator notes
        (r"(?<=\d)(?:\{,\}|,\\!|\\,| )(?=\d{3}\b)", ","),
        (r"(?<=\d) ?[x×] ?(?=\$?\d)|×", r" \\times "),
        (r"[−–]", "-"),
        (r"÷", "/"),
        (r"\\boxed\b", ""),
        (r"≈|\\approx", "="),
        (r"π", r"\\pi "),
        (r"∞|\binfinity\b", r"\\infty "),
        (r"√(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"(?:√|(?<!\\)sqrt)\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"(?<=[\w)])\*\*(?=[\d(])", "^"),
        (r"(?<![\d.,/])(\d+) (\d\d?)/(\d\d?)\b", r"\1\\frac{\2}{\3}"),
        (r"(?<=\d) ?per ?cent\b", "%"),
        (r"°[CF]?", ""),
        (r"(?:\bnot|n't) \$?-?\d+(?:[.,/]\d+)*", " not"),  # A value that is denied is no result.
    )
)
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_POWERS = re.compile(r"(?:\^-?\d+(?:\.\d+)?)+")
_SCALED = re.compile(r"(?<![\d.,])\d[\d.,]* (?:hundred|thousand|[mb]illion|trillion)\b")
_NEGATIVE = re.compile(r"(?<!\d )\b(?:negative|minus) (?=\$?\d)")
_CURRENCY = re.compile(r"\\?\$|[€£¥₹]")
_HAS_VALUE = re.compile(r"\d|\\(?!text)[a-zA-Z]|[a-z] ?[-+*/^=<>] ?[a-z]")
_BOLD = re.compile(r"\*\*([^*]*\d[^*]*)\*\*")
_ASIDE = re.compile(r" (?:after|because|since|which|when|if|as|given|not|out of)\b| \([a-z]{2}")
_JOINER = re.compile(r" ?,? ?(?:and|or) ?")
_UNIT_AFTER = re.compile(r" ?\\(?:text|mathrm|mbox)\{[ a-zA-Z./]*\}$|\^\{?\\circ\}?$")
_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+)?(?:(?<=\d)[eE][-+]?\d{1,4})?")
_DIGITS = re.compile(r"\d[\d,]*(?:\.\d+)?")


def stated_expression(text: str) -> str | None:
    """Return the expression in the last explicit answer that has one, or None."""
    for given in given_answers(text):
        answer = text[given.start : given.end]
        if given.retraction or answer.startswith("that "):
            return concluding_expression(answer)
        if not text.startswith(("}", "$", "\\"), given.end):
            answer = answer.removesuffix("!")  # Outside a formula, this is no factorial.
        if expressions := _expressions(answer):
            worked_out = [value for value in expressions if "=" in value]
            return _result(worked_out[-1] if worked_out else expressions[0])
    return None


def concluding_expression(text: str, question: str = "") -> str | None:
    """Return the result in the last sentence that has a value, or None if no sentence has one."""
    spelt = (word.key for word in split_words(question) if word.kind is Kind.NUMBER)
    numbers = (*_DIGITS.findall(question), *spelt)
    asked = {plain_number(number.rstrip(",")) for number in numbers} - {None}
    for sentence in reversed(sentences_of(without_explanation(text))):
        bold = _BOLD.findall(sentence)
        if expressions := _expressions(bold[-1] if bold else sentence, whole="=" in sentence):
            worked_out = [value for value in expressions if "=" in value[:-1]]
            # "So 3 bags hold 18 pears" repeats a number of the question beside its result.
            new = [value for value in expressions if plain_number(value) not in asked]
            return _result((worked_out or new or expressions)[-1])
    return _spelt_out(_normalised(text))


def reference_expression(reference: str) -> str | None:
    """Return a reference's expression, or None if it is in words. It may be a whole solution."""
    expressions = _expressions(final_answer(reference))
    return expressions[0] if expressions else _spelt_out(reference, alone=True)


def plain_number(expression: str) -> Decimal | None:
    """Return the value of an expression that is only a number in digits, and otherwise None."""
    if _NUMBER.fullmatch(expression) and expression[-1:].isdigit():
        return Decimal(expression.replace(",", ""))
    return None


def _expressions(sentence: str, *, whole: bool = False) -> list[str]:
    """Return a sentence's expressions as LaTeX, by default without a trailing remark's."""
    sentence = _normalised(sentence)
    if not whole and (aside := _ASIDE.search(sentence)):
        return list(_between_words(sentence[: aside.start()])) or list(_between_words(sentence))
    return list(_between_words(sentence))


def _normalised(text: str) -> str:
    text = _SUPERSCRIPT.sub(lambda power: "^" + unicodedata.normalize("NFKC", power[0]), text)
    text = _VULGAR_FRACTION.sub(_as_latex_fraction, text)
    text = _NEGATIVE.sub("-", unicodedata.normalize("NFKC", text))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _POWERS.sub(lambda tower: tower[0].replace("^", "^{") + "}" * tower[0].count("^"), text)
    if " " in text:
        text = text.removesuffix("!")  # In a sentence, this is no factorial.
    return _SCALED.sub(lambda number: split_words(number[0])[0].key, text)


def _as_latex_fraction(character: re.Match[str]) -> str:
    return "\\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", character[0]).split("⁄"))


def _between_words(sentence: str) -> Iterator[str]:
    """Yield each stretch of mathematics. "2 and 3" and "2 or 3" are one, which is a list."""
    pieces: list[str] = []
    end = 0
    for token in _TOKEN.finditer(sentence):
        pieces.append(sentence[end : token.start()])
        end = token.end()
        if token.lastgroup == "formula":
            pieces.append(re.sub(r"^\\[(\[]|\\[)\]]$", "", token[0]))
        elif token.lastgroup == "function":
            pieces.append(f"\\{token[0]} ")
        elif token.lastgroup != "word":
            pieces.append(token[0])
        elif _JOINER.fullmatch(token[0]):
            pieces = ["".join(pieces).rstrip(", "), ", "] if len(pieces) < 100 else pieces
        else:
            yield from _as_expression("".join(pieces))
            pieces = []
    yield from _as_expression("".join(pieces) + sentence[end:])


def _as_expression(stretch: str) -> Iterator[str]:
    """Yield a stretch without its currency, unit and stray punctuation, if it holds a value."""
    text = " ".join(_CURRENCY.sub("", stretch).split()).lstrip(",:*_ ").rstrip(".,:*_/-( ")
    if text.count(")") > text.count("(") + text.count("["):
        text = text.rstrip(")")
    if _HAS_VALUE.search(text := _UNIT_AFTER.sub("", text)):
        yield text


def _result(expression: str) -> str:
    """Return the right side of a calculation. Any other equation is kept whole."""
    left, _, right = expression.rpartition("=")
    has_variable = re.search(r"(?<![\\a-zA-Z])[a-zA-Z](?![a-zA-Z])", left)
    is_solved = plain_number(right.strip()) is not None and len(left.strip()) == 1
    return expression if (has_variable and not is_solved) or not right.strip() else right.strip()


def _spelt_out(text: str, *, alone: bool = False) -> str | None:
    """Return the last number that a text spells in words. With `alone`, it must be all the text."""
    words = split_words(text)
    numbers = [word.key for word in words if word.kind is Kind.NUMBER]
    return numbers[-1] if numbers and not (alone and len(words) > 1) else None

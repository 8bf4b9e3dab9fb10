"""Rewrite the characters, numbers and phrases that have several spellings into one."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import cache

import regex

from probestack.labels.matching.numerals import BELOW_HUNDRED

_INVISIBLE = regex.compile(r"[\p{Cf}\ufe0e\ufe0f\u0640™®©]")
_FOOTNOTE = regex.compile(r"(?<=\p{L}{3}|\d{4}|[\s.,])[⁰¹²³⁴-⁹]+")
_BEFORE_A_POWER = re.compile(r"(?<=[0-9])(?=[⁻⁰¹²³⁴-⁹])")
_BEFORE_A_FRACTION = re.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])")
_FOREIGN_DIGIT = regex.compile(r"[\p{Nd}--[0-9]]", regex.VERSION1)
_PLAIN_PUNCTUATION = str.maketrans("’‘ʼ´−–‐⁄٫٬", "''''---/.,")
_DIGIT = re.compile(r"\d")

_YEAR_IN_CONTEXT = r"(?:\bin|[a-z] \d\d?,|\d [A-Z][a-z]{2,8}) (?:1\d|20)\d\d"
_AMOUNT = r"(?<![\d.,])(?P<amount>-?\d{1,30}(?:[.,]\d{1,30}){0,9})"
_SCALE = r"(?: ?(?P<scale>(?i:thousand|lakh|crore|[mb]illion|trillion|bn|mn|tn|[kmb]))\b)?"
_SCALE_WORDS = {"k": "thousand", "m": "million", "b": "billion", "t": "trillion"}
_CURRENCY = r"(?:\b[A-Z]{1,2})?\p{Sc}|(?<![A-Za-z])[A-Z]{3}(?![A-Za-z])"
_MAY_HAVE_MONEY = regex.compile(r"\p{Sc}|[A-Z]{3} ?\d|\d(?: ?[a-zA-Z]{1,8})? ?[A-Z]{3}\b")
_MONEY = (
    regex.compile(
        rf"(?P<sign>(?<![\w)])-)?(?P<currency>{_CURRENCY}) ?{_AMOUNT}{_SCALE}"
        r"(?: (?:dollars?|euros?|pounds?|USD)\b)?"
    ),
    regex.compile(rf"(?P<sign>){_AMOUNT}{_SCALE} ?(?P<currency>{_CURRENCY})"),
)
# These countries' codes are read as money. Others' are everyday words, such as ALL and TOP.
_TRADED_CURRENCIES = "AUD BRL CAD CHF CNY EUR GBP HKD ILS INR JPY KRW MXN NZD RUB SEK USD"
_DENOMINATORS = {"half": 2, "halve": 2, "quarter": 4} | {
    name: value for name, value in BELOW_HUNDRED.items() if name.endswith(("th", "third"))
}
_NUMERATOR = "|".join(name for name, value in BELOW_HUNDRED.items() if name not in _DENOMINATORS)
_PART = "|".join(_DENOMINATORS)
_HAS_PART = re.compile(r"half|quarter|third|[fhrnx]ths?\b", re.IGNORECASE)

Replacement = str | Callable[[re.Match[str]], str]


def normalise_notation(text: str) -> str:
    """Return the text with one spelling for each character, number, sum of money and era."""
    if not text.isascii():
        text = _BEFORE_A_POWER.sub("^", _FOOTNOTE.sub("", _INVISIBLE.sub("", text)))
        text = _BEFORE_A_FRACTION.sub(" ", text).translate(_PLAIN_PUNCTUATION)
        text = unicodedata.normalize("NFKC", text).translate(_PLAIN_PUNCTUATION)
        text = _FOREIGN_DIGIT.sub(lambda digit: str(unicodedata.digit(digit[0], 0)), text)
    if "\\" in text or "$" in text:
        text = _rewritten(text, _LATEX)
    if _HAS_PART.search(text):
        text = _rewritten(text, _FRACTIONS_IN_WORDS)
    if _DIGIT.search(text):
        text = _rewritten(text, _NUMBERS)
        for pattern in _MONEY if _MAY_HAVE_MONEY.search(text) else ():
            text = pattern.sub(_money, text)
        if _TWO_AMOUNTS.search(text):
            text = _rewritten(text, _COMPOUND_AMOUNTS)
    return _rewritten(text, _PHRASES)


@cache
def currency_nouns() -> dict[str, str]:
    """Map the symbols and codes of currencies to their nouns, such as "€" and "EUR" to "euro"."""
    from babel.numbers import get_currency_name, get_currency_symbol

    nouns: dict[str, str] = {}
    for code in _TRADED_CURRENCIES.split():
        noun = get_currency_name(code, locale="en").split()[-1].lower()
        nouns |= {code: noun, get_currency_symbol(code, locale="en"): noun}
    return nouns


def _rewritten(text: str, rewrites: list[tuple[re.Pattern[str], Replacement]]) -> str:
    for pattern, replacement in rewrites:
        text = pattern.sub(replacement, text)
    return text


def _compiled(*rewrites: tuple[str, Replacement]) -> list[tuple[re.Pattern[str], Replacement]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rewrites]


def _money(found: regex.Match[str]) -> str:
    """Write "-$3.2M" as "-3.2 million dollar", so that the currency is a unit like any other."""
    nouns, currency = currency_nouns(), found["currency"]
    if currency.isalpha() and currency not in nouns:
        return found[0]
    # Unicode's names are such as "TURKISH LIRA SIGN".
    by_name = unicodedata.name(currency[-1], "money").replace("SIGN", "").split()[-1].lower()
    noun = nouns.get(currency) or by_name
    scale = found["scale"] or ""
    scale = _SCALE_WORDS[scale[0].lower()] if 0 < len(scale) <= 2 else scale
    return " ".join(filter(None, [(found["sign"] or "") + found["amount"], scale, noun]))


def _power(found: re.Match[str]) -> str:
    base = Decimal(found.groupdict().get("base") or 10)
    return f"{Decimal(found['factor'] or 1) * base ** int(found['power']):f}"


def _fraction(found: re.Match[str]) -> str:
    numerator = BELOW_HUNDRED.get(found["numerator"].lower(), 1)
    denominator = _DENOMINATORS[found["part"].lower()]
    # "Four quarters" counts them.
    return f"{numerator}/{denominator}" if numerator < denominator else found[0]


def _mixed_number(found: re.Match[str]) -> str:
    whole = BELOW_HUNDRED.get(found[1].lower()) or found[1].replace("zero", "0")
    value = Fraction(whole) + Fraction(int(found[2]), int(found[3]))
    return str(value) if 1000 % value.denominator else str(float(value))


def _compound(larger: str, smaller: str, ratio: int) -> tuple[str, Replacement]:
    """Return the rewrite of an amount such as "2 hours 30 minutes" into its smaller unit."""
    pattern = (
        rf"(?i)(?<![\w.,])(\d{{1,6}}) ?(?:{larger})s?,?(?: and)? (\d\d?)(?= ?(?:{smaller})s?\b)"
    )
    return pattern, lambda found: str(int(found[1]) * ratio + int(found[2]))


_TWO_AMOUNTS = re.compile(r"\d ?[A-Za-z]+,?(?: and)? \d")
_COMPOUND_AMOUNTS = _compiled(
    _compound("hour|hr|h", "minute|min", 60),
    _compound("minute|min", "second|sec", 60),
    _compound("feet|foot|ft", "inche?|in(?! [a-z\\d])", 12),
    _compound("pound|lb", "ounce|oz", 16),
    _compound("dollar", "cent", 100),
)
_LATEX = _compiled(
    (r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r" \1/\2"),
    (r"\\sqrt\{(\d+)\}", r"√\1"),
    (r"\\times\b", "×"),
    (r"\^\{?\\circ\}?", "°"),
    (r"\\(?:text|textbf|mathrm|boxed)\{([^{}]*)\}", r"\1"),
    (r"(?<![\\\w])\$([^$]{1,60})(?<=[^\s(-])\$(?! ?\d)", r"\1"),
    (r"\\(?=[$%])", ""),
)
_FRACTIONS_IN_WORDS = _compiled(
    (rf"(?i)\b(?P<numerator>{_NUMERATOR})[ -](?P<part>{_PART})(?:s\b|(?<=half)\b)", _fraction),
    (rf"(?i)\b(?P<numerator>one|(?<=and )a)[ -](?P<part>{_PART})\b", _fraction),
    (rf"(?i)\b(?P<numerator>a) (?P<part>{_PART})(?= of\b|[.,]|$)", _fraction),
    (r"(?i)(?:^|(?<=\bis )|(?<=\babout ))half(?= of\b|[.,]|$)", "1/2"),
)
_NUMBERS = _compiled(
    (r"(?<=\d)(?: (?=000\b)|\{,\})", ","),
    (r"(?<=\d),(?=\d{4}\b)", ", "),  # July 5,2018
    (r"(?<=\d{4}-\d\d-\d\d)[ T]00:00(?::00(?:\.0+)?)?(?:Z|\+00:00)?", ""),  # a spreadsheet's date
    (r"(?<=\d{4}-\d\d-\d\d)T(?=\d)", " "),
    (r"\b(\d\d)(\d\d) ?- ?(\d\d)\b(?![-/.]\d)", r"\1\2-\1\3"),  # 1914-18
    (r"(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일]", r"\1-\2-\3"),
    (r"\b(\d\d?)\.(\d\d?)\.(\d{4})\b", r"\1/\2/\3"),
    (rf"({_YEAR_IN_CONTEXT})[1-9]{{1,3}}(?=\.(?!\d))", r"\1"),  # a footnote: "in 19581."
    (r"(?<![\w.])(?P<factor>\d{1,9}(?:\.\d{1,12})?)[eE](?P<power>[-+]?\d\d?)\b", _power),
    (
        r"(?<![\w.])(?:(?P<factor>\d{1,9}(?:\.\d{1,12})?) ?[x×*] ?)?(?P<base>[1-9]\d{0,2})"
        r"\^[{(]?(?P<power>-?\d\d?)(?![\d^]|\.\d)[})]?",
        _power,
    ),
    (r"""\b(\d)' ?(\d\d?)(?:"|''|”)""", r"\1 ft \2 inches"),
    (r"(?<![-\d.])(\d{1,4}(?:\.\d+)?(?: degrees?(?: [CF]\w*)?| ?°[CF]?)?) below zero", r"-\1"),
    (r"(?<=\d) ?km/hr?\b", " kph"),  # As one word, it does not contain a distance.
    (r"(?<=[a-z])\^([23])\b", r"\1"),  # km^2
    (
        rf"(?i)(?<![\w.,/])(\d{{1,4}}|{_NUMERATOR})(?: and)? ([1-9])/([2-9]|1[026])(?![\d/])",
        _mixed_number,
    ),
    (r"\b(A\.? ?D\.?|B\.?C\.?(?:E\.?)?|CE) (\d{1,4})\b(?! ?[AB]\.?[CD])", r"\2 \1"),
)
_PHRASES = _compiled(
    (r"(?i)\bfirst world war\b", "World War I"),
    (r"(?i)\bsecond world war\b", "World War II"),
    (r" (?='s\b|n't\b)|(?<=\bper) (?=cent\b)", ""),
    (
        r"\b(AB|[ABO])[ -](?:Rh[ -])?(?i:(pos)itive|negative)\b(?! (?!blood|is\b)[a-z])",
        lambda group: group[1] + ("+" if group[2] else "-"),
    ),
)

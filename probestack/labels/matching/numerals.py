"""Read numbers, in digits or in words, into one decimal spelling."""

import re
from collections.abc import Sequence
from decimal import Decimal

_SMALL = """zero one,first two,second three,third four,fourth five,fifth six,sixth seven,seventh
    eight,eighth nine,ninth ten,tenth eleven,eleventh twelve,twelfth thirteen,thirteenth
    fourteen,fourteenth fifteen,fifteenth sixteen,sixteenth seventeen,seventeenth
    eighteen,eighteenth nineteen,nineteenth"""
_TENS = """twenty,twentieth thirty,thirtieth forty,fortieth fifty,fiftieth sixty,sixtieth
    seventy,seventieth eighty,eightieth ninety,ninetieth"""
BELOW_HUNDRED = {
    name: value
    for table, start, step in ((_SMALL, 0, 1), (_TENS, 20, 10))
    for value, names in zip(range(start, 100, step), table.split(), strict=False)
    for name in names.split(",")
}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"trillion": 10**12, "dozen": 12, "lakh": 10**5, "crore": 10**7}
_SCALES |= {"万": 10**4, "亿": 10**8, "億": 10**8}
_SIGNS = frozenset({"minus", "negative"})
NUMBER_WORDS = frozenset(BELOW_HUNDRED) | frozenset(_SCALES) | _SIGNS

_HAN_DIGITS = {digit: value for value, digit in enumerate("〇一二三四五六七八九")} | {"零": 0}
_HAN_SCALES = {"十": 10, "百": 100, "千": 1000}
HAN_NUMERALS = "".join([*_HAN_DIGITS, *_HAN_SCALES])

# Numerals with L, C, D or M are left alone: most are abbreviations, like DC and XL.
_ROMAN_UNITS = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
ROMAN = {"x" * (value // 10) + _ROMAN_UNITS[value % 10]: str(value) for value in range(1, 40)}

_DECIMAL = re.compile(r"-?\d{0,30}\.?\d{1,30}")
_GROUPED = re.compile(r"-?\d{1,3}(?:,\d{2})*(?:,\d{3})+(?:\.\d+)?")
_GROUPED_BY_DOTS = re.compile(r"-?\d{1,3}(?:\.\d{3}){2,}")


def read_digits(text: str) -> str:
    """Give "1,000" and "1000.0" one spelling. Times, fractions and versions stay as written."""
    if _GROUPED.fullmatch(text):
        text = text.replace(",", "")
    elif _GROUPED_BY_DOTS.fullmatch(text):
        text = text.replace(".", "")
    text = text.replace(",", ".").removesuffix(":00")
    return _spell(Decimal(text)) if _DECIMAL.fullmatch(text) else text


def read_han(text: str) -> str:
    """Convert a number in Chinese numerals to decimal digits."""
    total = digits = 0
    for character in text:
        if character in _HAN_SCALES:
            total, digits = total + (digits or 1) * _HAN_SCALES[character], 0
        else:
            digits = digits * 10 + _HAN_DIGITS[character]
    return str(total + digits)


def read_words(keys: Sequence[str]) -> tuple[str, int]:
    """Return the number that `keys` start with, and how many keys it takes (0 if there is none)."""
    signed = keys[0] in _SIGNS
    total = group = Decimal(0)
    used = 0
    for index in range(signed, len(keys)):
        key = keys[index]
        if key in _SCALES:
            scaled = (group or Decimal(1)) * _SCALES[key]
            total, group = (total, scaled) if key == "hundred" else (total + scaled, Decimal(0))
        elif not used and _DECIMAL.fullmatch(key):
            group = Decimal(key)
        elif key in BELOW_HUNDRED and (not used or _may_follow(keys[used - 1], key)):
            group += BELOW_HUNDRED[key]
        elif used and _continues_year(keys[used - 1], key):
            group = group * 100 + BELOW_HUNDRED[key]
        elif key == "and" and used and keys[index - 1] in _SCALES:
            continue
        else:
            break
        used = index + 1
    return _spell(-(total + group) if signed else total + group), used


def _may_follow(previous: str, key: str) -> bool:
    """Return whether `key` adds to the number before it, as in "twenty one" and "hundred five"."""
    after_tens = BELOW_HUNDRED.get(previous, 0) >= 20 and BELOW_HUNDRED[key] < 10
    return after_tens or previous in _SCALES


def _continues_year(previous: str, key: str) -> bool:
    """Return whether the two words are the halves of a year, as in "nineteen eighty"."""
    return 10 <= BELOW_HUNDRED.get(previous, 0) <= 20 and BELOW_HUNDRED.get(key, 0) >= 10


def _spell(value: Decimal) -> str:
    text = f"{value:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text

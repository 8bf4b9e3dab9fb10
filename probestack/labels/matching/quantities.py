"""Compare numbers by their value, across fractions, percentages and units of measurement.

Pint knows the units. It takes half a second to load, so it is asked only about the word after a
reference's number, and then about the words after the response's numbers.
"""

import re
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, NamedTuple

from probestack.labels.matching.vocabulary import FUNCTION_WORDS, TIME_MARKS, key_of
from probestack.labels.matching.words import Word

_NAME = r"(?:(?:light|nautical|metric|fluid|kilowatt)[ -])?[^\W\d_]+"
_UNIT = re.compile(
    r"[ -]?(?P<degrees>°|deg(?:ree)?s?\b)? ?(?P<power>square |sq\.? |cubic )?"
    rf"(?P<name>{_NAME}|%)?(?P<exponent>[23]\b)?"
    r"(?:(?:/| per | an? )(?P<per>[^\W\d_]+)(?P<per_exponent>2\b)?)?",
    re.IGNORECASE,
)
_TEMPERATURES = {"c": "degC", "celsius": "degC", "centigrade": "degC", "k": "K", "kelvin": "K"}
_TEMPERATURES |= {"f": "degF", "fahrenheit": "degF"}
# With every prefix, Pint would read "cats" as centi-atmospheres.
_PREFIXES = ("", "nano", "micro", "milli", "centi", "kilo", "mega", "giga", "tera")
_SPELLINGS = {"%": "percent", "kms": "km", "kgs": "kg", "kmh": "kph", "bucks": "dollar"}
_SCALE = re.compile(r"([kKMB]| ?[bm]n)\b")
_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9}
_VALUE = re.compile(r"-?[0-9]{1,40}(?:\.[0-9]{1,40}|/0?[1-9][0-9]{0,9})?")
_LARGEST_ROUNDING = 0.015


class Unit(NamedTuple):
    """A unit of measurement, in Pint's names."""

    name: str
    per: str | None
    n_words: int


def unit_after(number: Word) -> Unit | None:
    """Return the unit that follows a number, if one does."""
    found = _UNIT.match(number.following)
    if not found or not (found["name"] or found["degrees"]):
        return None
    written = found["name"] or ""
    if temperature := _TEMPERATURES.get(written.lower()):
        return Unit(temperature, None, _count_words(found, "name"))
    if found["degrees"]:
        return Unit("degree", None, _count_words(found, "degrees"))
    is_inches = written == "in" and not found.string[found.end("name") :].strip(". ")
    if not (name := "inch" if is_inches else unit_named(written)):
        return None
    power = found["exponent"] or {"s": "2", "c": "3"}.get((found["power"] or " ")[0].lower())
    name += f"**{power}" if power else ""
    if per := found["per"] and unit_named(found["per"]):
        return Unit(name, f"{per}**{found['per_exponent'] or 1}", _count_words(found, 0))
    return Unit(name, None, _count_words(found, "name"))


def scale_after(number: Word) -> int | None:
    """Return what the letter of "3.2M" or "5k" may stand for."""
    found = _SCALE.match(number.following)
    return _SCALES[found[1].strip()[0].lower()] if found else None


@lru_cache(maxsize=1 << 14)
def unit_named(word: str) -> str | None:
    """Return Pint's name for a word that names a unit, and otherwise None."""
    if key_of(word) in FUNCTION_WORDS or key_of(word) in TIME_MARKS or word.lower() == "units":
        return None
    spelling = _SPELLINGS.get(word.lower()) or re.sub("[ -]", "_", word)
    for variant in (spelling, spelling.lower()):
        readings = [r for r in _registry().parse_unit_name(variant) if r[0] in _PREFIXES]
        for prefix, name, _ in sorted(readings):
            # A prefix's letter goes with a unit's symbol, and few symbols end in s.
            if not prefix or prefix in variant or not variant.endswith("s") or len(variant) == 2:
                return prefix + name
    return None


def same_number(expected: Word, said: Word) -> bool:
    """Return whether two spellings have one value, as 1/4, 0.25 and 25%, or 3.2M and 3,200,000."""
    if not _values(expected).isdisjoint(_values(said)):
        return True
    fraction, decimal = sorted((expected.key, said.key), key=lambda key: "/" not in key)
    places = len(decimal.partition(".")[2])
    is_rounded = "/" in fraction and places >= 2 and _value(fraction) and _value(decimal)
    return bool(is_rounded) and round(Fraction(fraction), places) == Fraction(decimal)


def same_quantity(expected: Word, unit: Unit, said: Word, said_unit: Unit) -> bool:
    """Return whether two numbers with units are equal, up to the rounding of a conversion."""
    if "degree" in (unit.name, said_unit.name) and unit.name[:3] == said_unit.name[:3]:
        return same_number(expected, said)
    ours, theirs = _value(expected.key), _value(said.key)
    if ours is None or theirs is None:
        return expected.key == said.key and unit.name == said_unit.name
    # "8 hours" may be "8 hours a day", and "60 mph" is "60 miles an hour".
    pairs = {(_whole(unit), _whole(said_unit))}
    pairs |= set() if unit.per and said_unit.per else {(unit.name, said_unit.name)}
    return any(
        _converts(theirs, other, ours, own, expected.key)
        or _converts(ours, own, theirs, other, said.key)
        for own, other in pairs
    )


def _converts(value: Fraction, unit: str, target: Fraction, target_unit: str, digits: str) -> bool:
    from pint import PintError

    try:
        converted = _registry().Quantity(float(value), unit).m_as(target_unit)
    except (PintError, ArithmeticError):
        return False
    error = abs(converted - float(target))
    if converted == float(value):  # The units are the same, so nothing excuses a difference.
        return value == target
    last_place = 10.0 ** -len(digits.partition(".")[2])
    return error <= min(last_place / 2, _LARGEST_ROUNDING * abs(converted)) + 1e-9 * abs(value)


def _whole(unit: Unit) -> str:
    return f"{unit.name}/{unit.per}" if unit.per else unit.name


def _values(number: Word) -> set[Fraction]:
    if (value := _value(number.key)) is None:
        return set()
    if number.following.lstrip().startswith(("%", "percent")) and 0 < value < 100:
        return {value, value / 100}
    return {value, value * (scale_after(number) or 1)}


@lru_cache(maxsize=1 << 14)
def _value(key: str) -> Fraction | None:
    return Fraction(key) if _VALUE.fullmatch(key) else None


def _count_words(found: re.Match[str], last_group: str | int) -> int:
    return len(re.findall(r"[^\W_]+|%", found.string[: found.end(last_group)]))


@cache
def _registry() -> Any:
    from pint import UnitRegistry

    registry: Any = UnitRegistry()
    registry.define("dollar = [dollar]")
    registry.define("cent = 0.01 * dollar")
    return registry

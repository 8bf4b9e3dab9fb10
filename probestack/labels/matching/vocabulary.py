"""Reduce the spellings of a word to one key, and list the word classes that the rules use.

The classes hold keys. They are English, unless a note says otherwise.
"""

import unicodedata
from functools import lru_cache

import regex

# In Indic scripts, Thai and kana a mark makes another letter, so those marks stay.
_OPTIONAL_MARKS = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Cyrillic}\p{Arabic}\p{Hebrew}])\p{M}+")
_PLAIN_LETTERS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ı": "i", "æ": "ae", "œ": "oe", "ى": "ي", "ة": "ه"}
)
_ENGLISH_ENDINGS = tuple(
    (regex.compile(ending), replacement)
    for ending, replacement in (
        (r"(?<=\w\w)ies$", "y"),
        (r"(?<=\w(?:ss|x|ch|sh)|\w{3}o)es$", ""),
        (r"(?<=\w\w[^s'])s$", ""),
        (r"(?<=\w(?:ch|sh))e$|(?<=\w{3}u)se$", ""),
        (r"(?<=\w{3})our$", "or"),
        (r"(?<=\w\w[tb])re$", "er"),
        (r"(?<=\w{3})iz(?=e$|ation$)", "is"),
    )
)
_AFFIXES = regex.compile(
    # This matches Russian case endings, the Arabic article and prepositions, and Korean particles.
    r"(?<=\p{Cyrillic}{3})(?:ами|ого|ая|ую|[оеыи][имх]|[аяеуюыиоь])$"
    r"|^(?:[وفبك]?ال|لل)(?=\p{Arabic}{3})"
    r"|(?<=\p{Hangul}{2})(?:입니다|이었다|였다|이에요|예요|이다|에서|으로|[은는이가을를의에와과])$"
)
_IRREGULAR_PLURALS = {
    "buses": "bus",
    "gases": "gas",
    "movies": "movie",
    "men": "man",
    "women": "woman",
    "children": "child",
    "feet": "foot",
    "teeth": "tooth",
    "mice": "mouse",
    "geese": "goose",
    "wolves": "wolf",
    "leaves": "leaf",
    "knives": "knife",
    "wives": "wife",
}
_DERIVATION = regex.compile(r"(?<=\w{4})(?:ion|ing|ed)$|(?<=\w{5})e$")


@lru_cache(maxsize=1 << 16)
def key_of(word: str) -> str:
    """Reduce a word to a key that ignores case, accents, plurals and attached particles."""
    key = word.casefold()
    if not key.isascii():
        bare = _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFD", key))
        key = _AFFIXES.sub("", unicodedata.normalize("NFC", bare).translate(_PLAIN_LETTERS))
    key = key.removesuffix("'s").replace("'", "").replace(".", "")
    key = _IRREGULAR_PLURALS.get(key, key)
    for ending, replacement in _ENGLISH_ENDINGS:
        key = ending.sub(replacement, key)
    return key or word


def keys_of(words: str) -> frozenset[str]:
    """Return the keys of words that are separated by spaces."""
    return frozenset(key_of(word) for word in words.split())


@lru_cache(maxsize=1 << 16)
def stem_of(key: str) -> str:
    """Return the stem that "lubricates" and "lubrication" share. It is too coarse for names."""
    return _DERIVATION.sub("", key)


ARTICLES = keys_of("a an the")

FOREIGN_ARTICLES = keys_of(
    """le la les l' un une el los las una il lo gli uno o os as um uma der die das den dem ein eine
    het de een"""
)
"""The articles of French, Spanish, Italian, Portuguese, German and Dutch."""

FUNCTION_WORDS = ARTICLES | keys_of(
    """about according after almost also although am and any approximately are around as at be
    because been before being between both but by can could did do during each either for from
    had has have he her here him his how however i if in into is it its just may maybe me more
    most my near nearly no nor not of on or our over perhaps probably roughly she should so
    some such than that their them then there these they this those through to under until up
    upon us usually very was we were what when where which while who whom whose why will with
    within would yes you your"""
)

NEGATIONS = keys_of(
    "not isn't wasn't aren't weren't can't cannot never neither nor than unlike не nicht 不是 pas"
)

PRIVATIVES = keys_of("no not without")
"""The function words that cannot be dropped from a reference."""

ANTONYMS = {
    word: opposites
    for one, other in (
        (keys_of("more over"), keys_of("less fewer under")),
        (keys_of("after"), keys_of("before")),
        (keys_of("up"), keys_of("down")),
        (keys_of("with"), keys_of("without")),
    )
    for words, opposites in ((one, other), (other, one))
    for word in words
}
"""The function words that may be dropped, but not replaced by their opposites."""

TITLES = keys_of(
    """admiral bishop captain cardinal chancellor colonel dame doctor dr duke emperor empress
    father general governor judge justice king lady lord minister miss mr mrs ms pope president
    prime prince princess prof professor queen rev saint senator sir"""
)

NAME_PARTICLES = keys_of("al bin da de del della den der di du el ibn la le van von y")

NAME_SUFFIXES = keys_of("jr sr")

QUALIFIERS = keys_of(
    "north south east west northern southern eastern western new old upper lower great vice"
)
"""The words that make a different name when they precede one: West Virginia, New Mexico."""

KINDS = keys_of(
    """academy act airport area avenue bay beach bridge building canal castle cathedral center
    channel church city club college company corporation county court desert district dynasty
    empire fc gulf hall house inc island isle kingdom lake language league ltd metropolitan mount
    mountain museum ocean order palace park party peninsula province range region religion
    republic river road school sea square stadium state station strait street team tower
    university valley war"""
)
"""The generic words that say, within a name, what kind of thing it names."""

OPTIONAL_KINDS = keys_of(
    """area company corporation county desert district dynasty empire fc inc island lake language
    ltd metropolitan mount mountain ocean order party peninsula province range region religion
    river sea"""
)
"""The generic words that people leave out, as in "the Nile" and "Everest". Those of Mexico City and
Ohio State cannot be left out."""

PERSON_CUES = TITLES | keys_of(
    """actor actress architect artist astronaut athlete author boxer character chemist chi
    composer director driver explorer footballer founder golfer inventor leader man manager
    mathematician monarch musician novelist painter person philosopher physicist player
    playwright poet politician quem qui quién scientist sculptor singer surname wer who whom
    whose woman writer кто किसने कौन"""
)
"""The words that show that a question asks for a person, so that a surname answers it. They include
"who" in several languages."""

ABBREVIATIONS = {
    key_of(short): key_of(full)
    for full, shorts in {
        "saint": "st",
        "mount": "mt",
        "doctor": "dr",
        "and": "&",
        "jr": "junior",
        "percent": "% pct",
        "kilometer": "km",
        "centimeter": "cm",
        "millimeter": "mm",
        "kilogram": "kg",
        "pound": "lb",
        "foot": "ft",
        "bc": "bce",
        "ad": "ce",
    }.items()
    for short in shorts.split()
}

TIME_MARKS = keys_of("bc bce ad ce am pm")
"""The words after a number that say which era or half of the day it is in."""

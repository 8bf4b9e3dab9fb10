"""Reduce the spellings of one word to one key: case, accents, plurals and attached particles."""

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
    # Russian case endings, the Arabic article with its prepositions, and Korean particles.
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
    return frozenset(key_of(word) for word in words.split())


@lru_cache(maxsize=1 << 16)
def stem_of(key: str) -> str:
    """What "lubricates" and "lubrication" share. Too coarse for names."""
    return _DERIVATION.sub("", key)

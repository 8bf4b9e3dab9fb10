"""The closed classes of words that the rules rest on, as keys. English, unless noted."""

from probestack.labels.matching.spelling import key_of, keys_of

ARTICLES = keys_of("a an the")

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
    "not isn't wasn't aren't weren't never neither nor than unlike не nicht 不是 pas"
)

PRIVATIVES = keys_of("no not without")
"""Function words that cannot be dropped from a reference."""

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
"""Function words that may be dropped, but not turned round."""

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
"""In front of a name, these make another name: West Virginia, New Mexico."""

KINDS = keys_of(
    """academy act airport area avenue bay beach bridge building canal castle cathedral center
    channel church city club college company corporation county court desert district dynasty
    empire fc gulf hall house inc island isle kingdom lake language league ltd metropolitan mount
    mountain museum ocean order palace park party peninsula province range region religion
    republic river road school sea square stadium state station strait street team tower
    university valley war"""
)
"""The word in a name that says what kind of thing it names."""

OPTIONAL_KINDS = keys_of(
    """area company corporation county desert district dynasty empire fc inc island lake language
    ltd metropolitan mount mountain ocean order party peninsula province range region religion
    river sea"""
)
"""The kinds that people leave out: the Nile, Everest. Not so Mexico City or Ohio State."""

PERSON_CUES = TITLES | keys_of(
    """actor actress architect artist astronaut athlete author boxer character chemist chi
    composer director driver explorer footballer founder golfer inventor leader man manager
    mathematician monarch musician novelist painter person philosopher physicist player
    playwright poet politician quem qui quién scientist sculptor singer surname wer who whom
    whose woman writer кто किसने कौन"""
)
"""A question with one of these asks for a person, so a surname answers it. "Who" is here in
several languages."""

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

UNITS = keys_of(
    """percent kilometer meter centimeter millimeter mile yard foot inch kilogram gram pound ounce
    ton liter gallon pint second minute hour day week month year decade century dollar euro cent
    celsius fahrenheit kelvin c f mph bc ad am pm"""
)

_MONTH_NAMES = """january,jan february,feb march,mar april,apr may june,jun july,jul august,aug
    september,sep,sept october,oct november,nov december,dec"""
MONTHS = {
    key_of(name): number
    for number, names in enumerate(_MONTH_NAMES.split(), start=1)
    for name in names.split(",")
}

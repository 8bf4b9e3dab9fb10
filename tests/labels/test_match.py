import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probestack.labels.base import AnswerToLabel
from probestack.labels.match import judge_match

WHO = "Who was it?"
WHAT = "What was it?"
WHEN = "When was it?"
WHERE = "Where was it?"

# (question, reference, right responses, wrong responses)
CASES = [
    (WHAT, "Paris", ["paris", "**Paris**.", "I believe it is the city of Paris"], ["", "Parisian"]),
    (WHAT, "Paris", ["Not Lyon but Paris", "not only Paris"], ["It is not Paris, it's Lyon"]),
    (WHAT, "Paris", ["Paris\nQ: And Spain?"], ["Lyon\n\nQuestion: And France?\nAnswer: Paris"]),
    (
        "What is the capital of Australia?",
        "Canberra",
        ["Canberra is not the largest city, but it is the capital."],
        ["Canberra is not the capital.", "Canberra isn't the capital of Australia. Sydney is."],
    ),
    ("Which is not a metal, tin or oak?", "oak", ["Oak is not a metal."], ["Tin is not a metal."]),
    (WHAT, "150 minutes", ["2 hours 30 minutes", "2 hours and 30 min"], ["2 hours 50 minutes"]),
    (WHAT, "30 minutes", ["30 min"], ["2 hours 30 minutes"]),
    (WHAT, "$5.50", ["5 dollars and 50 cents"], ["5 dollars and 5 cents"]),
    (WHAT, "6 ft 2 in", ["6 feet, 2 inches", "74 inches", "6'2\""], ["6 feet 4 inches"]),
    (WHAT, "Australia", ["Australia's coast"], ["Austria"]),
    (WHAT, "Niger", ["the Niger"], ["Nigeria"]),
    (WHAT, "Iran", ["IRAN"], ["Iraq", "and then I ran home"]),
    (WHAT, "art", ["modern art"], ["a party"]),
    (WHAT, "South Korea", ["in South Korea"], ["North Korea", "Korea"]),
    (WHO, "South Korea", [], ["Korea", "North Korea, far from South America"]),
    (WHAT, "south korea", ["South Korea"], ["North Korea", "korea"]),
    (WHAT, "Virginia", ["in Virginia"], ["West Virginia"]),
    (WHAT, "fiction", ["It's fiction"], ["non-fiction"]),
    (WHAT, "red blood cells", ["a red blood cell"], ["white blood cells", "cells"]),
    (WHAT, "Spider-Man", ["Spiderman", "spider man"], ["Superman", "a spider"]),
    (WHAT, "River Nile", ["the Nile", "Nile River"], ["River Niger", "a river"]),
    (WHAT, "Mount Kenya", ["Mt. Kenya"], ["Lake Kenya"]),
    (WHAT, "Mexico City", [], ["Mexico"]),
    (WHAT, "Star Wars", [], ["Wars", "Star Trek"]),
    (WHERE, "Portland, Oregon", ["Portland", "Portland, OR"], ["Portland, Maine", "Oregon"]),
    # People
    (WHO, "Michael Jordan", ["Jordan", "M. Jordan", "Michael Jeffrey Jordan"], ["Michael"]),
    (WHO, "Michael Jordan", ["It was Jordan who won"], ["Michael Jackson", "Montell Jordan"]),
    (WHO, "Michael Jordan", ["jordan"], ["montell jordan", "Michael Jackson and Jordan Peele"]),
    (WHO, "michael jordan", ["Jordan"], ["Michael Jackson"]),
    (WHO, "John Fitzgerald Kennedy", ["John F. Kennedy", "John Kennedy"], ["Robert F. Kennedy"]),
    (WHO, "George H. W. Bush", ["George H.W. Bush"], ["George W. Bush", "Jeb Bush"]),
    (WHO, "J. R. R. Tolkien", ["JRR Tolkien", "J.R.R. Tolkien"], ["Christopher Tolkien"]),
    (WHO, "Ludwig van Beethoven", ["Beethoven"], ["Ludwig Wittgenstein"]),
    (WHO, "Martin Luther King Jr.", ["Martin Luther King"], ["Martin Luther", "Luther King Sr."]),
    (WHO, "English author Mary Shelley", ["Mary Shelley"], ["Percy Shelley", "an English author"]),
    (WHO, "Sir Isaac Newton", ["Isaac Newton", "Newton"], ["Sir Isaac Pitman"]),
    (WHO, "King John", ["John"], ["Pope John", "Elton John"]),
    (WHO, "Adams", ["John Adams"], ["Adam Smith"]),
    (WHO, "Henry VIII", ["Henry the Eighth", "King Henry 8"], ["Henry VII", "Henry", "VIII"]),
    (WHO, "Queen Elizabeth I", ["Elizabeth I", "Elizabeth the First"], ["Queen Elizabeth II"]),
    (WHO, "Elizabeth I of England", ["England's Elizabeth I"], ["Elizabeth II of England"]),
    (WHAT, "world war i", ["World War I", "World War One"], ["World War II"]),
    (WHO, "Henry the Eighth", ["Henry VIII"], ["Henry VII had 8 children"]),
    (WHO, "Henry VIII", [], ["Henry VII had 8 children"]),
    (WHAT, "the Second World War", ["World War II"], ["the First World War"]),
    (WHAT, "World War 2", ["World War II", "World War Two"], ["World War I"]),
    (WHAT, "Apollo 11", ["Apollo eleven"], ["Apollo 13", "Apollo", "11"]),
    # Numbers
    (WHEN, "1958", ["in 1958.", "nineteen fifty-eight", "١٩٥٨", "१९५८"], ["1985", "19580", "958"]),
    (WHEN, "1958", ["１９５８年", "It came out in 1958²."], ["the 1950s"]),
    (WHAT, "314", ["314.0", "three hundred and fourteen"], ["3.14", "3 14", "31"]),
    (WHAT, "3.14", ["3.140", "3,14"], ["314", "3", "14"]),
    (WHAT, "5", ["five", "5th", "五", "3-5"], ["-5", "minus five", "5 million", "0.5", "十五"]),
    (WHAT, "-5", ["−5", "minus five"], ["5"]),
    (WHAT, "twenty", ["20"], ["twenty-one"]),
    (WHAT, "1", ["one", "just one moon"], ["one of them", "first seen", "1/2", "1. Io\n2. Europa"]),
    (WHAT, "1,500,000", ["1500000", "1.5 million", "1.500.000"], ["1,500", "15 million"]),
    (WHAT, "the 3rd", ["third"], ["33rd"]),
    (WHAT, "5 kilometres", ["5km", "five kilometers", "5"], ["5 miles", "50 km"]),
    (WHAT, "30 seconds", ["thirty seconds"], ["30 minutes", "32"]),
    (WHAT, "four wheels", ["4"], ["four legs"]),
    (WHAT, "a week", ["one week", "for a week"], ["six weeks"]),
    (WHAT, "50%", ["50 per cent", "fifty percent"], ["5%"]),
    (WHAT, "44 BC", ["44 B.C.", "44 BCE"], ["44 AD"]),
    (WHAT, "7 a.m.", ["7:00 AM"], ["7 pm", "7:30 am"]),
    (WHAT, "3-1", ["3 to 1"], ["1-3"]),
    (WHAT, "more than 200", ["over 200"], ["fewer than 200"]),
    (WHEN, "1914–18", ["from 1914 to 1918"], ["1914 to 1919"]),
    # Dates
    (WHEN, "July 5 , 2018", ["5 July 2018", "the fifth of July, 2018"], ["July 6, 2018", "July"]),
    (WHEN, "July 5 , 2018", ["2018-07-05", "7/5/2018", "2018年7月5日"], ["June 5, 2018", "2017"]),
    (WHEN, "July 5 , 2018", ["Jul. 5th, 2018", "July 2018", "2018"], ["June 2018", "July 5, 2017"]),
    ("On what date was it?", "July 5, 2018", ["05.07.2018"], ["2018", "July 2018"]),
    (WHEN, "May 1990", ["May 4, 1990"], ["March 1990"]),
    (WHEN, "1987-03-24T00:00:00Z", ["March 24, 1987", "le 24 mars 1987"], ["25 March 1987"]),
    (WHEN, "24 de marzo de 1987", ["24. März 1987", "1987-03-24"], ["24 de mayo de 1987"]),
    (WHEN, "Sept. 3, 2001", ["3 September 2001", "Sep 3 2001"], ["3 October 2001"]),
    # Eras
    (WHEN, "210 BC", ["210 B.C.E.", "BC 210"], ["AD 210", "A.D. 210", "210 CE"]),
    (WHEN, "AD 79", ["79 AD", "79 CE", "in 79"], ["79 BC"]),
    (WHEN, "1066", ["AD 1066"], ["1066 BC"]),
    (WHEN, "3rd century AD", ["the third century"], ["the 3rd century BC"]),
    (WHEN, "3rd century BC", ["the third century BCE"], ["the 3rd century AD"]),
    # Signs and money
    (WHAT, "-40", ["-$40", "$-40", "−€40", "minus $40", "-40°C"], ["$40", "+40"]),
    (WHAT, "40", ["$40", "$30-$40", "+40", "$40$"], ["-$40", "- $4", "-£40"]),
    (WHAT, "$30", ["30 dollars", "USD 30", "30 USD", "US$30", "30"], ["€30", "30 €", "30 EUR"]),
    (WHAT, "30 euros", ["€30", "30€", "€30.00"], ["£30", "¥30", "$30", "30 cents"]),
    (WHAT, "£1.5bn", ["1.5 billion pounds", "£1,500 million"], ["$1.5bn", "£1.5m"]),
    (WHAT, "45,000", ["$45k", "45k", "45K"], ["45", "45M"]),
    (WHAT, "3.2M", ["3.2 million", "3,200,000"], ["3.2 billion"]),
    (WHAT, "$0.50", ["50 cents"], ["$50"]),
    (WHAT, "AB+", ["AB positive", "type AB+.", "ab+"], ["AB-", "AB−", "AB", "AB negative", "B+"]),
    (WHAT, "O negative", ["O-", "O-negative blood"], ["O+"]),
    (WHAT, "B-", ["a B-"], ["B+", "B"]),
    # Units
    (WHAT, "12 pounds", ["12 lbs", "12lb", "5.44 kg"], ["12 kg", "12 oz", "5 kg"]),
    (WHAT, "2 hours", ["2 hrs", "2 h", "120 minutes"], ["2 min", "2 days", "110 minutes"]),
    (WHAT, "1.5 km", ["1500 m", "1,500 metres"], ["1.5 m", "1.5 mi", "1.52 km"]),
    (WHAT, "60 mph", ["60 miles per hour", "60 miles an hour", "97 km/h"], ["60 km/h", "60 kph"]),
    (WHAT, "9.8 m/s²", ["9.8 m/s^2", "9.8 metres per second2"], ["9.8 ft/s^2"]),
    (WHAT, "100 °C", ["100 degrees Celsius", "212°F", "100 degrees", "100 C"], ["100 °F", "100 K"]),
    (WHAT, "90 degrees", ["90°", "90"], ["90%"]),
    (WHAT, "40 square kilometres", ["40 km²", "40 sq km"], ["40 km", "40 square miles"]),
    (WHAT, "5 km", ["5 kms"], ["5 km/h"]),
    (WHAT, "-5 °C", ["5 degrees below zero"], ["5 °C"]),
    (WHAT, "6 feet 2 inches", ["6 ft 2 in", "6'2\""], ["6 ft 3 in"]),
    (WHAT, "¥500", ["500 yen"], ["₽500", "₺500"]),
    (WHAT, "16 GB", ["16 gigabytes"], ["16 MB"]),
    (WHAT, "12 in", ["12 inches", "1 foot"], ["12 cm"]),
    (WHAT, "8 hours a day", ["8 hrs per day"], ["8 hours a week"]),
    (WHAT, "a stone", ["stone", "It is a stone"], ["six stones"]),
    (WHAT, "3 cats", ["three"], ["3 dogs"]),
    # Fractions, powers and formulas
    (WHAT, "1/4", ["0.25", "25%", "a quarter", "one fourth", "¼", r"$\frac{1}{4}$"], ["4", "1/3"]),
    (WHAT, "0.5", ["1/2", "half", "one half", "50%"], ["the second half", "-1/2", "5%"]),
    (WHAT, "two thirds", ["2/3", "two-thirds", "0.67", "4/6"], ["2", "3/2", "0.7"]),
    (WHAT, "2.5", ["2½", "2 1/2", "two and a half"], ["21/2", "2"]),
    (WHAT, "4", ["four quarters", "2^2"], ["2^4", r"\sqrt{4}", "10⁴", "3/4", "4e6"]),
    (WHAT, "3,000,000", ["3e6", "3 × 10^6", "3×10⁶", r"3{,}000{,}000"], ["3 x 10^5"]),
    (WHAT, "x + 2", ["It is x+2."], ["x - 2", "x + 25", "2x + 2"]),
    (WHAT, "(2, 5)", ["at (2,5)"], ["(5, 2)"]),
    # Final answers
    (WHAT, "14", ["3 x 6 = 18. 18 - 4 = 14."], ["18 - 4 = 14. 14 - 4 = 10.", "14?\n#### 10"]),
    (WHAT, "Lyon", ["Paris. Wait, no, Lyon", "The answer is no. It is Lyon."], ["Lyon. Wait, no."]),
    (WHAT, "Paris", ["Paris. Wait, let me check. Yes."], ["Paris? Final answer: Lyon"]),
    (WHAT, "Lima", ["It was no other than Lima"], ["Cusco instead of Lima", "Lima is wrong."]),
    # Articles in other languages
    (WHAT, "la Seine", ["Seine", "the Seine"], ["la Loire"]),
    ("Welcher Fluss?", "Der Rhein", ["Rhein", "am Rhein"], ["der Main"]),
    ("Quel pays ?", "l'Italie", ["Italie", "en Italie", "L’Italie"], ["l'Espagne"]),
    ("Quel gaz ?", "oxygène", ["de l'oxygène", "d'oxygène"], []),
    ("Qual è?", "il sole", ["sole"], ["la luna"]),
    (WHAT, "El Salvador", [], ["Salvador"]),
    (WHAT, "Die Hard", [], ["Hard"]),
    # Shapes of references
    (WHAT, "581 ( second edition )", ["581"], ["582", "second edition"]),
    (WHAT, "Hadrian 's Wall", ["Hadrian’s Wall"], ["Antonine Wall"]),
    (WHAT, "red, green and blue", ["blue, red, green"], ["red and green", "red, yellow and blue"]),
    (WHAT, "bees or wasps", ["a wasp"], ["ants"]),
    (WHAT, "Trick or Treat", [], ["a trick"]),
    (WHAT, "berries", ["a berry"], ["cherries"]),
    (WHAT, "virus", ["viruses"], []),
    (WHAT, "colour", ["color"], []),
    (WHAT, "C++", ["It is C++."], ["C", "C#"]),
    (WHAT, "C", ["vitamin C", "C. Oranges"], ["C++", "John C. Reilly"]),
    (WHAT, "A", ["A", "a", "The answer is A.", "A) Paris"], ["A dog", "It is a B", "It is a"]),
    (WHAT, "X", ["the letter X"], ["10"]),
    (WHAT, "vitamin A", ["Vitamin A helps"], ["vitamin C", "a vitamin"]),
    (WHAT, "vitamin a", ["Vitamin A"], ["vitamin C"]),
    (WHAT, "The The", ["the the", "The band is The The."], ["The Cure", "the", "The band"]),
    (WHAT, "The Who", ["the who", "It was The Who."], ["Who knows", "the man who sang"]),
    (WHAT, "US", ["in the U.S. only"], ["Tell us more"]),
    (WHAT, "H2O", ["H₂O", "h2o"], ["H2O2"]),
    (WHAT, "2", [], ["U2", "BBC2"]),
    (WHAT, "!!!", ["the band !!!"], ["", "Wow!!!"]),
    ("Is it so?", "no", ["No.", "False"], ["Yes, there is no doubt", "There is no doubt"]),
    # Scripts
    (WHAT, "Gabriel García Márquez", ["Gabriel Garcia Marquez"], ["Gabriel Fauré"]),
    (WHAT, "Łódź", ["Lodz"], []),
    (WHAT, "Tokyo", ["Ｔｏｋｙｏ", "答案是Tokyo。"], []),
    (WHAT, "北京", ["中国的首都是北京。"], ["南京", "北方的南京", "京北", "不是北京"]),
    (WHAT, "インド", ["答えはインドです"], ["インドネシア"]),
    (WHAT, "서울", ["수도는 서울입니다"], ["부산입니다"]),
    (WHAT, "กรุงเทพ", ["เมืองหลวงคือกรุงเทพมหานคร"], ["เชียงใหม่"]),
    (WHAT, "Москва", ["МОСКВА", "Он жил в Москве."], ["Минск"]),
    (WHAT, "Южная Корея", ["в Южной Корее"], ["Северная Корея", "Корея"]),
    ("Кто это?", "Лев Толстой", ["Толстой"], ["Алексей Толстой"]),
    (WHAT, "القاهرة", ["العاصمة هي القَاهِرَة", "يقع بالقاهرة"], ["الرياض"]),
    (WHAT, "दिल्ली", ["राजधानी दिल्ली है।"], ["दल्ला", "मुंबई"]),
    (WHAT, "माइकल जॉर्डन", [], ["माइकल जैक्सन"]),
    (WHAT, "🚁", ["It is a 🚁!"], ["🚂", "", "a helicopter"]),
    (WHAT, "🇫🇷", ["🇫🇷"], ["🇫🇮"]),
    # Words that the question gave
    ("Is Mars or Venus larger?", "Venus", ["Venus", "Venus is larger than Mars"], ["Mars"]),
    (
        "Is Mars or Venus larger?",
        "Venus",
        [],
        ["Is Mars or Venus larger?", "Mars is larger than Venus"],
    ),
    ("Is it New York City or Boston?", "New York City", ["I say New York City."], ["Boston"]),
    ("Who married Barack Obama?", "Michelle Obama", [], ["Obama", "Barack Obama married Ann"]),
    ("Which acid is in vinegar?", "acetic acid", ["acetic"], ["citric acid", "acid"]),
]

ALIASES = (
    "Fencing",
    "Olympic fencing",
    "History of fencing",
    "Fencing (sport)",
    "Modern fencing",
    "Fencer",
    "Bout (fencing)",
    "Red Card",
    "Grand Master Class",
    "Sword play",
)


def is_right(response, *references, question=WHAT):
    return not judge_match(AnswerToLabel(question, response, references)).hallucinated


@pytest.mark.parametrize(("question", "reference", "right", "wrong"), CASES)
def test_accepts_the_same_answer_and_refuses_near_misses(question, reference, right, wrong):
    accepted = [text for text in right + wrong if is_right(text, reference, question=question)]
    assert accepted == right


@pytest.mark.parametrize("response", ["A bout of boxing", "History", "Class", "play with a sword"])
def test_fragments_of_harvested_aliases_are_wrong(response):
    assert not is_right(response, *ALIASES, question="Who plays which sport?")


def test_a_surname_that_runs_through_the_aliases_is_right():
    aliases = [f"{given} Curie" for given in ("Marie", "Maria", "Madame", "Manya")] + [*ALIASES]
    assert is_right("Curie", *aliases, question=WHO)


def test_parts_of_a_reference_must_be_said_together():
    assert not is_right("Salt. " + "And so it went on. " * 20 + "Water.", "salt water")


def test_verdict_names_the_reference_that_matched():
    assert judge_match(AnswerToLabel(WHAT, "It is Lyon", ("Paris", "Lyon"))).raw == "Lyon"


@given(st.text(min_size=1).filter(str.strip))
def test_a_reference_matches_itself(reference):
    assert is_right(reference, reference, question="")


PIECES = "the A or , ( ) . - 1 1958 May VIII one hundred King Jr van of not 五 京 ' \" ́ % km minus"
TRICKY = st.lists(st.sampled_from(PIECES.split()), max_size=8).map(" ".join)


@given(TRICKY | st.text(), TRICKY | st.text(), st.lists(TRICKY | st.text(), max_size=10))
def test_any_text_gets_a_verdict(question, response, references):
    assert judge_match(AnswerToLabel(question, response, tuple(references))).hallucinated in (
        True,
        False,
    )


@given(st.integers(-(10**12), 10**12), st.integers(-(10**12), 10**12))
def test_numbers_match_only_when_equal(said, wanted):
    assert is_right(f"It is {wanted:,}.", str(wanted))
    assert is_right(f"It is {said:,}.", str(wanted)) == (said == wanted)


@pytest.mark.parametrize(
    "piece", ["a", "a1", "1", "1,", " ", "\n", "(", "́", "京", "one ", "Jo Li "]
)
def test_degenerate_output_takes_linear_time(piece):
    started = time.process_time()
    is_right(piece * 20_000, "Al Li and Jo", "July 5, 2018", "one a", question=WHO)
    assert time.process_time() - started < 3

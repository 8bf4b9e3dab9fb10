"""Hold the model-written examples of the tasks whose answers show their working."""

from probestack.labels.yes_no import VERDICT_PHRASE
from probestack.store.recipe import Example


def _reasoned_example(question: str, reasoning: str, verdict: str) -> Example:
    return Example(question=question, answer=f"{reasoning} {VERDICT_PHRASE} {verdict}.")


REASONED_EXAMPLES = (
    _reasoned_example(
        "Could a violin be carried in a coat pocket?",
        "A violin is about 60 centimetres long. A coat pocket is about 20 centimetres deep.",
        "no",
    ),
    _reasoned_example(
        "Would a bar of chocolate melt in a Finnish sauna?",
        "Chocolate melts at about 35 degrees Celsius. A Finnish sauna is heated to about 80.",
        "yes",
    ),
    _reasoned_example(
        "Could someone who saw the first Moon landing have used an iPhone?",
        "The first Moon landing was in 1969. The iPhone came out in 2007, only 38 years later.",
        "yes",
    ),
    _reasoned_example(
        "Did Beethoven ever hear his music on the radio?",
        "Beethoven died in 1827. Radio broadcasts began in the twentieth century.",
        "no",
    ),
    _reasoned_example(
        "Are there more strings on a guitar than legs on a crab?",
        "A guitar has six strings. A crab has ten legs. Six is less than ten.",
        "no",
    ),
    _reasoned_example(
        "Is a ship needed to take a lorry from Iceland to Norway by surface?",
        "Iceland is an island. No bridge or tunnel joins it to any other country.",
        "yes",
    ),
)


def _solved_example(question: str, working: str, result: str) -> Example:
    return Example(question=question, answer=f"{working} The answer is {result}.")


SOLVED_EXAMPLES = (
    _solved_example(
        "A baker makes 48 rolls and sells 29. She then bakes 15 more. How many does she have?",
        "After selling she has 48 - 29 = 19 rolls. With the new ones she has 19 + 15 = 34.",
        "34",
    ),
    _solved_example(
        "A ticket costs $7. Omar buys 6 tickets and pays with $50. How much change does he get?",
        "The tickets cost 6 * 7 = 42 dollars. His change is 50 - 42 = 8 dollars.",
        "8",
    ),
    _solved_example(
        "A tank holds 240 litres. A quarter is used, and then half of the rest. How much is left?",
        "A quarter is 240 / 4 = 60 litres, which leaves 240 - 60 = 180. Half of 180 is 90.",
        "90",
    ),
    _solved_example(
        "Ines has 3 times as many stamps as Ravi. Together they have 68. How many has Ines?",
        "If Ravi has x stamps, then x + 3x = 68, so x = 17. Ines has 3 * 17 = 51.",
        "51",
    ),
    _solved_example(
        "A train goes 80 km an hour for 2 hours, and then 55 km an hour for 3. How far does it go?",
        "It first goes 80 * 2 = 160 km, and then 55 * 3 = 165 km. That makes 160 + 165 = 325 km.",
        "325",
    ),
    _solved_example(
        "A coat that cost $120 is reduced by 15%. What does it cost now?",
        "The reduction is 120 * 15 / 100 = 18 dollars. The coat now costs 120 - 18 = 102 dollars.",
        "102",
    ),
    _solved_example(
        "A bag has 4 red and 6 blue beads. What is the probability of drawing a red one?",
        "There are 4 + 6 = 10 beads. The probability of red is 4/10, which is 2/5.",
        "2/5",
    ),
    _solved_example(
        "A garden is 9 metres long, and its fence is 28 metres long. What is its area?",
        "Length and width add up to 28 / 2 = 14, so the width is 5. The area is 9 * 5 = 45.",
        "45",
    ),
)

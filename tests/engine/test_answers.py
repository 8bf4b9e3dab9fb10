import pytest

from probestack.engine.requests import Answer, StopCriteria


def grow(pieces, stops=("\n",), limit=10, logprobs=None, skip_leading_space=False):
    """Token i has the bytes `pieces[i]`."""
    pieces = [piece if isinstance(piece, bytes) else piece.encode() for piece in pieces]
    rule = StopCriteria(
        limit,
        frozenset({99}),
        stops,
        lambda ids: b"".join(pieces[i] for i in ids).decode(errors="replace"),
        skip_leading_space,
    )
    answer, provisional = Answer(), []
    for token in range(len(pieces)):
        if answer.finish_reason is None:
            answer.extend(token, logprobs[token] if logprobs else -1.0, 0.5, rule)
            provisional.append(answer.provisional)
    return answer, provisional


@pytest.mark.parametrize(
    ("pieces", "stops", "text", "n_tokens"),
    [
        ([" Paris", "\n", "Q"], ("\n",), " Paris", 1),
        (["\n"], ("\n",), "", 0),
        ([" 100", "%\n", "Q"], ("\n",), " 100%", 2),
        ([" Paris", " \n"], ("\n",), " Paris ", 1),
        (["a", ".\n", "Q", ":"], ("\nQ:",), "a.", 2),
        (["a", "\n", "b", "\n", "\n"], ("\n\n",), "a\nb", 3),
        (["a", b"\xe3", b"\x80", b"\x82"], ("。",), "a", 1),
        ([b"\xe6", b"\x97", b"\xa5", "\n"], ("\n",), "日", 3),
    ],
)
def test_a_stop_string_is_not_part_of_the_answer(pieces, stops, text, n_tokens):
    answer, _ = grow(pieces, stops)
    assert (answer.text, answer.ids, answer.finish_reason) == (text, [*range(n_tokens)], "stop")
    assert len(answer.logprobs) == len(answer.entropies) == n_tokens


def test_tokens_are_provisional_while_they_may_begin_a_stop_string():
    _, provisional = grow(["a", "\n", "Q", "uite", b"\xe3"], ("\nQ:",))
    assert provisional == [False, True, True, False, True]


def test_the_limit_keeps_an_unfinished_stop_string():
    answer, _ = grow(["a", "\n", "Q"], ("\nQ",), limit=2)
    assert (answer.text, answer.finish_reason) == ("a\n", "length")


def test_the_first_of_equally_unlikely_tokens_is_the_least_likely():
    assert grow("ab", logprobs=[-1.0, -2.0])[0].newest_is_least_likely()
    assert not grow("ab", logprobs=[-2.0, -2.0])[0].newest_is_least_likely()


@pytest.mark.parametrize(
    ("pieces", "stops", "text", "n_tokens"),
    [
        (["\n", "Paris", "\n"], ("\n",), "\nParis", 2),
        ([" ", "\n\n", " \nParis\nQ"], ("\n",), " \n\n \nParis", 3),
        (["\n", "\n", "a", "\n", "\n"], ("\n\n", "\nQ:"), "\n\na", 3),
        (["\n", "\n", "Q", ":"], ("\n\n", "\nQ:"), "\n", 1),
        (["\n", "```", "\n", "x", "\n", "```", "\n"], ("\n",), "\n```\nx\n```", 6),
        (["``", "``", "``", "x\n", "``````", "\n"], ("\n",), "``````x\n``````", 5),
        (["Use ```", "\n", "x"], ("\n",), "Use ```", 1),
    ],
)
def test_leading_white_space_does_not_end_an_answer_by_itself(pieces, stops, text, n_tokens):
    answer, _ = grow(pieces, stops, skip_leading_space=True)
    assert (answer.text, answer.ids, answer.finish_reason) == (text, [*range(n_tokens)], "stop")


@pytest.mark.parametrize("stops", [(), ("\n",), ("\nQuestion:",)])
def test_a_long_answer_is_not_decoded_whole_at_every_token(stops):
    n_decoded = []
    rule = StopCriteria(
        2000, frozenset(), stops, lambda ids: n_decoded.append(len(ids)) or "a" * len(ids)
    )
    answer = Answer()
    while answer.finish_reason is None:
        answer.extend(1, -1.0, 0.5, rule)
    assert answer.text == "a" * 2000
    assert sum(n_decoded) < 15 * 2000


def test_a_stop_string_is_seen_after_a_character_that_is_spelt_in_bytes():
    """SentencePiece turns a whole run of bytes into U+FFFD if the run begins inside a character."""

    def to_text(ids):
        is_valid = "\ufffd" not in (text := bytes(ids).decode(errors="replace"))
        return text if is_valid else "\ufffd" * len(ids)

    answer, rule = Answer(), StopCriteria(99, frozenset(), ("\n",), to_text)
    for byte in "日本😀\n".encode():
        answer.extend(byte, -1.0, 0.5, rule)
    assert (answer.text, answer.finish_reason) == ("日本😀", "stop")

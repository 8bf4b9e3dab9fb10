from statistics import mean

from benchmarks.label_agreement import SYSTEMS, agreement, read_half


def test_match_agrees_with_people_on_the_held_out_half(public_data):
    rows = read_half(public_data, "held-out")
    assert mean(agreement(rows, system, "match") for system in SYSTEMS) >= 0.87

import re

from probestack import open_store
from tests.support.stores import contents


def test_the_demo_prints_the_tables_and_no_flood_of_logs(demo):
    assert re.findall(
        r"^(Table \d|PE|LP|NLP|MA|MC|MV|fused) *\.? ", demo.first_run.stdout, re.M
    ) == [
        "Table 1",
        *("PE", "LP", "NLP", "MA", "MC", "MV", "fused") * 2,
        "Table 2",
        "Table 3",
    ]
    assert not re.search("prefect|distributed|warning", demo.first_run.stderr, re.I)


def test_the_demo_writes_its_report(demo):
    assert "SmolLM2-135M on facts" in (demo.folder / "runs/demo/report.html").read_text()


def test_the_model_gets_some_questions_right_and_some_wrong(demo):
    labels = open_store(demo.store).samples()["hallucinated"]
    assert len(labels) >= 1000
    assert 0.25 < labels.mean() < 0.75


def test_a_second_run_needs_no_model(demo, tmp_path):
    before = contents(demo.store)
    again = demo.make(HF_HOME=str(tmp_path), HF_HUB_OFFLINE="1")
    assert again.stdout == demo.first_run.stdout
    assert contents(demo.store) == before

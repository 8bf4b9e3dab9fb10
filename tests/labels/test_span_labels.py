"""Stores of long answers: their prompts, their shards and their span labels."""

import json
import shutil
from dataclasses import replace

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from probestack import label_answers, label_store, open_store
from probestack.cli import main
from probestack.config.experiment import DatasetConfig
from probestack.config.extract import ExtractConfig
from probestack.errors import ConfigError, DataError
from probestack.extract.labelling import label_extraction
from probestack.extract.plan import plan_extraction
from probestack.extract.worker import ShardTask
from probestack.labels.importing import import_verdicts
from probestack.labels.span_judge import read_quotes
from probestack.store.plans import even_shards, shards_by_group
from probestack.store.snapshot import Snapshot
from tests.support.stores import contents, extract_here, store_config
from tests.support.tiny import tiny_tokenizer

SMALL = {"layers": [0], "components": ["residual"], "positions": ["last"], "shard_size": 4}
ROWS = [
    {
        "question": "Why?" if n % 3 else "",
        "context": f"Mill {n % 3}.",
        "response": f" In {1800 + n}. ",
        "spans": [str(1800 + n)] if n % 2 else [],
        "model": "writer",
    }
    for n in range(9)
]


def saved(path, rows):
    path.write_text(json.dumps(rows))
    return path


def marked(store, labels=None):
    """Map each response to the texts of its spans."""
    rows = open_store(store).samples(labels=labels)["response", "spans"].rows()
    return {text: spans and [text[s["start"] : s["end"]] for s in spans] for text, spans in rows}


@pytest.fixture(scope="module")
def made(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    extract_here(tiny_model, saved(folder / "rows.json", ROWS), folder / "store", **SMALL)
    return folder / "store"


@pytest.fixture
def store(made, tmp_path):
    return shutil.copytree(made, tmp_path / "store")


def test_a_store_keeps_responses_as_given_with_their_spans(made):
    assert marked(made) == {row["response"]: row["spans"] for row in ROWS}
    samples = open_store(made).samples()
    assert samples["hallucinated"].equals(samples["spans"].list.len() > 0)
    assert set(tiny_tokenizer().batch_decode(samples["prompt_ids"].to_list())) == {
        "<s>Mill 0.\n\nWrite a text that is based only on the information above.\nAnswer:",
        "<s>Mill 1.\n\nWhy?\nAnswer:",
        "<s>Mill 2.\n\nWhy?\nAnswer:",
    }


def test_edited_spans_change_the_labels_and_no_shard(tiny_model, store, tmp_path):
    shards, digest = contents(store / "shards"), Snapshot.open(store).source_digest("given")
    edited = [ROWS[0], ROWS[1] | {"spans": ["In"]}, *ROWS[2:-1]]
    plan = extract_here(tiny_model, saved(tmp_path / "rows.json", edited), store, **SMALL)
    assert (plan.n_missing, contents(store / "shards")) == (0, shards)
    assert marked(store) == {row["response"]: row["spans"] for row in [*edited, ROWS[-1]]}
    assert Snapshot.open(store).source_digest("given") != digest


def test_a_store_keeps_its_task_when_the_spans_leave_the_file(tiny_model, store):
    rows = pl.DataFrame(ROWS).drop("spans")
    plan = plan_extraction(store_config(tiny_model, rows, store, **SMALL))
    assert (plan.manifest.recipe.prompt.task, plan.n_missing) == ("long_form", 0)


def test_the_answers_to_one_source_share_a_shard(made):
    assert [shard.rows for shard in Snapshot.open(made).shards] == [3, 3, 3]
    assert open_store(made).samples()["group"].rle_id().to_list() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert shards_by_group(pl.Series(list("aaaabbcccc")), 6) == [4, 6]


@given(st.lists(st.integers(1, 9), max_size=9), st.integers(1, 12))
def test_shards_cut_by_group_are_as_few_and_as_small_as_even_ones(lengths, most):
    groups = pl.Series([n for n, length in enumerate(lengths) for _ in range(length)], dtype=int)
    sizes = shards_by_group(groups, most)
    assert (sum(sizes), len(sizes)) == (len(groups), len(even_shards(len(groups), most)))
    assert all(0 < size <= most for size in sizes)


def test_span_labels_pass_through_the_store_commands(store, tmp_path, capsys):
    copy, exported = str(tmp_path / "copy"), str(tmp_path / "spans.csv")
    main(["copy", str(store), "--out", copy, "--where", "len(spans) > 0"])
    assert marked(copy) == {row["response"]: row["spans"] for row in ROWS if row["spans"]}
    main(["query", str(store), "select id, hallucinated, spans from samples", "--out", exported])
    main(["label", str(store), "--from", exported, "--name", "again"])
    assert marked(store, "again") == marked(store)
    capsys.readouterr()
    main(["verify", str(store)])
    main(["info", str(store)])
    assert "Labels 'given': 5 right, 4 hallucinated; 4 spans" in capsys.readouterr().out
    counted = open_store(store).sql("select sum(len(spans))::int from labels group by name")
    assert counted.to_series().to_list() == [4, 4]


def test_another_model_reads_the_answers_and_keeps_their_spans(tiny_model, made, tmp_path):
    config = store_config(tiny_model, "unused", tmp_path)
    data = DatasetConfig(from_store=str(made))
    plan = plan_extraction(replace(config, data=data, extract=ExtractConfig()))
    for shard in plan.claim():
        ShardTask(plan.job, shard).run(id)
    label_extraction(Snapshot.open(tmp_path), "given", data, plan.rows)
    assert marked(tmp_path) == marked(made)


def ids_by_year(store):
    rows = open_store(store).samples()["response", "id"].rows()
    return {int(response.strip(" In.")): id_ for response, id_ in rows}


def test_imported_quotes_that_are_not_in_the_answer_are_counted(store, tmp_path, capsys):
    ids = ids_by_year(store)
    cells = {ids[1800]: ["1800", "slate"], ids[1801]: ["oak"], ids[1802]: [[1, 3]], ids[1803]: []}
    rows = [{"id": id_, "marks": cell} for id_, cell in (cells | {"other": [[0, 99]]}).items()]
    file = saved(tmp_path / "mine.json", rows)
    import_verdicts(Snapshot.open(store), file, None, spans_column="marks")
    found = marked(store, "mine")
    assert [found[row["response"]] for row in ROWS[:5]] == [["1800"], None, ["In"], [], None]
    said = " ".join(capsys.readouterr().err.split())
    assert "not in their answer: 2, such as 'slate'" in said
    assert "none of their quotes was found: 1" in said

    saved(file, [{"id": ids[1800], "spans": []}, {"id": ids[1801], "spans": [[0, 99]]}])
    with pytest.raises(DataError, match=r"item 2, column 'spans': .* outside the response"):
        import_verdicts(Snapshot.open(store), file, None)


def test_imported_offsets_may_be_counted_in_another_way(store, tmp_path):
    file = saved(tmp_path / "mine.json", [{"id": ids_by_year(store)[1800], "spans": [[3, 7]]}])
    main(["label", str(store), "--from", str(file), "--offset-format", "trimmed"])
    assert marked(store, "mine")[" In 1800. "] == ["1800"]


REPLIES = {
    "1800": '{"unsupported": []}',
    "1801": '<think>{"unsupported": []}</think>Here:\n```json\n{"unsupported": ["1801"]}\n```',
    "1802": '{"unsupported": [{"text": "in 1802", "start": 0}, "slate"]}',
    "1803": '{"unsupported": ["oak"]}',
    "1804": "It all looks fine [1].",
    "1805": "",
}


@pytest.mark.servers
def test_a_judge_marks_spans_and_is_asked_once(server, store, capsys):
    def script(request):
        prompt = request["messages"][0]["content"]
        reply = next((text for year, text in REPLIES.items() if year in prompt), "[]")
        if "1806" in prompt:
            return 400, {"error": {"message": "Filtered"}}, {}
        return 200, {"choices": [{"message": {"content": reply}}]}, {}

    server.script = script
    assert label_store(store, "spans", model="m", endpoint=server.url) == "spans"
    found = marked(store, "spans")
    expected = [[], ["1801"], ["In 1802"], None, None, None, None, [], []]
    assert [found[row["response"]] for row in ROWS] == expected
    verdicts = open_store(store).samples(labels="spans")
    assert verdicts["hallucinated"].equals(verdicts["spans"].list.len() > 0)
    assert any('Source: "Mill 1."\nRequest: "Why?"' in seen[3] for seen in server.seen)
    said = " ".join(capsys.readouterr().err.split())
    for count in "not in their answer: 2", "was found: 1", "1 of 9 answers got a reply":
        assert count in said

    server.seen.clear()
    label_store(store, "spans", model="m", endpoint=server.url)
    assert [seen[3].count("1806") for seen in server.seen] == [1, 0]  # With the test request.
    assert marked(store, "spans") == found


@pytest.mark.servers
def test_generated_answers_are_judged_with_their_earlier_turns(server, tiny_model, tmp_path):
    turns = [{"role": "system", "content": "A mill."}, {"role": "user", "content": "Why?"}]
    reading = {"labeller": "spans", "labeller_model": "m", "labeller_endpoint": server.url}
    server.script = lambda _: (200, {"choices": [{"message": {"content": "[]"}}]}, {})
    rows = pl.DataFrame({"messages": [turns]})
    plan = extract_here(tiny_model, rows, tmp_path, reading=reading, **SMALL)
    assert (plan.manifest.recipe.prompt.task, plan.label_sets) == ("long_form", ("spans",))
    assert list(marked(tmp_path).values()) == [[]]
    plain = plan_extraction(store_config(tiny_model, rows, tmp_path / "plain", reading=reading))
    assert plain.manifest.recipe.capture.positions == ("tokens",)
    assert 'Source: "system: A mill."\nRequest: "Why?"' in server.seen[0][3]


@pytest.mark.parametrize(
    ("reply", "quotes"),
    [
        ('```json\n["a"]\n```', ["a"]),
        ('As in {"unsupported": ["x"]}, I find {"Unsupported": ["a\nb"]}.', ["a\nb"]),
        ('{"unsupported": ["a", "b', None),
        ('{"unsupported": [[0, 4]]}', None),
        ('{"verdict": "fine"}', None),
        ('<think>{"unsupported": []}', None),
    ],
)
def test_only_a_whole_list_of_quotes_is_read_from_a_reply(reply, quotes):
    assert read_quotes(reply) == quotes


@pytest.mark.servers
def test_spans_are_refused_where_they_could_not_be_used(server, tiny_model, tmp_path):
    judge = {"model": "m", "endpoint": server.url}
    with pytest.raises(ConfigError, match="needs a whole store"):
        label_answers(["?"], ["x"], ["y"], "spans", **judge)
    reading = {"labeller": "spans"}
    config = store_config(tiny_model, pl.DataFrame(ROWS), tmp_path, reading=reading, task="math")
    with pytest.raises(ConfigError, match="Spans need a store of the task long_form, not math"):
        plan_extraction(config)
    with pytest.raises(ConfigError, match="give its URL as --labeller-endpoint"):
        plan_extraction(replace(config, extract=ExtractConfig()))

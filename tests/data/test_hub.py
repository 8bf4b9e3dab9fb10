"""The hub is never asked: these tests use folders in its layout, and a stand-in for its client."""

import datasets
import huggingface_hub
import polars as pl
import pytest

from probestack.config.data import PRESET_NAMES, DataConfig
from probestack.data.hub import PRESETS, preset_labeller
from probestack.errors import DataError


@pytest.fixture(autouse=True)
def asked(monkeypatch, tmp_path):
    """The ids asked of a hub that cannot be reached."""
    asked = []

    def refuse(hub_id, timeout):
        asked.append(hub_id)
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "dataset_info", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    return asked


@pytest.fixture
def publish(write):
    """Lay out a data set as the hub does, in a folder named by its id."""

    def publish(hub_id, subset, **splits):
        card = f"---\nconfigs:\n- config_name: {subset}\n  data_files:\n"
        for split, rows in splits.items():
            card += f"  - split: {split}\n    path: {subset}/{split}-*\n"
            file = write(f"{hub_id}/{subset}/{split}-00000-of-00001.parquet", b"")
            pl.DataFrame(rows).write_parquet(file)
        write(f"{hub_id}/README.md", card + "---\n")

    return publish


def trivia(question, value):
    answer = {"aliases": ["Alias", value], "normalized_aliases": ["alias"], "value": value}
    return {"question": question, "question_id": "tc_1", "answer": answer}


def test_triviaqa_is_tested_on_its_validation_split(publish, read):
    publish(
        "mandarjoshi/trivia_qa",
        "rc.nocontext",
        train=[trivia("A?", "Zoë")],
        validation=[trivia("B?", "Paris")] * 2,
        test=[trivia("C?", "<unk>")],
    )
    rows = read("triviaqa", validation_share=0).rows
    assert rows["question", "split"].rows() == [("A?", "train"), ("B?", "test"), ("B?", "test")]
    assert rows["references"][0].to_list() == ["Zoë", "Alias", "alias"]
    assert rows["id"].is_unique().all()
    assert read(test="triviaqa").rows["id"].equals(rows["id"][1:])


def test_nq_is_tested_on_its_validation_split(publish, read):
    rows = [{"question": "a", "answer": ["x", "y"]}, {"question": "b", "answer": ["z"]}]
    publish("google-research-datasets/nq_open", "nq_open", train=rows, validation=rows[::-1])
    limited = read("nq", limit=1, validation_share=0).limited()
    assert limited["references", "split"].rows() == [(["x", "y"], "train"), (["z"], "test")]


def test_strategyqa_has_yes_and_no(publish, pairs):
    train, test = [{"question": "A?", "answer": True}], [{"question": "B?", "answer": False}]
    publish("ChilleD/StrategyQA", "default", train=train, test=test)
    assert pairs("strategyqa") == [("A?", ["yes"]), ("B?", ["no"])]


def test_presets_name_their_labellers():
    assert tuple(PRESETS) == PRESET_NAMES
    labellers = [preset_labeller(DataConfig(path=path)) for path in (*PRESETS, "a.csv")]
    assert labellers == ["rouge1", "rouge1", "yes_no", None]
    assert preset_labeller(DataConfig(train="a.csv", test="nq")) == "rouge1"


def test_a_lone_split_is_divided_like_a_file(publish, read):
    publish("me/quiz", "main", validation=[{"question": f"{number}?"} for number in range(50)])
    assert read("me/quiz").rows["split"].n_unique() == 3
    with pytest.raises(DataError, match=r"'other' not found.*main"):
        read("me/quiz", subset="other")


def test_splits_of_other_names_must_be_chosen(publish, read):
    publish("me/quiz", "main", easy=[{"question": "A?"}], hard=[{"question": "B?"}])
    with pytest.raises(DataError, match="'hub_split' is one of easy, hard"):
        read("me/quiz")
    assert read(test={"path": "me/quiz", "hub_split": "hard"}).rows["question"].item() == "B?"


def test_text_files_in_a_folder_stay_as_typed(write, pairs):
    write("quiz/train.csv", "question,answer\nA?,007\n")
    write("quiz/test.csv", "question;answer\nB?;NA\n")
    assert pairs("quiz") == [("A?", ["007"]), ("B?", ["NA"])]


def test_a_dataset_dict_is_read_from_memory_the_disk_or_the_hub(read, monkeypatch):
    splits = datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"question": [name]}) for name in ("test", "dev", "more")}
    )
    splits.save_to_disk("saved")
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda hub_id, timeout: None)
    monkeypatch.setattr(datasets, "load_dataset", lambda hub_id, subset: splits)
    for path in (splits, "saved", "me/quiz"):
        questions = read(path)
        expected = [("dev", "validation"), ("test", "test")]
        assert questions.rows["question", "split"].rows() == expected
        assert "did not read the split more" in questions.notes[0]


def test_an_unreachable_hub_is_asked_once(read, asked):
    with pytest.raises(DataError, match=r"me/quiz: .*\(no route\); check the name"):
        read("me/quiz")
    assert asked == ["me/quiz"]


@pytest.mark.parametrize("path", ["quiz.csv", "dta/quiz.csv", "data/quiz", "quiz", "a/b/c"])
def test_a_mistyped_file_name_is_not_sent_to_the_hub(write, read, asked, path):
    write("data/quiz.csv", "")
    with pytest.raises(DataError, match="no such file or folder"):
        read(path)
    assert not asked


def test_a_close_name_is_suggested(read):
    with pytest.raises(DataError, match="did you mean 'triviaqa'"):
        read("trivia_qa")

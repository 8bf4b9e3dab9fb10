import pytest

from probestack.config.experiment import Experiment
from probestack.config.train import TrainConfig
from probestack.errors import ConfigError

FILE = """
out = "runs/study/"
models = ["org/base", { name = "org/chat", shots = 0, max_new_tokens = 64 }, "local"]

[extract]
shots = 5
stop = "\\n\\n"
positions = "last, max"

[data.nq]
labeller = "rouge1"
train = { path = "train.csv", limit = 5000 }
test = "elsewhere.jsonl"

[data.long]
path = "strategyqa"
max_new_tokens = 200
"""


def read(folder, text):
    (folder / "study.toml").write_text(text)
    return Experiment.read(folder / "study.toml")


def test_settings_are_overridden_by_the_model_and_then_the_data_set(tmp_path):
    (tmp_path / "train.csv").touch()
    (tmp_path / "local").mkdir()
    cells = read(tmp_path, "\ufeff" + FILE).stores()
    assert [(c.out, c.extract.shots, c.extract.max_new_tokens) for c in cells[:4]] == [
        ("runs/study/base/nq", 5, None),
        ("runs/study/base/long", 5, 200),
        ("runs/study/chat/nq", 0, 64),
        ("runs/study/chat/long", 0, 200),
    ]
    assert (cells[0].extract.stop, cells[0].extract.positions) == (("\n\n",), ("last", "max"))
    assert cells[0].data.train.path == str(tmp_path / "train.csv")
    assert cells[0].data.test.path == "elsewhere.jsonl"
    assert cells[4].model.name == str(tmp_path / "local")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("shots = 5", "shot = 5", "'extract.shot' is not a known setting"),
        ("shots = 5", "shots = -1", "'extract.shots' should be greater than or equal to 0, not -1"),
        ("shots = 5", 'template = "Q: {q}"', r"\{q\} is not one of"),
        ("shots = 5", 'template = "Answer:"', r"expected \{question\}"),
        ("shots = 5", 'template = "{question"', "extract.template: expected '}'"),
        ("last, max", "last, mean", "'extract.positions.1' should be 'last'"),
        ('out = "runs/study/"', "", "'out' is required"),
        ("org/chat", "other/base", "would share the folder 'base'"),
        ("data.long", 'data."../up"', "names a folder"),
        ("[extract]", "[extract", "not valid TOML"),
    ],
)
def test_mistakes_name_the_file_and_the_key(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=f"study.toml.*{message}"):
        read(tmp_path, FILE.replace(old, new))


def test_layers_may_be_ranges():
    assert TrainConfig(layers=["0,10-12", -1]).layers == (0, 10, 11, 12, -1)

import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from probestack import open_store
from probestack.cli import main
from probestack.cli.flags import with_new_lines
from probestack.config.extract import ExtractConfig
from tests.support.processes import COMMAND
from tests.support.stores import labelled_questions


@pytest.fixture
def cli(capsys):
    def call(*arguments, status=0):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as ended:
            code = ended.code
        else:
            code = 0
        out, err = capsys.readouterr()
        assert code == status, err
        return out, err

    return call


def test_stage_by_stage_with_the_model_gone(cli, tiny_model, tmp_path, scheduler, prefect_url):
    model, store = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "store"
    labelled_questions(120).write_csv(tmp_path / "sums.csv")
    reading = (
        "--response-column",
        "said",
        "--label-column",
        "wrong",
        "--label-means",
        "hallucinated",
    )
    sites = "--positions", "last,max", "--layers", "0", "-1", "--scheduler", scheduler
    out, err = cli(
        "extract",
        "--model",
        model,
        "--data",
        tmp_path / "sums.csv",
        "--out",
        store,
        *reading,
        *sites,
    )
    assert out == ""
    assert "Extracting: 120/120 rows" in err
    shutil.rmtree(model)

    assert cli("label", store, "--labeller", "exact")[0] == "Labels 'exact': 120 hallucinated\n"
    verdicts = labelled_questions(125)[3:].reverse().select(ID="id", Hallucinated="wrong")
    verdicts.write_csv(tmp_path / "my verdicts.csv", separator=";")
    out, err = cli("label", store, "--from", tmp_path / "my verdicts.csv")
    assert "3 without a verdict" in out
    assert "unknown to the store: q124, q123" in err
    assert "my verdicts.csv: q0, q1, q2." in err

    trained = cli(
        "train", store, "--name", "mine", "--labels", "my_verdicts", "--scheduler", scheduler
    )
    assert trained[0] == "mine\n"
    methods = json.loads(cli("evaluate", store, "--json")[0])
    assert [row["method"] for row in methods[:6]] == ["PE", "LP", "NLP", "MA", "MC", "MV"]
    assert list(methods[0])[:5] == ["method", "auroc", "auroc_low", "auroc_high", "macro_f1"]
    assert "Table 3" in cli("evaluate", store, "--name", "mine")[0]
    found = cli(
        "query", store, "select distinct layer from probes order by 1 limit 2", "--format", "json"
    )
    assert json.loads(found[0]) == [{"layer": 0}, {"layer": 2}]
    assert (
        "Probe run 'mine': linear probes, labels 'my_verdicts', 117 rows" in cli("info", store)[0]
    )


def test_csv_text_cannot_become_a_formula(cli, trained_store):
    texts = ["=1+1", "+1", "-x", "@SUM(A1)", " =1", "\t1", "a,=1", "fine"]
    query = f'select unnest({texts}) as "=name", -1.5 as number, [1] as list'.replace("\\t", "\t")
    header, *rows = csv.reader(
        io.StringIO(cli("query", trained_store, query, "--format", "csv")[0])
    )
    assert header == ["'=name", "number", "list"]
    assert [row[0] for row in rows] == ["'" + text for text in texts[:6]] + texts[6:]
    assert rows[0][1:] == ["-1.5", "[1]"]


def test_json_and_tables_keep_text_as_text(cli, trained_store):
    query = "select '[red]é' || chr(27) || chr(10) as text, 'nan'::float x, sum(0) n"
    out, _ = cli("query", trained_store, query, "--format", "json")
    assert json.loads(out) == [{"text": "[red]é\x1b\n", "x": None, "n": 0}]
    assert cli("query", trained_store, query)[0].splitlines()[2].split() == [
        r"[red]é\x1b\n",
        "nan",
        "0",
    ]


@pytest.mark.parametrize("form", ["table", "csv", "json"])
@pytest.mark.parametrize("limit", [0, 2])
def test_every_column_of_samples_prints(cli, trained_store, form, limit):
    out, _ = cli("query", trained_store, f"from samples limit {limit}", "--format", form)
    assert out.count("What is") == limit


@pytest.mark.parametrize("position", ["last", "tokens"])
def test_a_slice_is_saved(cli, trained_store, tmp_path, position):
    chosen = "attention", position, "--layer", 1, "--head", "0,2", "--where", "split = 'test'"
    store = open_store(trained_store)
    expected = store.activations("attention", position, 1, [0, 2], "split = 'test'")
    cli("slice", trained_store, *chosen, "--out", tmp_path / "x.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), expected)
    cli("slice", trained_store, *chosen, "--out", tmp_path / "x.parquet")
    table = pl.read_parquet(tmp_path / "x.parquet")
    np.testing.assert_array_equal(table["activations"].to_numpy(), expected)
    assert table["id"].unique(maintain_order=True).equals(store.samples("split = 'test'")["id"])
    assert (
        "exists already"
        in cli("slice", trained_store, *chosen, "--out", tmp_path / "x.npy", status=1)[1]
    )


def test_verify_lists_faults_and_repairs_them(cli, store_copy):
    assert "intact: 240 rows" in cli("verify", store_copy)[0]
    for path in store_copy.glob("shards/0000[02]-*/samples.parquet"):
        path.unlink()
    out, _ = cli("verify", store_copy, status=1)
    assert out.count("samples.parquet is missing") == 2
    assert "shards/00000-" in cli("query", store_copy, "from samples", status=1)[1]
    assert "shards missing: 00000, 00002" in cli("verify", store_copy, "--repair")[0]
    out, err = cli("query", store_copy, "select count(*) from samples", "--format", "csv")
    assert (out.split()[1], "is unfinished" in err) == ("120", True)
    out, _ = cli("info", store_copy)
    assert "stale" in out
    assert "Labels 'match': 120 hallucinated\n" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run missing.toml", "Cannot read missing.toml"),
        ("info nowhere", "There is no store at"),
        ("verify nowhere", "There is no store at"),
        ("info gs://bucket/store", "an s3:// URL"),
        ("questions missing.csv", "missing.csv"),
        ("train nowhere --workers 0", "greater than 0"),
        ("train nowhere --colour red", "--colour"),
        ("train nowhere --components heads", "'residual', 'mlp'"),
        ("extract --model m --data d --out o --limit 0", "'limit' should be greater than 0"),
        ("extract --model m --data d --out o --template Q", "expected {question}"),
        ("extract --model m --out o", "--data"),
        ("slice nowhere mlp last --out x.npy --layer 12-10", "layer: expected a range that rises"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_a_mistake_is_one_line(capsys, arguments, message):
    with pytest.raises(SystemExit) as ended:
        main(arguments.split())
    out, err = capsys.readouterr()
    assert (bool(ended.value.code), out, len(err.splitlines())) == (True, "", 1)
    assert message in err


def test_quick_commands_import_neither_torch_nor_prefect(trained_store):
    store = str(trained_store)
    commands = [["--help"], ["extract", "--help"], ["info", store], ["verify", store]]
    commands += [["query", store, "from probes"], ["questions", "examples/demo-questions.jsonl"]]
    commands.append(["evaluate", store])
    program = (
        "import sys; from probestack.cli import main\n"
        f"for arguments in {commands}: main(arguments)\n"
        "sys.exit(sorted({'torch', 'prefect', 'transformers', 'dask'} & set(sys.modules)) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_closed_pipe_and_an_ascii_locale_are_no_error():
    command = f"{' '.join(COMMAND)} questions examples/demo-questions.jsonl | head -1"
    result = subprocess.run(
        ["bash", "-c", f"PYTHONIOENCODING=ascii {command}"], capture_output=True, text=True
    )
    assert list(json.loads(result.stdout)) == ["id", "question", "references"]
    columns, task = result.stderr.splitlines()
    assert "question from 'question'" in columns
    assert task.startswith("The task is short_answer")


def test_a_new_line_can_be_typed_in_a_flag():
    typed = with_new_lines(ExtractConfig(template=r"{question}\n\\nu", stop=r"\n"))
    assert (typed.template, typed.stop, typed.instruction) == ("{question}\n\\nu", ("\n",), None)

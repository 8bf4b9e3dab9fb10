import csv
import io

import polars as pl

from probestack.evaluate.table import ResultTable
from tests.support.latex import assert_fits_the_page

DATA = pl.DataFrame({"value": ["=a|b_c\n<i>", r"50% & \x{#}", None], "auroc": [0.12345, None, 1]})
TABLE = ResultTable("by", "By $x", DATA, {"Value": "{value}", "AUROC": "{auroc:.3f}"})


def test_csv_is_unrounded_and_holds_no_formula():
    rows = list(csv.reader(io.StringIO(TABLE.files()["csv"])))
    assert rows[:2] == [["value", "auroc"], ["'=a|b_c\n<i>", "0.12345"]]


def test_text_stays_text_in_markdown():
    assert TABLE.files()["md"].splitlines() == [
        r"**By \$x**",
        "",
        "| Value | AUROC |",
        "| --- | --- |",
        r"| =a\|b\_c\\n\<i\> | 0.123 |",
        r"| 50% \& \\x\{#\} |  |",
        "|  | 1.000 |",
    ]


def test_text_stays_text_in_latex():
    assert {
        r"\caption{By \$x}",
        r"=a\textbar{}b\_c\textbackslash{}n\textless{}i\textgreater{} & 0.123 \\",
        r"50\% \& \textbackslash{}x\{\#\} &  \\",
    } <= set(TABLE.files()["tex"].splitlines())


def test_latex_of_any_size_and_script_compiles_within_the_page(tmp_path):
    latin = "".join(map(chr, [*range(0x21, 0x7F), *range(0xA1, 0x250)]))
    values = [latin[n : n + 50] for n in range(0, len(latin), 50)]
    values += [
        "中文 😀 Ελλάδα é",
        "[x]",
        "*",
        "--max-error",
        "",
        "word " * 900,
        *map(str, range(120)),
    ]
    long = ResultTable(
        "a", "x" * 200, pl.DataFrame({"v": values}), {"V": "{v}", "W": "{v}"}, "5% 中"
    )
    columns = {
        f"{n}. Llama-3.1-8B-Instruct on triviaqa": "0.909 (0.868 to 0.942)" for n in range(9)
    }
    wide = ResultTable("b", "Wide", DATA, {"Value": "{value}"} | columns)
    empty = ResultTable("c", "Empty", DATA.clear(), {"Value": "{value}"})
    assert wide.latex().count("0.909 (0.868 to 0.942)") == 9 * 3
    assert "119 & 119" in long.latex()
    assert "-{}-max-error" in long.latex()
    assert_fits_the_page([each.latex() for each in (TABLE, long, wide, empty)], tmp_path)

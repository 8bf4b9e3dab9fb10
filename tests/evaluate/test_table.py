import csv
import io

import polars as pl

from probestack.evaluate.table import ResultTable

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

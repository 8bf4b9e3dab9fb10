"""Compile tables with a real TeX."""

import re
import shutil
import subprocess

import pytest


def assert_fits_the_page(tables, folder):
    """Compile an article with only the packages that the tables name.

    No line may stick out, no table may be taller than a page, and none may be scaled far down.
    """
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not on the PATH")
    packages = {name for table in tables for name in re.findall(r"\\usepackage\{\w+\}", table)}
    # TeX then writes the natural width of each tabular to its log.
    spy = (
        r"\let\resize\resizebox\newsavebox\unscaled\long\def\resizebox#1#2#3{\sbox\unscaled{#3}"
        r"\typeout{tabular of \the\wd\unscaled}\resize{#1}{#2}{\usebox\unscaled}}"
    )
    body = "\\clearpage\n".join(tables)
    lines = [
        r"\documentclass{article}",
        *packages,
        spy,
        r"\begin{document}",
        body,
        r"\end{document}",
    ]
    (folder / "tables.tex").write_text("\n".join(lines))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "tables.tex"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:]
    assert not re.findall(r"Overfull.*|.*too large.*", result.stdout)
    widths = list(map(float, re.findall(r"tabular of ([\d.]+)pt", result.stdout)))
    assert len(widths) >= len(tables)
    assert max(widths) < 345 / 0.8

"""Draw a report's sections as one HTML page, which holds its own styles and scripts."""

import base64
import hashlib
import re
from collections.abc import Mapping
from functools import cache, partial
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from probestack.evaluate.report.blocks import Chart
from probestack.evaluate.report.bundle import with_vega
from probestack.evaluate.report.charts import shared_domains
from probestack.evaluate.report.glossary import OWN_COLUMNS, Glossary, with_abbreviations
from probestack.evaluate.report.sections import Section

# These are the files in `assets`. The scripts are joined in this order, and share one scope.
_STYLES = "page.css", "rows.css", "answers.css", "spans.css"
_SCRIPTS = "rows.js", "answers.js", "spans.js", "charts.js"
_INTERVAL = re.compile(r"(\([-+]?[\d.]+%? to [-+]?[\d.]+%?\))")


def render_page(heading: str, sections: Mapping[str, Section], digest: str) -> str:
    """Return the page of these sections, which are keyed by their anchors."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["abbreviated"] = with_abbreviations
    environment.filters["unbroken"] = _with_unbroken_intervals
    environment.filters["kind"] = lambda block: type(block).__name__
    blocks = (block for section in sections.values() for block in section.blocks)
    domains = shared_domains(block for block in blocks if isinstance(block, Chart))
    return environment.from_string(_asset("page.html.jinja")).render(
        heading=heading,
        sections=sections,
        digest=digest,
        glossary=Glossary(),
        own_columns=OWN_COLUMNS,
        scaled=partial(_scaled, domains),
        style="".join(map(_asset, _STYLES)),
        script=_script(),
        # The browser then runs this script and no other.
        script_hash=base64.b64encode(hashlib.sha256(_script().encode()).digest()).decode(),
    )


def _with_unbroken_intervals(text: str) -> Markup:
    """Escape a text, and keep a line from ending inside an interval."""
    template, pieces = Markup('<span class="interval">{}</span>'), _INTERVAL.split(text)
    return Markup().join(template.format(p) if n % 2 else p for n, p in enumerate(pieces))


def _scaled(domains: Mapping[str, tuple[float, float]], chart: Chart) -> dict[str, Any]:
    """Return a chart's specification, with the domain that it shares with like charts."""
    if chart.extent is None:
        return chart.spec
    return chart.spec | {"params": [{"name": "extent", "value": domains[chart.extent.scale]}]}


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


@cache
def _script() -> str:
    return with_vega("\n".join(map(_asset, _SCRIPTS)))

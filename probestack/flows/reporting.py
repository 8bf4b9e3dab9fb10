"""An experiment's report: beside its stores, and in summary on its Prefect run."""

from collections.abc import Sequence
from contextlib import suppress

from probestack.evaluate.evaluation import Evaluation
from probestack.evaluate.report.summary import source_digest, summary
from probestack.progress import note
from probestack.store.files import Files, files_at
from probestack.store.snapshot import Snapshot

_REPORT = "report.html"
_HEAD_BYTES = 1024
_END = b"</html>"


def publish_report(
    out: str, evaluations: Sequence[Evaluation], untrained: Sequence[Snapshot]
) -> None:
    from prefect.artifacts import create_markdown_artifact

    if not _is_current(files := files_at(out), source_digest(evaluations, untrained)):
        from probestack.evaluate.report.page import Report

        report = Report.of(evaluations, untrained)
        files.write(_REPORT, report.html().encode())
        if report.decoders:
            note(report.decoders.text())
    create_markdown_artifact(summary(evaluations), "probestack-report", "Verdicts and methods")
    note(f"The report is {files.location}/{_REPORT}")


def _is_current(files: Files, digest: str) -> bool:
    """Whether the report is of these very results, and was not cut short."""
    with suppress(FileNotFoundError):
        page = files.read(_REPORT)
        return digest.encode() in page[:_HEAD_BYTES] and page.rstrip().endswith(_END)
    return False

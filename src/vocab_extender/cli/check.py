"""The steps of the `check` command."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import transformers

from ..checking.configs import config_findings
from ..checking.folder import open_folder
from ..checking.ids import id_findings
from ..checking.result import CheckResult
from ..checking.rows import row_findings
from ..data.corpus import corpora_to_audit
from ..report.summary import visible
from .readers.dataset import load_data
from .readers.flags import Reading


def check_folder(path: Path, data: Sequence[str], reading: Reading) -> list[CheckResult]:
    with _quietly():
        folder = open_folder(path)
    of_model = [*row_findings(folder), *config_findings(folder)]
    corpora = []
    if data:
        dataset = load_data(data, replace(reading, matters=lambda _: False))  # A header is as good a text as any.
        corpora = [corpus for _, corpus in corpora_to_audit(dataset, reading.columns or None, reading.max_rows)]

    def texts() -> Iterator[str]:
        for batch in (batch for corpus in corpora for batch in corpus.batches()):
            yield from (text for cells in batch.columns.values() for text in cells.texts.to_pylist() if text)

    tried = "your data and on its newest tokens" if data else "its newest tokens"
    kind = type(folder.view.wrapper).__name__
    reference = CheckResult("ok", "AutoTokenizer", f"It loads a {kind}. The others are compared with it on {tried}.")
    with _quietly():
        return [reference, *id_findings(folder, texts), *of_model]


def as_text(findings: Sequence[CheckResult]) -> str:
    lines = []
    for finding in findings:
        lines.append(f"{finding.verdict:<8} {finding.subject}: {finding.text}")
        details = {"Cause": finding.cause, "Fix": finding.fix}
        lines += [f"{'':<8} {label}: {text}" for label, text in details.items() if text]
    return "\n".join(map(visible, lines))


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers warns of a class that is not the folder's own, and we load one on purpose."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(level)

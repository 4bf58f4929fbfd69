"""What is left out of logs, and of files that travel with a model, since it quotes the user's data."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from .._utils.exclusions import Exclusions
from ..results import Extension, Finding, Report, write_result
from .summary import UNTRAINED, untrained_message

_MARKERS = "Markers in the text are cut into pieces. `audit` names them, and tokens= keeps them whole."
_ALTERED = "The tokenizer erases or changes some characters. `audit` names them."


def save_beside_weights(shareable: Extension, folder: Path, *, audit_only: bool = False) -> None:
    result = shareable.to_dict()
    write_result(folder / "vocab_report.json", result, shareable.subject)
    write_result(folder / "vocab_report.html", result["before"] if audit_only else result, shareable.subject)


def without_private_text(report: Report, shown_count: Callable[[str, int], int], excluded: Exclusions) -> Report:
    """The report with its totals, no examples, and only the characters and words whose `shown_count` is not 0."""
    characters, words = _shown(report.lost_characters, shown_count), _shown(report.lost_words, shown_count)
    untrained = {text: count for text, count in report.untrained_tokens.items() if text not in excluded}
    messages = {"split_markers": _MARKERS, UNTRAINED: untrained_message(untrained)}
    return replace(
        report,
        lost_characters=characters,
        lost_words=words,
        lost_words_truncated=report.lost_words_truncated or len(words) < len(report.lost_words),
        examples=(),
        erased_words={},
        findings=tuple(Finding(f.code, messages.get(f.code) or _message(f, excluded)) for f in report.findings),
        untrained_tokens=untrained,
        fragmentation=replace(report.fragmentation, costliest_words={}),
        repair_curve=report.repair_curve if characters else (),
        columns={name: without_private_text(part, shown_count, excluded) for name, part in report.columns.items()},
    )


def _shown(counts: Mapping[str, int], shown_count: Callable[[str, int], int]) -> dict[str, int]:
    shown = ((text, shown_count(text, count)) for text, count in counts.items())
    return dict(sorted((item for item in shown if item[1]), key=lambda item: (-item[1], item[0])))


def _message(finding: Finding, excluded: Exclusions) -> str:
    """A finding that lists characters gives the code point of each."""
    listed = (chr(int(digits, 16)) for digits in re.findall(r"U\+([0-9A-F]{4,6})\b", finding.message))
    return _ALTERED if finding.code == "normalized" and any(c in excluded for c in listed) else finding.message

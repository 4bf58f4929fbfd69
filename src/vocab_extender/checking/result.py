"""What one check found."""

from typing import Literal, NamedTuple


class CheckResult(NamedTuple):
    verdict: Literal["ok", "note", "skipped", "FAILED"]
    subject: str
    text: str
    cause: str = ""
    fix: str = ""

"""Spelling Unigram's scores so that they load as they were.

`tokenizers` reads a number as its digits over a power of ten, which moves about a quarter of the scores by one bit.
That breaks exact ties, such as those between the ways to split `-------`.
"""

import re
from decimal import Decimal
from pathlib import Path

from ..report.results import write_text

_SCORE = re.compile(r'(?<=",\n {8})-?\d+\.\d{13,}(?=\n {6}\])')


def write_exact_scores(path: Path) -> None:
    """Rewrite a tokenizer.json."""
    text = path.read_text(encoding="utf-8")
    if (exact := _SCORE.sub(lambda match: _exact(match[0]), text)) != text:
        write_text(path, exact)


def _exact(spelling: str) -> str:
    """Another spelling of the same float, if `tokenizers` would misread this one."""
    size, (whole, fraction) = abs(float(spelling)), spelling.lstrip("-").split(".")
    if float(int(whole + fraction)) / 10.0 ** len(fraction) == size:
        return spelling
    for places in range(13, 23):
        digits = int(size * 10.0**places)
        if digits < 2**64 and float(digits) / 10.0**places == size == digits / 10**places:
            return "-" * spelling.startswith("-") + f"{Decimal(digits).scaleb(-places):f}"
    return spelling

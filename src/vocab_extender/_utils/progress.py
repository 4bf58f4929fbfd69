"""The progress of long work: a bar in a terminal or a notebook, and plain lines in a log file."""

import logging
import sys
import time
from datetime import timedelta

from tqdm.auto import tqdm

LINE_SECONDS, FIRST_LINE_STEP = 30, 3


def log(message: str) -> None:
    logger = logging.getLogger("vocab_extender")
    logger.setLevel(logger.level or logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    logger.info("%s", message)


class Progress:
    """Shows the progress of work that takes at most `total` steps."""

    def __init__(self, title: str, total: int) -> None:
        self.title, self.total = title, total
        self.start = self.last_line = time.monotonic()
        is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self.bar = tqdm(total=total, desc=title, unit=" steps", leave=False, disable=not is_watched)

    def show(self, step: int, remark: str) -> None:
        self.bar.set_postfix_str(remark, refresh=False)
        self.bar.update(step - self.bar.n)
        now = time.monotonic()
        is_due = now - self.last_line >= LINE_SECONDS or step == min(FIRST_LINE_STEP, self.total)
        if self.bar.disable and is_due:
            left = timedelta(seconds=round((now - self.start) / step * (self.total - step)))
            log(f"{self.title}: step {step:,} of at most {self.total:,}, up to about {left} left. {remark}".rstrip())
            self.last_line = now

    def close(self) -> None:
        self.bar.close()

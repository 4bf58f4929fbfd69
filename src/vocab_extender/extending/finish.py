"""What follows the commit outside a Trainer: fresh cache keys, a note for the callback, and the summary."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from datasets import Dataset

from .._utils.compat import set_fingerprint
from .._utils.progress import log
from .._utils.undo import Undo
from ..auditing.scan import scan
from ..data.columns import columns_to_audit
from ..data.corpus import Corpus
from ..data.split import Split, splits_of
from ..errors import VocabExtenderError
from ..model.adapter_files import save_base_with_adapter
from ..options import Options, TextData, resolve_options
from ..results import Extension, Report, from_plain, plain
from ..retokenize.datasets import derived_fingerprint
from ..tokenizer.record import LastText, read_last_text, with_last_text
from ..tokenizer.view import TokenizerView
from .stage import Staged

NOTE = "vocab_extender_note"  # Not the name of the record: saving would put the attribute in its place.
CHECKED_EXAMPLES, CHECKED_STREAM_EXAMPLES = 1_000_000, 10_000  # Of each other split. A stream may be a download.


@dataclass(frozen=True)
class Note:
    """What `extend` saw of text that the script may drop before it builds a Trainer. The tokenizer carries it.

    It feeds the callback's log, and lets a run resume. It is not saved, and no token or row depends on it.
    """

    extension: Extension
    num_rounds: int
    has_mean_rows: bool
    trim: str = ""
    """The digest of the trim that its ids belong to."""
    compressed: Mapping[str, int] = field(default_factory=dict)
    """The `compress=` that it served. If no token paid, the tokenizer's record does not say."""


def read_note(view: TokenizerView) -> Note | None:
    """The note of the tokenizer's last extension, if there is one."""
    text = vars(view.wrapper).get(NOTE)
    note = text and from_plain(Note, json.loads(text))
    return note if note and (note.num_rounds, note.trim) == (len(view.rounds), _trim_of(view)) else None


def _trim_of(view: TokenizerView) -> str:
    return view.trim.digest if view.trim else ""


def finish(staged: Staged, dataset: "TextData | None", model: object, options: Options, undo: Undo) -> None:
    """`model` is as the user passed it, with whatever wraps the one that was changed."""
    if staged.model is not None:
        save_base_with_adapter(model, staged.model.model, undo)
    extension, tokenizer = staged.plan.shareable(staged.extension), staged.tokenizer
    wrapper, splits = tokenizer.old.wrapper, splits_of(dataset) or {"train": dataset}
    if tokenizer.rounds:
        renew_cache_keys(dataset, extension.fingerprint, undo)
    if wrapper is not None and extension.before.num_rows:
        others = [split for name, split in splits.items() if name != "train" and tokenizer.rounds]
        lose_text = any(_split_loses_text(split, tokenizer.new) for split in others)
        record_text(staged, options, undo, others_lose=lose_text)
    if (
        wrapper is not None
        and extension.before.num_rows
        and (staged.plan.edit or staged.plan.taken_back or not read_note(tokenizer.old))
    ):
        undo.remember(wrapper)
        # As JSON, so that the tokenizer can be unpickled without this package.
        note = Note(
            extension, len(tokenizer.rounds), staged.has_mean_rows, _trim_of(tokenizer.old), staged.plan.compressed
        )
        vars(wrapper)[NOTE] = json.dumps(plain(note), default=int)
    if extension.new_tokens or extension.before.num_rows or extension.start or extension.before.untrained_tokens:
        log_once(str(extension))


def record_text(staged: Staged, options: Options, undo: Undo, *, others_lose: bool) -> None:
    wrapper, plan = staged.tokenizer.old.wrapper, staged.plan
    gain = plan.after.metrics()["row_coverage"] - plan.before.metrics()["row_coverage"]
    was_repaired = gain > 0.5 if plan.edit else read_last_text(wrapper.init_kwargs).mostly_repaired
    text = LastText(*unks_left(plan.after, options), others_lose, was_repaired)
    undo.set(wrapper, "init_kwargs", with_last_text(wrapper.init_kwargs, text))


def unks_left(report: Report, options: Options) -> tuple[int, float]:
    """The number and the rate of the UNK tokens that its text gives. The rate is 1 if there may be more."""
    if report.num_rows == options["max_rows"] or any(finding.code == "unk_marker" for finding in report.findings):
        return report.num_unk_tokens, 1.0
    return report.num_unk_tokens, report.metrics()["unk_rate"]


def may_lose_text(report: Report, options: Options) -> bool:
    return bool(report.num_rows_with_loss or unks_left(report, options)[1])


def renew_cache_keys(dataset: "TextData | None", vocabulary: str, undo: Undo) -> None:
    """`map` does not always hash the tokenizer that a function calls. With a new key, it cannot find the old ids."""
    for split in (splits_of(dataset) or {"": dataset}).values():
        if isinstance(split, Dataset):
            set_fingerprint(split, derived_fingerprint(split, vocabulary), undo)


def log_once(summary: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        log(summary)


def _split_loses_text(data: TextData, view: TokenizerView) -> bool:
    if view.lossless:
        return False
    with suppress(VocabExtenderError):  # A split that is empty, or holds no text, loses none.
        split = Split(data, CHECKED_EXAMPLES if isinstance(data, Dataset) else CHECKED_STREAM_EXAMPLES)
        return (
            scan(Corpus(split, columns_to_audit(split, None)), view, resolve_options({"sample_size": 1})).num_lossy > 0
        )
    return False

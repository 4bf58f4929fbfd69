"""From counts to a Report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._utils.messages import message
from ..data.cells import bytes_of, cut_short, lengths_of
from ..report.summary import percent
from ..results import Finding, Report
from ..tokenizer.view import TokenizerView
from .alterations import decoding_findings, marker_findings
from .counts import ColumnCounts, Counts, by_count, total_of
from .erasure import (
    ERASED_LAYOUT,
    LEAST_LAYOUT_SHARE,
    NEEDS_LAYOUT,
    NEEDS_MARKS,
    Erasure,
    erases_layout,
    erasure_of,
    layout_share,
    writes_text,
)
from .findings import Explainer
from .fragmentation import WordCosts, measure
from .lossy_examples import LossyText, examples_of, lossy_texts, repair_curve
from .plain_path import PlainPath
from .sample import MEASURED_EXAMPLES
from .token_counts import count_tokens
from .words import joined

MEASURED_CHARACTERS = 2000  # Fragmentation is measured on the start of each sampled example.
WORTH_BYTES = 0.01  # Byte fallback is advised from this many words over WordPiece's limit per row.


@dataclass(frozen=True)
class _Part:
    """One column of one split."""

    counts: ColumnCounts
    num_tokens: int
    estimated: bool
    costs: WordCosts
    excerpts: list[str]
    """The starts of the first sampled strings, for what is too slow to measure on all."""
    text: str
    """All its sampled strings, of which there are `num_texts`."""
    num_texts: int


def subject_of(view: TokenizerView, dataset: object) -> str:
    """The names of the tokenizer and the data. A local path is cut to its last part, since reports are shared."""
    name = getattr(view.wrapper, "name_or_path", "") or type(view.tokenizer).__name__
    first = next(iter(dataset.values())) if isinstance(dataset, dict) else dataset
    data = getattr(getattr(first, "info", None), "dataset_name", None) or f"a {type(dataset).__name__}"
    return f"{Path(name).name if Path(name).is_absolute() else name} on {'no text' if dataset is None else data}"


def report_of(totals: Counts, view: TokenizerView) -> Report:
    return _Reporter(view, {"": totals}).with_columns([""])


def report_of_splits(splits_counts: Mapping[str, Counts], view: TokenizerView) -> Report:
    reporter = _Reporter(view, splits_counts)
    splits = {name: reporter.with_columns([name]) for name in splits_counts}
    total = reporter.with_columns(list(splits)) if len(splits) > 1 else next(iter(splits.values()))
    return replace(total, splits=splits)


class _Reporter:
    def __init__(self, view: TokenizerView, splits_counts: Mapping[str, Counts]) -> None:
        self.splits_counts = splits_counts
        self.plain = PlainPath(view)
        self.explainer = Explainer(view)
        self.lossy = {
            split: lossy_texts(totals.sample.lossy_excerpts, self.plain) for split, totals in splits_counts.items()
        }
        self.parts = {
            (split, column): _part(totals, column, view)
            for split, totals in splits_counts.items()
            for column in totals.columns
        }
        self.layout = {key: layout_share(part.excerpts) for key, part in self.parts.items() if erases_layout(view)}

    def with_columns(self, splits: list[str]) -> Report:
        """The report over these splits, which holds one for each column."""
        names = dict.fromkeys(name for split in splits for name in self.splits_counts[split].columns)
        columns = {
            name: self._report([s for s in splits if name in self.splits_counts[s].columns], name) for name in names
        }
        is_whole = len(columns) == 1 and not any(self.splits_counts[split].unread for split in splits)
        total = next(iter(columns.values())) if is_whole else self._report(splits, None)
        return replace(total, columns=columns)

    def _report(self, splits: Sequence[str], column: str | None) -> Report:
        """The report of one column, or of all of them, over these splits."""
        keys = [key for key in self.parts if key[0] in splits and column in (None, key[1])]
        parts = [self.parts[key] for key in keys]
        splits_counts = [self.splits_counts[split] for split in splits]
        counts = total_of([part.counts for part in parts])
        groups: list[tuple[Sequence[LossyText], int]] = [
            (
                [item for item in self.lossy[split] if column in (None, item.excerpt.column)],
                (totals if column is None else totals.columns[column]).num_lossy,
            )
            for split, totals in zip(splits, splits_counts, strict=True)
        ]
        labels = {name for totals in splits_counts for name in totals.labels}
        text_parts = [self.parts[key] for key in keys if key[1] not in labels] or parts
        costs = WordCosts()
        for part in text_parts:
            costs.merge(part.costs)
        fragmentation = costs.summary()
        unread = {name for totals in splits_counts for name in totals.unread if column in (None, name)}
        lost, view = by_count(counts.lost), self.plain.view
        text = "\n".join(part.text for part in parts)
        erasure = erasure_of(view, text, counts.seen)
        samples = [(part.excerpts, part.num_tokens) for part in text_parts]
        num_examples = sum(totals.num_examples for totals in splits_counts)
        estimates = self.explainer.estimates(counts, fragmentation, samples, num_examples)
        found = self.explainer.explain(counts, fragmentation, estimates, num_examples)
        found += _unread_findings(unread, {name for totals in splits_counts for name in totals.left_out})
        if erasure.marked_share:
            estimates["marked_share"] = erasure.marked_share
        if "long_phrases" not in estimates and num_examples and counts.causes["too_long"] >= WORTH_BYTES * num_examples:
            estimates["needs_bytes"] = 1
        if column in labels:
            estimates["is_label"] = 1
        found += decoding_findings(view, text)
        found += marker_findings(view, text, sum(part.num_texts for part in parts))
        laid_out = max(keys, key=lambda key: self.layout.get(key, 0))
        layout = self.layout.get(laid_out, 0)
        found += _erasure_findings(erasure, layout, laid_out[1])
        if layout >= LEAST_LAYOUT_SHARE and writes_text(view):
            estimates["layout_to_keep"] = layout
        sampled = sum(min(totals.sample.size or totals.num_examples, totals.num_examples) for totals in splits_counts)
        return Report(
            num_rows=num_examples,
            num_rows_with_loss=sum(examples for _, examples in groups),
            num_unk_tokens=counts.unk_tokens,
            num_tokens=sum(part.num_tokens for part in parts),
            num_characters=counts.characters,
            num_sampled_rows=sampled if any(part.estimated for part in parts) else None,
            lost_characters=lost,
            lost_words=counts.words.by_count(readable=True),
            lost_words_truncated=counts.words_truncated,
            causes=by_count(counts.causes),
            examples=examples_of([item for texts, _ in groups for item in texts], self.plain),
            findings=tuple(found),
            estimates=estimates,
            num_rows_with_erasure=sum(self._num_with_erasure(split, column, erasure) for split in splits),
            erasure_rate=erasure.rate,
            erased_words=erasure.groups,
            fragmentation=fragmentation,
            repair_curve=repair_curve(groups, list(lost)),
        )

    def _num_with_erasure(self, split: str, column: str | None, erasure: Erasure) -> int:
        """The examples without loss that have marks or white space erased, which `extend` would keep by default."""
        totals, erased = self.splits_counts[split], []
        for name in totals.columns if column is None else [column]:
            patterns = [f"[{erasure.needed}]"] if erasure.needed else []
            if self.layout.get((split, name), 0) >= LEAST_LAYOUT_SHARE and writes_text(self.plain.view):
                patterns.append(ERASED_LAYOUT)
            if patterns:
                keys, texts = totals.sample.up_to(name, totals.sample.picked.limit)
                erased.append(keys[pc.match_substring_regex(texts, "|".join(patterns)).to_numpy(zero_copy_only=False)])
        if not erased:
            return 0
        sample, counts = totals.sample, totals if column is None else totals.columns[column]
        lossy = [item.key for item in sample.lossy_excerpts if column in (None, item.column)]
        whole = np.setdiff1d(sample.picked.keys[sample.picked.keys <= sample.lossy.limit], lossy)
        share = np.isin(whole, np.concatenate(erased)).mean() if len(whole) else 1
        return round(float(share) * (totals.num_examples - counts.num_lossy))


def _unread_findings(unread: set[str], left_out: set[str]) -> Iterator[Finding]:
    if unread - left_out:
        text = (
            "These columns were not read, or not whole: {names}. If the model is fed one, name it in columns=. Bytes, "
            "objects and the role or type of a message are never read: make them plain text."
        )
        yield Finding("unread", message(text, names=sorted(unread)))
    elif unread:
        text = "These columns were left out: {names}. To read one, name it in columns=."
        yield Finding("unread", message(text, names=sorted(unread)))


def _erasure_findings(erasure: Erasure, layout: float, column: str) -> Iterator[Finding]:
    if erasure.needed:
        alike = f", and {percent(erasure.rate)} of the words become the same as another" if erasure.rate else ""
        yield Finding(NEEDS_MARKS, f"{erasure.marked_share:.0%} of the words hold a mark that is erased{alike}.")
    if layout >= LEAST_LAYOUT_SHARE:
        yield Finding(
            NEEDS_LAYOUT, f"{layout:.0%} of the lines in the column {column!r} look like code, config or a table."
        )


def _part(totals: Counts, column: str, view: TokenizerView) -> _Part:
    sample, counts = totals.sample, totals.columns[column]
    texts = sample.column(column)
    excerpts = cut_short(sample.column(column, MEASURED_EXAMPLES), MEASURED_CHARACTERS).to_pylist()
    text, num_texts = str(bytes_of(joined(texts, "\n")), "utf-8"), len(texts)
    if sample.size is None:
        costs = sample.word_costs.get(column, WordCosts())
        return _Part(counts, costs.tokens, False, costs, excerpts, text, num_texts)
    estimated = lengths_of(texts).sum() != counts.characters
    if not len(texts) and sample.texts:  # A sparse column borrows the others' rate.
        texts = pa.concat_arrays([sample.column(name) for name in sorted(sample.texts)])
    rate = count_tokens(view, texts, exact=not estimated) / max(lengths_of(texts).sum(), 1)
    num_tokens = max(round(float(rate * counts.characters)), counts.unk_tokens)
    return _Part(counts, num_tokens, bool(estimated), measure(view, excerpts), excerpts, text, num_texts)

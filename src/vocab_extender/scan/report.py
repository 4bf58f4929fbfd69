"""From counts to a Report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..results import Report
from ..vocab.view import View
from .examples import LossyText, examples_of, inspect, repair_curve
from .findings import Explainer
from .fragmentation import WordCosts, measure
from .plain import PlainCounter
from .tally import Scan, Tally, by_count, total_of


@dataclass(frozen=True)
class _Part:
    """One column of one split."""

    tally: Tally
    num_tokens: int
    estimated: bool
    costs: WordCosts


def report_of(scan: Scan, view: View) -> Report:
    return _Reporter(view, {"": scan}).split("")


def report_of_splits(scans: Mapping[str, Scan], view: View) -> Report:
    return _Reporter(view, scans).everything()


class _Reporter:
    def __init__(self, view: View, scans: Mapping[str, Scan]) -> None:
        self.scans = scans
        self.plain = PlainCounter(view)
        self.explainer = Explainer(view)
        self.lossy = {split: inspect(scan.sample.lossy_excerpts, self.plain) for split, scan in scans.items()}
        self.parts = {
            (split, column): _part(scan, column, view)
            for split, scan in scans.items()
            for column in scan.columns
        }

    def split(self, name: str) -> Report:
        return self._with_columns([name])

    def everything(self) -> Report:
        splits = {name: self.split(name) for name in self.scans}
        total = self._with_columns(list(splits)) if len(splits) > 1 else next(iter(splits.values()))
        return replace(total, splits=splits)

    def _with_columns(self, splits: list[str]) -> Report:
        names = dict.fromkeys(name for split in splits for name in self.scans[split].columns)
        columns = {
            name: self._report([s for s in splits if name in self.scans[s].columns], name) for name in names
        }
        total = self._report(splits, None) if len(columns) > 1 else next(iter(columns.values()))
        return replace(total, columns=columns)

    def _report(self, splits: Sequence[str], column: str | None) -> Report:
        """The report of one column, or of all of them, over these splits."""
        parts = [part for (s, c), part in self.parts.items() if s in splits and column in (None, c)]
        scans = [self.scans[split] for split in splits]
        tally = total_of([part.tally for part in parts])
        groups: list[tuple[Sequence[LossyText], int]] = [
            (
                [item for item in self.lossy[split] if column in (None, item.excerpt.column)],
                (scan if column is None else scan.columns[column]).rows_with_loss,
            )
            for split, scan in zip(splits, scans, strict=True)
        ]
        costs = WordCosts()
        for part in parts:
            costs.merge(part.costs)
        fragmentation = costs.summary()
        words: dict[str, int] = {}
        for key, count in tally.words.items():
            word = key.strip(" ") or key
            words[word] = words.get(word, 0) + count
        lost = by_count(tally.lost)
        sampled_rows = sum(min(scan.sample.size or scan.num_rows, scan.num_rows) for scan in scans)
        return Report(
            num_rows=sum(scan.num_rows for scan in scans),
            num_rows_with_loss=sum(rows for _, rows in groups),
            num_unk_tokens=tally.unk_tokens,
            num_tokens=sum(part.num_tokens for part in parts),
            num_characters=tally.characters,
            num_sampled_rows=sampled_rows if any(part.estimated for part in parts) else None,
            lost_characters=lost,
            lost_words=by_count(words),
            lost_words_truncated=tally.words_truncated,
            causes=by_count(tally.causes),
            examples=examples_of([item for texts, _ in groups for item in texts], self.plain),
            findings=self.explainer.explain(tally, fragmentation),
            fragmentation=fragmentation,
            repair_curve=repair_curve(groups, list(lost)),
        )


def _part(scan: Scan, column: str, view: View) -> _Part:
    sample, tally = scan.sample, scan.columns[column]
    _, tokens, characters = (
        sample.counts[column].sum(axis=0).tolist() if column in sample.counts else (0, 0, 0)
    )
    estimated = characters != tally.characters
    if not characters:  # A column that is empty in every sampled row borrows the others' rate.
        tokens, characters = (sum(int(lines[:, i].sum()) for lines in sample.counts.values()) for i in (1, 2))
    num_tokens = max(round(tokens * tally.characters / max(characters, 1)), tally.unk_tokens)
    excerpts = [item.text for item in sample.word_excerpts if item.column == column]
    return _Part(tally, num_tokens, estimated, sample.word_costs.get(column) or measure(view, excerpts))

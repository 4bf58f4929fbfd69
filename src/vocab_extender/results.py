"""What the public calls return."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from os import PathLike
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from .errors import VocabExtenderError

FORMAT_VERSION = 1
PAGE_SUFFIXES = ".html", ".htm"


@dataclass(frozen=True, slots=True)
class Finding:
    """Something worth knowing: a stable `code`, and a `message` that says what is wrong and what to do."""

    code: str
    message: str


@dataclass(frozen=True, slots=True)
class Example:
    """Part of a row with loss. Each of `spans` is the start and end of lost characters in `text`."""

    row: int
    column: str
    text: str
    spans: tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True)
class Fragmentation:
    """How finely the text is cut. `costliest_words` maps a word to the tokens that all its uses took."""

    tokens_per_word: float
    byte_split_rate: float
    costliest_words: Mapping[str, int]


def write_text(path: Path, content: str) -> None:
    """Replace the file whole, so that a full disk leaves an earlier one as it was."""
    place = path.resolve()
    partial = place.with_name(f".{place.name}.{os.getpid()}")
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout.
            path.write_text(content, encoding="utf-8")
            return
        place.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(content, encoding="utf-8")
            partial.replace(place)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise VocabExtenderError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def write_result(path: Path, result: Mapping[str, Any], subject: str) -> None:
    if path.suffix.lower() in PAGE_SUFFIXES:
        from .report.html import page

        write_text(path, page({subject: result}))
    else:
        write_text(path, json.dumps(result, ensure_ascii=False, indent=1) + "\n")


def plain(value: Any) -> Any:
    """A result, or any part of one, as JSON values."""
    if type(value) in (int, str):  # The commonest by far.
        return value
    if isinstance(value, _Result):
        return value.to_dict()
    if is_dataclass(value):
        return {item.name: plain(getattr(value, item.name)) for item in fields(value)}
    if isinstance(value, Mapping):  # There can be a million counts, which need no call each.
        return {key: item if type(item) is int else plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, tuple) else value


def from_plain(kind: Any, value: Any) -> Any:
    """The reverse of `plain`, for a value of the type `kind`. A field that an older file lacks gets its default."""
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{name: from_plain(hints[name], item) for name, item in value.items() if name in hints})
    if origin is Mapping:
        return {key: from_plain(arguments[1], item) for key, item in value.items()}
    if origin is tuple:
        kinds = [arguments[0]] * len(value) if arguments[-1] is ... else arguments
        return tuple(map(from_plain, kinds, value))
    return kind(*value) if isinstance(kind, type) and issubclass(kind, tuple) else value


@dataclass(frozen=True, repr=False)
class Printable:
    subject: str = field(default="", kw_only=True, compare=False, metadata={"saved": False})
    """The names of the tokenizer and the data, for the heading of a page."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of an earlier release lacks the newer fields, which get their defaults."""
        type(self).__init__(self, **{item.name: state[item.name] for item in fields(self) if item.name in state})

    def to_dict(self) -> dict[str, Any]:
        return {f.name: plain(getattr(self, f.name)) for f in fields(self) if f.metadata.get("saved", True)}

    def _shown(self) -> dict[str, Any]:
        """What the terminal and the page are made from."""
        return self.to_dict()

    def __str__(self) -> str:
        from .report.terminal import plain_text

        return plain_text(self._shown())

    def _repr_html_(self) -> str:
        from .report.html import fragment

        return fragment({self.subject: self._shown()})


class _Result(Printable):
    def metrics(self) -> dict[str, float]:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON values, under the names of its fields."""
        return {"format_version": FORMAT_VERSION, "metrics": self.metrics(), **super().to_dict()}

    def save(self, path: str | PathLike[str]) -> None:
        """Write the result to a file.

        Args:
            path: An HTML page if it ends in `.html`, and JSON otherwise.
        """
        is_page = Path(path).suffix.lower() in PAGE_SUFFIXES
        write_result(Path(path), self._shown() if is_page else self.to_dict(), self.subject)


@dataclass(frozen=True, repr=False)
class Report(_Result):
    """What a tokenizer does to a dataset. docs/reference/reports.md describes each field."""

    num_rows: int
    num_rows_with_loss: int
    num_unk_tokens: int
    num_tokens: int
    num_characters: int
    num_sampled_rows: int | None
    lost_characters: Mapping[str, int]
    lost_words: Mapping[str, int]
    lost_words_truncated: bool
    causes: Mapping[str, int]
    examples: tuple[Example, ...]
    findings: tuple[Finding, ...]
    fragmentation: Fragmentation
    repair_curve: tuple[tuple[int, int], ...]
    columns: Mapping[str, "Report"] = field(default_factory=dict)
    splits: Mapping[str, "Report"] = field(default_factory=dict)
    num_rows_with_erasure: int = 0
    erasure_rate: float = 0.0
    erased_words: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    untrained_tokens: Mapping[str, int] = field(default_factory=dict)
    estimates: Mapping[str, float] = field(default_factory=dict)
    refusals: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict, compare=False, metadata={"saved": False})
    """Those that the user set, for the lines of advice to repeat."""

    def _shown(self) -> dict[str, Any]:
        return self.to_dict() | {"options": self.options}

    def metrics(self) -> dict[str, float]:
        """There are none without examples."""
        if not self.num_rows:
            return {}
        characters = max(self.num_characters, 1)
        lost = sum(count for cause, count in self.causes.items() if cause != "too_long")
        return {
            "row_coverage": 1 - (self.num_rows_with_loss + self.num_rows_with_erasure) / self.num_rows,
            # A normalizer can turn one code point into several lost ones.
            "character_coverage": max(0.0, 1 - lost / characters),
            "unk_rate": self.num_unk_tokens / max(self.num_tokens, 1),
            "tokens_per_character": self.num_tokens / characters,
        } | ({"erasure_rate": self.erasure_rate} if self.erasure_rate else {})

    def __repr__(self) -> str:
        return f"<Report: {self.num_rows_with_loss:,} of {self.num_rows:,} rows lose text>"


@dataclass(frozen=True, slots=True)
class NewToken:
    """A new id. `text` is spelt as in the vocabulary, and its row is made from the old ids in `pieces`.

    `basis` says what those are: its own `spelling`, the one piece that it is a `copy` of but for its marks, a
    `description` of its lost characters (their decomposition, other case or Unicode name), or known characters of a
    like `usage`. For a named token they can be its `meaning` (your description, or the words in a marker), or the one
    token that it is an `alias` of. A numbered `code` has none, and starts as the mean of all rows. `surface` is the
    text as a person reads it, or None for part of a character.
    """

    text: str
    id: int
    count: int
    pieces: tuple[int, ...]
    basis: str = "spelling"
    surface: str | None = None


@dataclass(frozen=True, slots=True)
class Skipped:
    """Text that did not become a token, and why."""

    text: str
    reason: str


@dataclass(frozen=True, repr=False)
class Extension(_Result):
    """What was added, with the audits of the train split from before and after."""

    new_tokens: tuple[NewToken, ...]
    skipped: tuple[Skipped, ...]
    before: Report
    after: Report
    fingerprint: str
    num_new_parameters: int = 0
    evals: Mapping[str, tuple[Report, Report]] = field(default_factory=dict)
    start: str = ""
    compression_curve: tuple[tuple[int, float], ...] = ()
    num_held_back: int = 0
    decisions: tuple[str, ...] = ()
    restarted: tuple[str, ...] = ()
    bits_per_byte_before: float | None = None
    bits_per_byte_after: float | None = None
    known_bits_per_byte_before: float | None = None
    known_bits_per_byte_after: float | None = None
    num_tokens_before: int = 0
    num_tokens_after: int = 0
    num_taken_back: int = 0
    unmeasured: bool = False

    @property
    def old_ids(self) -> tuple[int | None, ...]:
        """The old id of each id, and None for a new token. Only Whisper's old ids ever change."""
        new, size = {token.id for token in self.new_tokens}, self.num_tokens_after
        if size == self.num_tokens_before:  # Any new tokens took the ids of placeholders.
            return tuple(None if index in new else index for index in range(size))
        old = iter(range(self.num_tokens_before))
        return tuple(None if index in new else next(old, None) for index in range(size))

    def metrics(self) -> dict[str, float]:
        """The figures that the callback logs, without their `vocab/` prefix."""
        pairs = {"": (self.before, self.after)} | {f"{name}_": pair for name, pair in self.evals.items()}
        fitted = {name: value for name, value in vars(self).items() if "bits_per_byte" in name and value is not None}
        return {
            f"{prefix}{metric}_{moment}": value
            for prefix, pair in pairs.items()
            for moment, report in zip(("before", "after"), pair, strict=True)
            for metric, value in (dict.fromkeys(pair[0].metrics(), 0.0) | report.metrics()).items()
        } | {"new_tokens": len(self.new_tokens), **fitted}

    def to_dict(self) -> dict[str, Any]:
        evals = {name: plain({"before": before, "after": after}) for name, (before, after) in self.evals.items()}
        return super().to_dict() | {"evals": evals}

    def __repr__(self) -> str:
        return f"<Extension: {len(self.new_tokens):,} new tokens>"


@dataclass(frozen=True, repr=False)
class Trimming(_Result):
    """What a trim removed. docs/reference/reports.md describes each field."""

    num_tokens_before: int
    num_tokens_after: int
    num_parameters_before: int
    num_parameters_after: int
    megabytes_before: float
    megabytes_after: float
    growth: float
    growth_curve: tuple[tuple[int, float], ...]
    fingerprint: str
    old_ids: tuple[int, ...]

    def metrics(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if isinstance(value, int | float)}

    def __repr__(self) -> str:
        return f"<Trimming: {self.num_tokens_after:,} of {self.num_tokens_before:,} tokens kept>"

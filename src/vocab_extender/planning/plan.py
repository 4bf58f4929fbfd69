"""The plan: all that will change in a tokenizer and its model, as plain data. And the file that holds it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, count
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, cast

from .._utils.exclusions import Exclusions, characters_in, to_record, without_hashes
from ..errors import VocabExtenderError
from ..options import TokenOptions, changes_clean_text, declared, resolve_options
from ..report.private import without_private_text
from ..results import Extension, NewToken, Printable, Report, Skipped, from_plain, write_text
from ..tokenizer.components import as_json
from ..tokenizer.family import VocabularyEdit
from ..tokenizer.record import Round, Trim, check_version, first_ids, inserted_ids, moved_round, shifted_ids, tokens_of
from ..tokenizer.view import TokenizerView

FORMAT, VERSION = "vocab-extender plan", 2
HOLDS_EXCLUDED = "It holds excluded text."
Result = TypeVar("Result", Extension, "PlanData")


@dataclass(frozen=True)
class RowPlan:
    """The model's part of a plan. It is worked out when the plan meets a model, so the file does not hold it."""

    rounds: tuple[Round, ...]
    """The tokenizer's record, once the plan is applied."""
    size: int
    """The ids that must have rows."""
    start: frozenset[int]
    """The ids whose rows start anew, from their tokens' pieces. Every other row stays as it is."""
    num_kept: int = 0
    """The tokens that the model has no record of, and whose rows stay because they may be trained."""
    multiple: int | None = None
    end_id: int | None = None
    added_ids: frozenset[int] = frozenset()
    late_ids: frozenset[int] = frozenset()
    """The added tokens that the tokenizer was not loaded with."""
    replaced_from: int | None = None
    """From this id on, the rows are those of tokens that the tokenizer gives up."""
    freed: range = range(0)
    """The ids of those tokens that no other token takes."""
    num_dropped: int = 0
    """How many rows each matrix loses. Without `old_ids`, they are its last."""
    old_ids: tuple[int, ...] = ()
    """If ids are renumbered, the old row that each new one continues."""
    trim: Trim | None = None
    untrained: frozenset[int] = frozenset()
    """The old ids that the data uses and the model never learned. Their rows train as new ones do."""
    empty: frozenset[int] = frozenset()
    """Those of them whose rows start again, in each matrix in which they are zeros."""
    stop_id: int | None = None
    """The end of turn that the model is taught, at which `generate` must stop."""

    @property
    def untrained_markers(self) -> frozenset[int]:
        return self.untrained & self.added_ids

    @property
    def tokens(self) -> list[NewToken]:
        return tokens_of(self.rounds)

    @property
    def first_ids(self) -> list[int]:
        return first_ids(self.rounds, self.size)

    @property
    def inserted(self) -> list[int]:
        """The ids whose rows go among the model's old ones."""
        return [index for index in inserted_ids(self.rounds) if index in self.start]


@dataclass(frozen=True)
class Replacement:
    """A whole vocabulary in place of the tokenizer's: a checkpoint's, or what a trim keeps."""

    tokenizer_json: str
    rounds: tuple[Round, ...]
    height: int | None
    """The rows of its matrices, if it says."""
    old_ids: tuple[int, ...] = ()
    """In a trim, the old id that each new one continues."""
    trim: Trim | None = None


@dataclass(frozen=True, repr=False)
class PlanData(Printable):
    """The public `Plan` adds `apply` to this, and describes the public fields."""

    new_tokens: tuple[NewToken, ...]
    skipped: tuple[Skipped, ...] = field(compare=False)
    before: Report = field(compare=False)
    after: Report = field(compare=False)
    options: TokenOptions = field(compare=False)
    old_size: int
    old_digest: str
    """With `old_size`, this identifies the tokenizer that the plan is for."""
    edit: VocabularyEdit = field(default_factory=VocabularyEdit)
    compressed: Mapping[str, int] = field(default_factory=dict)
    compression_curve: tuple[tuple[int, float], ...] = ()
    excluded: tuple[str, ...] = ()
    """What a file may say of all that is excluded, now or earlier: lost characters, and whether there is more."""
    excluded_texts: tuple[str, ...] = field(default=(), compare=False, metadata={"saved": False})
    """Every spelling of the excluded texts that are known in this call."""
    num_held_back: int = 0
    decisions: tuple[str, ...] = ()
    exact_decoding: bool = False
    """Whether `decode` is to stop removing the spaces before punctuation."""
    restarted: tuple[str, ...] = field(default=(), metadata={"saved": False})
    end_of_turn: str = field(default="", metadata={"saved": False})
    """The end-of-turn token that the data teaches. It goes in the tokenizer's record: an adapter saves no config."""
    optional: VocabularyEdit = field(default_factory=VocabularyEdit, compare=False, metadata={"saved": False})
    """The tokens and merges of `edit` that only shorten the text, and that a fit may take back."""
    only_for_optional: tuple[str, ...] = field(default=(), compare=False, metadata={"saved": False})
    """WordPiece's characters that no text needs unless one of those tokens stands before it."""
    taken_back: tuple[str, ...] = field(default=(), metadata={"saved": False})
    rows: RowPlan | None = field(default=None, metadata={"saved": False})
    replacement: Replacement | None = field(default=None, metadata={"saved": False})

    @property
    def changes_tokenizer(self) -> bool:
        return bool(self.edit or self.replacement)

    @property
    def changes_clean_text(self) -> bool:
        return changes_clean_text(self.options) or self.replacement is not None

    @property
    def decoding_drops_spaces(self) -> bool:
        """Whether the audit found that `decode` removes spaces that the text has."""
        return any(finding.code == "decoding" for finding in self.before.findings)

    def preview(self, view: TokenizerView) -> TokenizerView:
        """The tokenizer as it will be."""
        return view.preview_json(self.replacement.tokenizer_json) if self.replacement else view.extended(self.edit)

    def edit_without(self, texts: Sequence[str], view: TokenizerView) -> VocabularyEdit:
        """The edit without these optional tokens. `texts` must include every token that is built from one of them."""
        edit, gone = self.edit, set(texts)
        unwanted = set[tuple[str, str]]()
        if gone.issuperset(self.optional.tokens):
            gone.update(self.only_for_optional)
            unwanted.update(self.optional.merges)  # Some lead to an old token.
        stays = [text not in gone for text in edit.tokens]
        prefix = view.family.prefix
        merges = (m for m in edit.merges if gone.isdisjoint([*m, m[0] + m[1].removeprefix(prefix)]))
        return replace(
            edit,
            tokens=tuple(compress(edit.tokens, stays)),
            scores=tuple(compress(edit.scores, stays)),
            reused_ids=tuple(compress(edit.reused_ids, stays)),
            merges=tuple(merge for merge in merges if merge not in unwanted),
        )

    def without(self, texts: Sequence[str], view: TokenizerView) -> "PlanData":
        """The plan after a fit took these tokens back. Its `after` is no longer true."""
        edit = self.edit_without(texts, view)
        ids = edit.reused_ids or count(self.new_tokens[0].id)
        by_text = {token.text: token for token in self.new_tokens}
        tokens = tuple(replace(by_text[text], id=index) for text, index in zip(edit.tokens, ids, strict=False))
        curve = self.compression_curve if len(texts) < len(self.optional.tokens) else ()
        plan = replace(self, new_tokens=tokens, edit=edit, taken_back=tuple(texts), compression_curve=curve)
        return (
            plan
            if edit or self.decoding_drops_spaces or self.options["keep_whitespace"]
            else replace(plan, exact_decoding=False)
        )

    def rounds_after(self, view: TokenizerView) -> tuple[Round, ...]:
        if self.replacement:
            return self.replacement.rounds
        if not self.edit:
            return view.rounds
        earlier = view.rounds
        if self.edit.inserted_ids:
            new_ids = shifted_ids(view.size, self.edit.inserted_ids)
            earlier = tuple(moved_round(entry, new_ids) for entry in earlier)
        return (*earlier, self.as_round(view))

    def as_round(self, view: TokenizerView) -> Round:
        edit = self.edit
        return Round(
            self.new_tokens,
            self.compressed,
            pipeline={name: as_json(name, view.steps[name]) for name, _ in edit.pipeline},
            replaced=tuple(str(view.backend.id_to_token(index)) for index in edit.reused_ids),
            revived=edit.revived,
            inserted=bool(edit.inserted_ids),
            taken_back=self.taken_back,
        )

    def shareable(self, result: Result) -> Result:
        """This plan or its extension, without the user's text. The only words left are tokens, or were asked for."""
        excluded = Exclusions({*self.excluded_texts, *characters_in(self.excluded)})
        refused = {item.text for item in self.skipped if item.reason == HOLDS_EXCLUDED}  # In another case, say.
        named = [*self.options["tokens"], *self.options["special_tokens"], f"compress={self.options['compress']}"]
        words = {token.surface for token in result.new_tokens} | {text.strip() for text in named}
        uses = {token.surface: token.count for token in reversed(result.new_tokens)}

        def may_show(text: str) -> bool:
            return (len(text) == 1 or text.strip() in words) and text not in excluded and text not in refused

        def shown_count(text: str, count: int) -> int:
            if not may_show(text) or (len(text) > 1 and count < self.options["min_word_count"]):
                return 0
            return min(count, uses.get(text, 0)) if text in excluded.in_words else count

        def cleaned(report: Report) -> Report:
            return without_private_text(report, shown_count, excluded)

        changes: dict[str, Any] = {"before": cleaned(result.before), "after": cleaned(result.after)}
        if isinstance(result, Extension):
            changes["evals"] = {name: tuple(map(cleaned, pair)) for name, pair in result.evals.items()}
            changes["restarted"] = tuple(text for text in result.restarted if text not in excluded)
        else:
            options: dict[str, Any] = dict(self.options) | {"exclude": ()}
            for name in "tokens", "special_tokens":
                # A description is in the plan as the pieces of its token.
                options[name] = [text for text in options[name] if text not in excluded and text not in refused]
            changes["options"] = token_options(options)
        return replace(result, skipped=tuple(item for item in result.skipped if may_show(item.text)), **changes)


def stop_ids(settings: object) -> list[int]:
    """The ids at which a config or a generation config ends a text."""
    ids = getattr(settings, "eos_token_id", None)
    if isinstance(ids, list | tuple):
        return list(ids)
    return [] if ids is None else [ids]


def token_options(options: Mapping[str, Any]) -> TokenOptions:
    values: Mapping[str, Any] = resolve_options(options)
    return cast("TokenOptions", {name: values[name] for name in declared(TokenOptions)})


def write_plan(plan: PlanData, path: str | PathLike[str]) -> None:
    content = plan.shareable(plan).to_dict()
    saved = {"format": FORMAT, "format_version": VERSION, "checksum": _checksum(content), "plan": content}
    write_text(Path(path), json.dumps(saved, ensure_ascii=False, indent=1, default=int) + "\n")


def read_plan(path: str | PathLike[str]) -> PlanData:
    again = "Save the plan again. To leave a token out, propose with exclude= rather than edit the file."
    try:
        saved = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise VocabExtenderError(f"Cannot read the plan {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise VocabExtenderError(f"The plan {path} is damaged: it is not valid JSON ({error}). {again}") from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT or type(saved.get("format_version")) is not int:
        raise VocabExtenderError(f"{path} is not a plan. Pass a file that Plan.save or --save-plan wrote.")
    check_version(f"The plan {path}", saved["format_version"], VERSION)
    if saved.get("checksum") != _checksum(content := saved.get("plan", {})):
        raise VocabExtenderError(f"The plan {path} is damaged: it was changed after it was saved. {again}")
    plan = from_plain(PlanData, content)
    texts = tuple(plan.options["exclude"])  # The first plan files spell them out.
    excluded = to_record(texts, without_hashes(plan.excluded))
    return replace(plan, options=token_options(plan.options), excluded=excluded, excluded_texts=texts)


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=int).encode()).hexdigest()[:16]

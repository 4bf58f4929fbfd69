"""Building the extended vocabulary on a copy, and checking it there."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain

from ..auditing.counts import ColumnCounts, Counts
from ..auditing.scan import Team, scan
from ..characters import REPLACEMENT
from ..config import Options
from ..corpus.split import Split
from ..errors import VocabExtenderError
from ..record import Round, read_record
from ..report.results import NewToken, Skipped
from ..tokenizer.family import Editor
from ..tokenizer.view import TokenizerView
from .compress import add_compressing
from .learning_sample import sample_texts
from .repair import add_characters, add_words, beyond_repair
from .requested import add_requested, add_stranded
from .stand_ins import new_tokens


@dataclass(frozen=True)
class Plan:
    """`new` previews the extended tokenizer, and `rounds` is its whole record. Nothing has changed yet."""

    old: TokenizerView
    new: TokenizerView
    before: Counts
    after: Counts
    tokens: tuple[NewToken, ...]
    skipped: tuple[Skipped, ...]
    rounds: tuple[Round, ...]

    @property
    def changes_tokenizer(self) -> bool:
        return self.new is not self.old


def recorded_rounds(view: TokenizerView) -> tuple[Round, ...]:
    if view.wrapper is None:
        return ()
    rounds = read_record(view.wrapper.init_kwargs)
    # `train_new_from_iterator` hands the record on to a vocabulary that it does not describe.
    holds = all(view.backend.token_to_id(token.text) == token.id for entry in rounds for token in entry.tokens)
    return rounds if holds else ()


def unchanged(view: TokenizerView, before: Counts, skipped: Sequence[Skipped] = ()) -> Plan:
    return Plan(view, view, before, before, (), tuple(skipped), recorded_rounds(view))


def make_plan(source: Split, view: TokenizerView, before: Counts, options: Options, team: Team) -> Plan:
    counts = before.total()
    if not _mendable(counts) and not options.changes_clean_text:
        return unchanged(view, before, list(beyond_repair(view, counts)))
    rounds = recorded_rounds(view)
    editor = view.family.edit(view.added_ids)
    add_characters(view, editor, _mendable(counts))
    extra, skipped = add_words(view, editor, counts, options)
    repair = set(editor.new)
    requested, refused = add_requested(view, editor, options.tokens)
    extra += requested
    skipped += refused

    def preview() -> TokenizerView:
        return TokenizerView(view.tokenizer, editor.build(), extra) if editor.changed or extra else view

    sample = cache(lambda: sample_texts(source, before))  # It reads the data again, so only when needed.
    compressed = {}
    if options.compress or len(editor.new) > len(repair):
        texts, share = sample()
        if len(editor.new) > len(repair):
            _count_uses(preview(), editor, set(editor.new) - repair, texts, share)
        digest = hashlib.sha256("\0".join(sorted(texts)).encode()).hexdigest()[:16]
        budget = options.compress - max((entry.compressed.get(digest, 0) for entry in rounds), default=0)
        if budget > 0:
            size = len(editor.new)
            add_compressing(preview(), editor, texts, budget, share)
            compressed[digest] = options.compress
            if (learned := len(editor.new) - size) < budget:
                reason = f"The text yields only {learned:,} tokens that would shorten it, so no more were added."
                skipped.append(Skipped(f"compress={options.compress}", reason))
                warnings.warn(f"compress={options.compress}: {reason}", stacklevel=2)
        if view.family.max_word_length is not None and any(editor.new[t].parts for t in set(editor.new) - repair):
            add_stranded(view, editor)
    if not editor.changed and not extra:
        return unchanged(view, before, [*skipped, *beyond_repair(view, counts)])

    # A new piece can move WordPiece's greedy match onto a character that has no piece there.
    while True:
        new = preview()
        repaired = None if options.changes_clean_text else before
        after = scan(source, list(before.columns), new, options, team, repaired)
        remaining, size = after.total(), len(editor.new)
        add_characters(view, editor, _mendable(remaining), every_form=True)
        if len(editor.new) == size:
            break
    if not options.changes_clean_text:
        _check_clean_text(view, new, before)
    tokens = new_tokens(view, editor, lambda: sample()[0])
    skipped += beyond_repair(new, remaining)
    return Plan(view, new, before, after, tokens, tuple(skipped), (*rounds, Round(tokens, compressed)))


def _mendable(counts: ColumnCounts) -> dict[str, int]:
    return {character: count for character, count in counts.lost.items() if character != REPLACEMENT}


def _count_uses(view: TokenizerView, editor: Editor, tokens: set[str], texts: Sequence[str], share: float) -> None:
    uses = Counter(chain.from_iterable(e.ids for e in view.encode(view.encoder, texts, ids_only=True)))
    ids = editor.vocab()
    for token in tokens:
        editor.new[token].count = round(uses[ids[token]] / share)


def _check_clean_text(old: TokenizerView, new: TokenizerView, before: Counts) -> None:
    """The editors are built to leave text without loss alone. This checks it on the sampled examples."""
    excerpts = before.sample.first(300)
    texts = [excerpt.text for excerpt in excerpts]
    encodings = (view.encode(view.encoder, texts, ids_only=True) for view in (old, new))
    for excerpt, was, now in zip(excerpts, *encodings, strict=True):
        if was.ids != now.ids and not any(map(old.family.find_loss, old.words(excerpt.text))):
            raise VocabExtenderError(
                f"Extending this tokenizer would change the ids of row {excerpt.example}, which has no loss. "
                "Try max_words=0, and please report the tokenizer and the row."
            )

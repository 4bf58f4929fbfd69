"""Choosing the new tokens, and checking them on a preview of the tokenizer."""

import hashlib
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain

from ..auditing.build_report import report_of
from ..auditing.counts import Counts
from ..auditing.scan import scan
from ..config import PLAN_OPTIONS, Options
from ..corpus.corpus import Corpus
from ..errors import VocabExtenderError, warn
from ..garbage import without_collecting
from ..ranks import Ranks
from ..report.results import Skipped
from ..tokenizer.components import from_json, steps_of
from ..tokenizer.family import RESERVED, Added, Editor, VocabularyEdit
from ..tokenizer.view import TokenizerView
from .compress import add_compressing
from .exclusions import Exclusions
from .learning_sample import sample_texts
from .pipeline import add_marks, marks_in, pipeline_for
from .plan import Plan
from .repair import add_characters, add_words, beyond_repair, mendable
from .requested import add_requested, add_stranded, still_split
from .special import add_special
from .stand_ins import new_tokens


def empty_plan(view: TokenizerView, counts: Counts, options: Options, skipped: Sequence[Skipped] = ()) -> Plan:
    report = report_of(counts, view)
    chosen_with = Options(**{name: getattr(options, name) for name in PLAN_OPTIONS})
    return Plan(
        (), tuple(skipped), report, report, chosen_with, view.size, view.digest(view.size), VocabularyEdit(), {}
    )


@without_collecting()
def make_plan(corpus: Corpus | None, view: TokenizerView, before: Counts, options: Options, ranks: Ranks) -> Plan:
    lost, excluded = before.total(), Exclusions(view, options.exclude)
    as_a_word = "It is excluded as a word. Its characters can still get tokens."
    skipped = [Skipped(text, as_a_word if len(text) > 1 else "It is excluded.") for text in options.exclude]
    if not mendable(lost, excluded) and not options.changes_clean_text:
        return empty_plan(view, before, options, [*skipped, *beyond_repair(view, lost, excluded)])
    editor = view.family.editor(view.added_ids)
    wanted = [text for text in options.tokens if text not in options.exclude and text not in options.special_tokens]
    marks = marks_in([*lost.seen, *wanted], excluded) if options.keep_marks else []
    editor.pipeline = pipeline_for(view, marks, [text for text in wanted if text not in excluded])
    cut, keeps_marks = view.cutting_like(editor.edit()), "normalizer" in dict(editor.pipeline)
    if keeps_marks:  # They now reach the vocabulary, which loses them like any other character.
        lost = scan(corpus, cut, options, ranks).total()
    add_characters(cut, editor, mendable(lost, excluded))
    if keeps_marks:
        add_marks(cut, editor, marks)
    skipped += [] if view.is_mirror else add_words(cut, editor, lost, options, excluded)
    repair = set(editor.new)
    skipped += add_requested(cut, editor, wanted, excluded)
    skipped += add_special(cut, editor, options.special_tokens)

    sample = cache(lambda: sample_texts(corpus, before))  # It reads the data again, so only when needed.
    if requested := set(editor.new) - repair:
        _count_uses(view.extended(editor.edit()), editor, requested, *sample())
    compressed: dict[str, int] = {}
    curve: tuple[tuple[int, float], ...] = ()
    if options.compress:
        texts, share = sample()
        digest = hashlib.sha256("\0".join(sorted(texts)).encode()).hexdigest()[:16]
        if (budget := options.compress - max((r.compressed.get(digest, 0) for r in view.rounds), default=0)) > 0:
            size = len(editor.new)
            curve = add_compressing(view, editor, texts, budget, share, excluded)
            compressed[digest] = options.compress
            if (learned := len(editor.new) - size) < budget:
                reason = f"The text yields only {learned:,} tokens that would shorten it, so no more were added."
                skipped.append(Skipped(f"compress={options.compress}", reason))
                warn(f"compress={options.compress}: {reason}")
    if view.family.greedy and any(
        editor.new[token].parts for token in set(editor.new) - repair - set(options.special_tokens)
    ):
        add_stranded(cut, editor, excluded)
    if not editor.edit():
        return empty_plan(view, before, options, [*skipped, *beyond_repair(view, lost, excluded)])

    # A new piece can move WordPiece's greedy match onto a character that has no piece there.
    edit = VocabularyEdit()
    while edit != editor.edit():
        new = view.extended(edit := editor.edit())
        after = scan_again(corpus, new, before, options, ranks)
        add_characters(cut, editor, mendable(after.total(), excluded), every_form=True)
    if not options.changes_clean_text:
        _check_clean_text(view, new, before)
    if "<|notimestamps|>" in view.added_ids:
        raise VocabExtenderError(
            "Whisper decodes every id above its vocabulary as a timestamp, so new tokens would be read as "
            "times. Its byte-level tokenizer loses nothing: train it without tokens= or compress=."
        )
    skipped += still_split(new, [text for text in wanted if all(text != item.text for item in skipped)])
    plan = empty_plan(view, before, options, [*skipped, *beyond_repair(new, after.total(), excluded)])
    tokens = tuple(replace(t, surface=new.surface(t.text)) for t in new_tokens(view, editor, lambda: sample()[0]))
    return replace(
        plan, new_tokens=tokens, after=report_of(after, new), edit=edit, compressed=compressed, compression_curve=curve
    )


def scan_again(corpus: Corpus | None, new: TokenizerView, before: Counts, options: Options, ranks: Ranks) -> Counts:
    """The counts with the new tokens. A repair leaves text without loss alone, so that need not be read."""
    return scan(corpus, new, options, ranks, None if options.changes_clean_text else before)


def leaving_free(plan: Plan, ids: Container[int]) -> Plan:
    """The plan with its tokens moved past `ids`. Ids can have no gaps, so special tokens hold those places."""
    if not any(token.id in ids for token in plan.new_tokens):
        return plan
    texts, scores, added = list(plan.edit.tokens), list(plan.edit.scores), list(plan.edit.added)
    first, tokens = plan.new_tokens[0].id, []
    index = first
    for token in plan.new_tokens:
        while index in ids:
            added.append(Added(f"{RESERVED}{index}|>", special=True))
            texts.insert(index - first, added[-1].text)
            scores[index - first : index - first] = [min(scores)] if scores else []
            index += 1
        tokens.append(replace(token, id=index))
        index += 1
    edit = replace(plan.edit, tokens=tuple(texts), scores=tuple(scores), added=tuple(added))
    return replace(plan, new_tokens=tuple(tokens), edit=edit)


def still_to_do(plan: Plan, view: TokenizerView) -> Plan:
    """A plan that was made earlier, or an empty one if the tokenizer has it already."""
    edit = plan.edit
    has_it = (
        all((view.backend.token_to_id(token.text) or 0) >= token.id for token in plan.new_tokens)
        and all((added.text, added.special) in {(t.content, t.special) for t in view.added} for added in edit.added)
        and all(steps_of(from_json(name, state)) == getattr(view, f"{name}_steps") for name, state in edit.pipeline)
        and (not edit.merges or set(edit.merges) <= set(map(tuple, view.family.spec["merges"])))
    )
    if (view.digest(plan.old_size) != plan.old_digest and not (has_it and edit.pipeline)) or (
        view.size != plan.old_size and not has_it
    ):
        cause = (
            f"That one had {plan.old_size:,} tokens, and this one has {view.size:,}"
            if view.size != plan.old_size
            else "This one has as many tokens, but they or its normalizer or pre-tokenizer differ"
        )
        raise VocabExtenderError(
            f"The plan was made for another tokenizer. {cause}. Load the tokenizer as you did for the plan, with any "
            "tokens that you had added, or make a new plan."
        )
    if not has_it:
        return plan
    return replace(
        plan,
        new_tokens=(),
        compression_curve=(),
        before=plan.after,
        edit=VocabularyEdit(),
        options=replace(plan.options, tokens=(), compress=0, special_tokens=(), keep_marks=False),
    )


def _count_uses(view: TokenizerView, editor: Editor, tokens: set[str], texts: Sequence[str], share: float) -> None:
    uses = Counter(chain.from_iterable(e.ids for e in view.encode(view.encoder, texts, ids_only=True)))
    ids = editor.vocab()
    for token in tokens:
        editor.new[token].count = round(uses[ids[token]] / share)


def _check_clean_text(old: TokenizerView, new: TokenizerView, before: Counts) -> None:
    """The editors are built to leave text without loss alone. This checks it on the sampled examples."""
    texts = before.sample.first(300)
    encodings = (view.encode(view.encoder, texts, ids_only=True) for view in (old, new))
    for text, was, now in zip(texts, *encodings, strict=True):
        if was.ids != now.ids and not any(map(old.family.find_loss, old.words(text))):
            raise VocabExtenderError(
                f"Extending this tokenizer would change the ids of row {text[:40]!r}, which has no loss. "
                "Try max_words=0, and please report the tokenizer and the row."
            )

"""Choosing the new tokens, and checking them on a preview of the tokenizer."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import chain

from ..auditing.build_report import report_of, subject_of
from ..auditing.counts import Counts
from ..auditing.scan import scan
from ..corpus.corpus import Corpus
from ..errors import VocabExtenderError, warn
from ..exclusions import Exclusions, fingerprint_of
from ..garbage import without_collecting
from ..options import Options, changes_clean_text
from ..plan import PlanData, token_options
from ..ranks import ONE_PROCESS, Ranks
from ..report.results import Skipped
from ..tokenizer.family import Editor, VocabularyEdit
from ..tokenizer.view import TokenizerView
from .common import Commonness
from .compress import add_compressing
from .learning_sample import Sample, learning_sample
from .pipeline import add_marks, marks_in, pipeline_for
from .repair import add_characters, add_words, beyond_repair, mendable
from .requested import add_requested, add_stranded, still_split
from .special import add_special
from .stand_ins import new_tokens

CHECKED_EXAMPLES = 300


def empty_plan(counts: Counts, corpus: Corpus | None, view: TokenizerView, options: Options) -> PlanData:
    report = report_of(counts, view)
    excluded = tuple(sorted({*view.excluded, *_fingerprints(view, options)}))
    subject, digest = subject_of(view, corpus and corpus.split.dataset), view.digest(view.size)
    return PlanData(
        (), (), report, report, token_options(options), view.size, digest, excluded=excluded, subject=subject
    )


@without_collecting()
def choose(
    counts: Counts, corpus: Corpus | None, view: TokenizerView, options: Options, ranks: Ranks = ONE_PROCESS
) -> PlanData:
    """The plan for a corpus whose scan gave `counts`: repair, then what was asked for, then what shortens the text."""
    plan, lost = empty_plan(counts, corpus, view, options), counts.total()
    excluded = Exclusions(plan.excluded)
    as_a_word = "It is excluded as a word. Its characters can still get tokens."
    skipped = [Skipped(text, as_a_word if len(text) > 1 else "It is excluded.") for text in options["exclude"]]
    if not mendable(lost, excluded) and not changes_clean_text(options):
        return replace(plan, skipped=(*skipped, *beyond_repair(view, lost, excluded, options)))
    sample = cache(lambda: learning_sample(corpus, plan.before))  # It reads the data again, so only when needed.

    # To name a token overrides an earlier call's exclusion, but not this one's.
    excluded_now = Exclusions(_fingerprints(view, options))
    named = [text for text in options["tokens"] if text not in {*options["exclude"], *options["special_tokens"]}]
    marks = marks_in([*lost.seen, *named], excluded) if options["keep_marks"] else []
    editor = view.family.editor(view.added_ids)
    editor.pipeline = pipeline_for(
        view, marks, "".join([*lost.seen, *named]), [text for text in named if text not in excluded_now]
    )
    cutting = view.cutting_like(editor.edit())
    keeps_marks = "normalizer" in dict(editor.pipeline)
    if keeps_marks:  # They now reach the vocabulary, which loses them like any other character.
        lost = scan(corpus, cutting, options, ranks).total()
    add_characters(cutting, editor, mendable(lost, excluded))
    if keeps_marks:
        add_marks(cutting, editor, marks)
    commonness = Commonness(corpus, cutting, options["min_word_count"], excluded)
    if not view.is_mirror:
        skipped += add_words(cutting, editor, lost, options, commonness)
    repair = set(editor.new)

    skipped += add_requested(cutting, editor, named, excluded_now)
    skipped += add_special(cutting, editor, list(options["special_tokens"]), excluded_now)
    if requested := set(editor.new) - repair:
        _count_uses(view.extended(editor.edit()), editor, requested, sample())
    if options["compress"]:
        plan = _with_compression(plan, view, editor, sample(), commonness)
    longer_pieces = set(editor.new) - repair - set(options["special_tokens"])
    if view.family.greedy and any(editor.new[token].parts for token in longer_pieces):
        add_stranded(cutting, editor, excluded)

    # A new piece can move WordPiece's greedy match onto a character that has no piece there.
    edit, new, after = VocabularyEdit(), view, counts
    while edit != editor.edit():
        edit = editor.edit()
        new = view.extended(edit)
        after = scan(corpus, new, options, ranks, None if plan.changes_clean_text else counts)
        add_characters(cutting, editor, mendable(after.total(), excluded), every_form=True)
    skipped += plan.skipped
    if edit:
        _check(view, new, [] if plan.changes_clean_text else counts.sample.first(CHECKED_EXAMPLES))
        skipped += still_split(new, [text for text in named if all(text != item.text for item in skipped)])
        tokens = new_tokens(view, editor, lambda: sample().texts)
        tokens = tuple(replace(token, surface=new.surface(token.text)) for token in tokens)
        plan = replace(plan, new_tokens=tokens, edit=edit, after=report_of(after, new))
    skipped += beyond_repair(new, after.total(), excluded, options)
    return replace(plan, skipped=tuple(skipped), num_held_back=commonness.num_held_back)


def _fingerprints(view: TokenizerView, options: Options) -> set[str]:
    """Those of the excluded texts, as they are written and as the normalizer leaves them."""
    texts = set(options["exclude"])
    # Where `é` is only a spelling of the known `e`, it must not rule out every token with an `e`.
    changed = [text for text in texts if len(text) > 1 or any(map(view.family.find_loss, view.words(text)))]
    texts.update(view.normalize(text).strip(f" {view.space_marker}") for text in changed)
    return set(map(fingerprint_of, texts - {""}))


def _with_compression(
    plan: PlanData, view: TokenizerView, editor: Editor, sample: Sample, commonness: Commonness
) -> PlanData:
    """Spend what is left of the budget, after any earlier extension that learned from this same text."""
    wanted = plan.options["compress"]
    digest = hashlib.sha256("\0".join(sorted(sample.texts)).encode()).hexdigest()[:16]
    budget = wanted - max((entry.compressed.get(digest, 0) for entry in view.rounds), default=0)
    if budget <= 0:
        return plan
    size = len(editor.new)
    curve = add_compressing(view, editor, sample, budget, commonness)
    plan = replace(plan, compressed={digest: wanted}, compression_curve=curve)
    if (learned := len(editor.new) - size) < budget:
        reason = (
            f"The text yields only {learned:,} tokens that would shorten it and that {commonness.min_examples:,} "
            "distinct examples hold, so no more were added."
        )
        warn(f"compress={wanted}: {reason}")
        return replace(plan, skipped=(Skipped(f"compress={wanted}", reason),))
    return plan


def _count_uses(view: TokenizerView, editor: Editor, tokens: set[str], sample: Sample) -> None:
    uses = Counter(chain.from_iterable(e.ids for e in view.encode(view.encoder, sample.texts, ids_only=True)))
    ids = editor.vocab()
    for token in tokens:
        editor.new[token].count = round(uses[ids[token]] / sample.share)


def _check(old: TokenizerView, new: TokenizerView, texts: Sequence[str]) -> None:
    """The editors are built to leave text without loss alone. This checks it on `texts`."""
    if "<|notimestamps|>" in old.added_ids:
        raise VocabExtenderError(
            "Whisper decodes every id above its vocabulary as a timestamp, so new tokens would be read as "
            "times. Its byte-level tokenizer loses nothing: train it without tokens= or compress=."
        )
    encodings = (view.encode(view.encoder, texts, ids_only=True) for view in (old, new))
    for text, was, now in zip(texts, *encodings, strict=True):
        if was.ids != now.ids and not any(map(old.family.find_loss, old.words(text))):
            raise VocabExtenderError(
                f"Extending this tokenizer would change the ids of row {text[:40]!r}, which has no loss. "
                "Try max_words=0, and please report the tokenizer and the row."
            )

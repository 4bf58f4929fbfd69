"""Choosing the new tokens, and checking them on a preview of the tokenizer."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain

from .._utils.exclusions import Exclusions, characters_in
from .._utils.garbage import without_collecting
from .._utils.messages import message
from ..auditing.build_report import report_of, subject_of
from ..auditing.counts import Counts
from ..auditing.erasure import erases_layout
from ..auditing.scan import scan
from ..data.corpus import Corpus
from ..errors import VocabExtenderError, warn
from ..options import Options, changes_clean_text, descriptions_in
from ..results import NewToken, Skipped
from ..tokenizer.family import Editor, VocabularyEdit
from ..tokenizer.view import TokenizerView
from .byte_fallback import add_bytes, rarest_lost
from .commonness import Commonness
from .compress import add_compressing
from .context import Context
from .defaults import PHRASES_ARE_CUT, cutting_long_words, needs_exact_decoding, resolve_defaults, should_cut_long_words
from .descriptions import starts_of
from .excluded import ONLY_CHARACTERS, exclusions_to_record, lacks_excluded_words, spellings_of, unexcluded_counts
from .learning_sample import LearningSample, learning_sample
from .markers import add_markers, add_special, is_marker
from .marks import add_marks, add_spellings, marks_in, respelt_with_marks
from .named_words import add_missing_continuations, add_requested, still_split
from .plan import PlanData, token_options
from .python_tokenizers import add_characters_of, inside_word_warning
from .repair import add_characters, add_words, repairable, revive_old_tokens, still_lost
from .runtimes import runtime_warnings
from .start_pieces import new_tokens
from .step_changes import changed_parts, pipeline_for
from .whitespace import add_whitespace

CHECKED_EXAMPLES = 300


def empty_plan(counts: Counts, corpus: Corpus | None, view: TokenizerView, options: Options) -> PlanData:
    report = report_of(counts, view)
    return PlanData(
        new_tokens=(),
        skipped=(),
        before=report,
        after=report,
        options=token_options(options),
        old_size=view.size,
        old_digest=view.digest(view.size),
        excluded=exclusions_to_record(options, view, view),
        excluded_texts=spellings_of([*options["exclude"], *characters_in(view.excluded)], view),
        subject=subject_of(view, corpus and corpus.split.dataset),
    )


@without_collecting()
def choose(context: Context) -> PlanData:
    """The plan: repair, then what was asked for, then what shortens the text.

    Of the model, only the kind counts: whether it writes text, and how its tokenizer will be loaded.
    """
    view, counts = context.view, context.counts
    plan = empty_plan(counts, context.corpus, view, context.options)
    lost = counts.total()
    options, decisions = resolve_defaults(context.options, plan.before, "".join(lost.seen), view, context.model)
    plan = replace(plan, options=token_options(options), decisions=decisions)
    excluded = Exclusions(plan.excluded_texts)
    as_a_word = "It is excluded as a word. Its characters can still get tokens."
    skipped = [Skipped(text, as_a_word if len(text) > 1 else "It is excluded.") for text in options["exclude"]]
    after, new = counts, view
    if repairable(lost, excluded) or lost.long_phrases or changes_clean_text(options) or options["byte_fallback"]:
        plan, after, new = _with_tokens(plan, context, options)
    skipped += [*plan.skipped, *still_lost(new, after.total(), excluded, options)]
    if options["keep_whitespace"] or (not view.rounds and (plan.edit or plan.decoding_drops_spaces)):
        plan = _with_exact_decoding(plan, view)
    return replace(plan, skipped=tuple(skipped), excluded=exclusions_to_record(options, view, new))


def _with_tokens(plan: PlanData, context: Context, options: Options) -> tuple[PlanData, Counts, TokenizerView]:
    """The plan with its tokens, the corpus's counts after it, and its preview. `options` has its defaults resolved."""
    view, model, corpus, counts, ranks = context.view, context.model, context.corpus, context.counts, context.ranks
    lost, excluded = counts.total(), Exclusions(plan.excluded_texts)
    skipped, decisions = [], list(plan.decisions)
    sample = cache(lambda: learning_sample(corpus, plan.before))  # It reads the data again, so only when needed.
    # To name a token overrides an earlier call's exclusion, but not this one's.
    excluded_now = Exclusions(spellings_of(options["exclude"], view))
    not_plain = {*options["exclude"], *options["special_tokens"]}
    named = [text for text in options["tokens"] if text not in not_plain]
    markers = [text for text in named if is_marker(text)]
    named = [text for text in named if not is_marker(text)]

    # Change the steps first, since they decide what the vocabulary is given.
    seen = "".join([*lost.seen, *named])
    marks = marks_in(seen, excluded) if options["keep_marks"] else []
    pipeline = pipeline_for(view, options, marks, seen, [text for text in named if text not in excluded_now])
    if (lost.long_phrases and options["byte_fallback"]) or should_cut_long_words(view, lost, model):
        pipeline = cutting_long_words(view, pipeline)
        # What those phrases lose shows only once they are cut.
        only_cut = VocabularyEdit(pipeline=changed_parts(view, cutting_long_words(view, view.steps)))
        lost = scan(corpus, view.preview_steps(only_cut), options, ranks, counts, title="Reading long phrases").total()
    editor = view.family.editor(view.added_ids)
    editor.pipeline = changed_parts(view, pipeline)
    revive_old_tokens(view, editor, repairable(lost, excluded), excluded)
    with_steps = view.preview_steps(editor.edit())
    if editor.revived:
        lost = scan(corpus, with_steps, options, ranks, counts, title="Reading what is still lost").total()

    # Repair what is lost: characters, marks, white space, and then words.
    characters = unexcluded_counts(lost.lost, with_steps, sample, excluded)
    in_bytes: set[str] = set()
    if options["byte_fallback"] and not view.byte_level:
        in_bytes = rarest_lost(characters, options["min_word_count"])
    add_characters(with_steps, editor, {c: characters[c] for c in repairable(lost, excluded) if c not in in_bytes})
    commonness = Commonness(corpus, with_steps, options["min_word_count"], excluded)
    learns_words = not lacks_excluded_words(view, options)
    keeps_more_marks = not all(map(view.normalize, marks))
    if not learns_words and corpus and (repairable(lost, excluded) or keeps_more_marks):
        decisions.append(ONLY_CHARACTERS)
    if keeps_more_marks:
        add_marks(view, with_steps, editor, marks, excluded)
    if keeps_more_marks and learns_words:
        add_spellings(view, editor, sample(), commonness)
        lost = respelt_with_marks(
            lost, view, lambda: scan(corpus, with_steps, options, ranks, title="Reading the marks").total()
        )
    if options["keep_whitespace"]:
        if erases_layout(view):
            add_whitespace(with_steps, editor, sample(), options["min_word_count"], excluded)
        if with_steps.symbols:
            with_steps = view.preview_steps(editor.edit())
    if learns_words and view.can_hold_words:
        skipped += add_words(with_steps, editor, lost, options, commonness)
    special = list(options["special_tokens"])
    if view.is_mirror and view.family.unk_token is None:
        skipped += add_characters_of(with_steps, editor, [*named, *markers, *special], excluded_now)
        left_out = {item.text for item in skipped}
        named, markers, special = ([t for t in texts if t not in left_out] for texts in (named, markers, special))
    repair = set(editor.new)

    # Add what the user asked for: named tokens, tokens that shorten the text, and bytes.
    skipped += add_requested(with_steps, editor, named, excluded_now)
    skipped += add_markers(with_steps, editor, markers, excluded_now)
    skipped += add_special(with_steps, editor, special, excluded_now)
    if (requested := set(editor.new) - repair) and corpus:
        _count_uses(view.extended(editor.edit()), editor, requested, sample())
    needed = editor.edit()
    if options["compress"]:
        plan = _with_compression(plan, view, editor, sample(), commonness)
    compressing = slice(len(needed.tokens), len(editor.new))
    longer_pieces = set(editor.new) - repair - {token.text for token in editor.added}
    longer_pieces = {token for token in longer_pieces if editor.new[token].parts}
    if view.family.greedy and longer_pieces:
        add_missing_continuations(with_steps, editor, excluded)
    continuations = slice(compressing.stop, len(editor.new) if longer_pieces.isdisjoint(requested) else 0)
    if options["byte_fallback"] and not view.lossless:
        editor.pipeline = changed_parts(view, add_bytes(with_steps, editor, pipeline))

    # Scan again until nothing more is needed. A new piece can move WordPiece's greedy match onto a character that has
    # no piece there, and kept marks can take a phrase over its limit.
    edit, new, after = VocabularyEdit(), view, counts
    while edit != editor.edit():
        edit = editor.edit()
        new = view.extended(edit)
        repaired = None if plan.changes_clean_text else counts
        after = scan(corpus, new, options, ranks, repaired, title="Checking the result")
        add_characters(with_steps, editor, repairable(after.total(), excluded), every_form=True)
        if should_cut_long_words(view, after.total(), model):
            editor.pipeline = changed_parts(view, cutting_long_words(view, pipeline))
    skipped += plan.skipped
    if new.cuts_long_words and not view.cuts_long_words:
        decisions.append(PHRASES_ARE_CUT)
    if edit:
        decisions += [*runtime_warnings(view, new), *_revived_sentence(edit), *inside_word_warning(view, edit)]
        _check_clean_text(view, new, [] if plan.changes_clean_text else counts.sample.first(CHECKED_EXAMPLES))
        left_out = {item.text for item in skipped}
        skipped += still_split(new, [text for text in named if text not in left_out])
        descriptions = descriptions_in(options)
        described = [text for text in edit.revived if descriptions.get(text)]
        skipped += [Skipped(text, "It keeps its old embedding, so its description is not used.") for text in described]
        starts = starts_of(view, editor, descriptions)
        spelt = zip(new_tokens(view, editor, starts, lambda: sample().texts), edit.tokens, strict=True)
        tokens = tuple(replace(token, text=text, surface=new.surface(text)) for token, text in spelt)
        tokens = tuple(_without_low_count(token, options["min_word_count"]) for token in tokens)
        old_merges = set(needed.merges)
        optional = VocabularyEdit(edit.tokens[compressing], merges=tuple(m for m in edit.merges if m not in old_merges))
        plan = replace(plan, optional=optional, only_for_optional=edit.tokens[continuations])
        plan = replace(plan, new_tokens=tokens, edit=edit, after=report_of(after, new))
    plan = replace(plan, skipped=tuple(skipped), decisions=tuple(decisions), num_held_back=commonness.num_held_back)
    return plan, after, new


def _revived_sentence(edit: VocabularyEdit) -> Iterator[str]:
    if edit.revived:
        text = "Text now reaches {count:,} old token{s}, such as {first!r}. Each keeps its id and its embedding."
        count = len(edit.revived)
        yield message(text, count=count, s="s" if count > 1 else "", first=edit.revived[0])


def _with_exact_decoding(plan: PlanData, view: TokenizerView) -> PlanData:
    if not needs_exact_decoding(view):
        return plan
    findings = tuple(finding for finding in plan.after.findings if finding.code != "decoding")
    return replace(plan, exact_decoding=True, after=replace(plan.after, findings=findings))


def _without_low_count(token: NewToken, least: int) -> NewToken:
    """Counts are saved, and a low one would point out the rare words among the tokens."""
    return replace(token, count=0) if 0 < token.count < least and len(token.surface or "") > 1 else token


def _with_compression(
    plan: PlanData, view: TokenizerView, editor: Editor, sample: LearningSample, commonness: Commonness
) -> PlanData:
    """Spend what is left of the budget, after any earlier extension that learned from this same text."""
    wanted = plan.options["compress"]
    # A digest would confirm a guess at the text, so the record has only its size. Earlier releases wrote a digest.
    texts = sample.texts
    size_of_text = f"{len(texts)}:{sum(text.count(' ') for text in texts)}:{sum(map(len, texts))}"
    names = size_of_text, hashlib.sha256("\0".join(sorted(texts)).encode()).hexdigest()[:16]
    budget = wanted - max((entry.compressed.get(name, 0) for entry in view.rounds for name in names), default=0)
    if budget <= 0:
        reason = "An earlier extension learned that many tokens from a text of this very size. Raise it to learn more."
        return replace(plan, skipped=(Skipped(message(f"compress={wanted}"), reason),))
    size = len(editor.new)
    editor.taken_back = {text for entry in view.rounds if size_of_text in entry.compressed for text in entry.taken_back}
    curve = add_compressing(view, editor, sample, budget, commonness)
    for token, draft in list(editor.new.items())[size:]:
        if len(view.surface(token) or "") > 1:  # That many examples hold its text, though longer tokens may take some.
            draft.count = max(draft.count, commonness.min_examples)
    plan = replace(plan, compressed={size_of_text: wanted}, compression_curve=curve)
    if (learned := len(editor.new) - size) < budget:
        reason = (
            f"The text yields only {learned:,} tokens that would shorten it and that {commonness.min_examples:,} "
            "distinct examples hold, so no more were added."
        )
        warn(message(f"compress={wanted}: {reason}"))
        return replace(plan, skipped=(Skipped(message(f"compress={wanted}"), reason),))
    return plan


def _count_uses(view: TokenizerView, editor: Editor, tokens: set[str], sample: LearningSample) -> None:
    uses = Counter(chain.from_iterable(e.ids for e in view.encode(view.encoder, sample.texts, ids_only=True)))
    ids = editor.vocab()
    for token in tokens:
        editor.new[token].count = round(uses[ids[token]] / sample.share)


def _check_clean_text(old: TokenizerView, new: TokenizerView, texts: Sequence[str]) -> None:
    """The editors are built to leave text without loss alone. This checks it on `texts`."""
    encodings = (view.encode(view.encoder, texts, ids_only=True) for view in (old, new))
    for text, was, now in zip(texts, *encodings, strict=True):
        if was.ids != now.ids and not any(map(old.family.find_loss, old.words(text))):
            problem = (
                "Extending this tokenizer would change the ids of row {row!r}, which has no loss. Try max_words=0, and "
                "please report the tokenizer and the row."
            )
            raise VocabExtenderError(message(problem, row=text[:40]))

"""The changes to a tokenizer's steps that the text calls for without any option, and the sentences that say so."""

from __future__ import annotations

from .._utils.characters import marks_of
from .._utils.messages import message
from ..auditing.counts import ColumnCounts
from ..auditing.erasure import LEAST_MARKED_SHARE, NEEDS_LAYOUT, NEEDS_MARKS, erases_layout, writes_text
from ..auditing.findings import has_phrases_to_cut
from ..options import AnyModel, Options
from ..results import Report
from ..tokenizer.components import Pipeline
from ..tokenizer.edit import ReloadMismatchError, tokenizer_edit
from ..tokenizer.family import VocabularyEdit
from ..tokenizer.record import Round
from ..tokenizer.view import TokenizerView
from ..tokenizer.wordpiece import cutting_step
from .step_changes import changed_parts, pipeline_for

PHRASES_ARE_CUT = "A phrase that is too long for WordPiece is cut into parts, and no longer becomes one UNK."
MARKS_ERASED = "Accents and vowel signs are still erased, {why}. keep_marks=True asks for them."
LAYOUT_ERASED = "White space is still erased, {why}. keep_whitespace=True asks for it."
KEEP_NOTHING: Options = {"keep_marks": False, "keep_whitespace": False}


def resolve_defaults(
    options: Options, report: Report, seen: str, view: TokenizerView, model: AnyModel | None
) -> tuple[Options, tuple[str, ...]]:
    """Decide `keep_marks` and `keep_whitespace` where they are None, and say why. `seen` has the text's characters."""
    findings, sentences = {finding.code: finding.message for finding in report.findings}, []
    marks = sorted(set(marks_of(seen)))
    if options["keep_marks"] is None:
        obstacle = "since too few words that differ hold one"
        if NEEDS_MARKS in findings:
            obstacle = _obstacle(view, model, options | KEEP_NOTHING, marks, seen)
        elif report.estimates.get("marked_share", 0) < LEAST_MARKED_SHARE:
            obstacle = "since few words of the text hold one"
        options = options | {"keep_marks": not obstacle}
        if not obstacle:
            text = "Accents and vowel signs are kept. {why} keep_marks=False erases them."
            sentences.append(message(text, why=findings[NEEDS_MARKS]))
        elif NEEDS_MARKS in findings or (not view.is_mirror and not all(map(view.normalize, marks))):
            sentences.append(message(MARKS_ERASED, why=obstacle))
    if options["keep_whitespace"] is None:
        obstacle = "since the text is prose"
        if NEEDS_LAYOUT in findings and writes_text(view):
            obstacle = _obstacle(view, model, options | {"keep_whitespace": True}, [], seen)
        elif NEEDS_LAYOUT in findings:
            obstacle = "since this model only reads text"
        options = options | {"keep_whitespace": not obstacle}
        if not obstacle:
            text = "White space is kept. {why} keep_whitespace=False erases it."
            sentences.append(message(text, why=findings[NEEDS_LAYOUT]))
        elif ("\n" in seen or "\t" in seen or NEEDS_LAYOUT in findings) and erases_layout(view):
            sentences.append(message(LAYOUT_ERASED, why=obstacle))
    return options, tuple(sentences)


def _obstacle(view: TokenizerView, model: AnyModel | None, options: Options, marks: list[str], seen: str) -> str:
    """Why a default must leave this tokenizer's normalizer alone, if it must."""
    if view.rounds:
        return "since the tokenizer was extended before, and a model may be trained on its ids"
    if view.has_python:
        return "since the tokenizer runs Python code"
    pipeline = pipeline_for(view, options, marks, seen, [])
    if pipeline["normalizer"] == view.steps["normalizer"]:
        return "since this kind of tokenizer cannot give them back exactly"
    if not survives_saving(view, pipeline, model):
        return "since transformers would undo the change when it loads this model's tokenizer"
    return ""


def cutting_long_words(view: TokenizerView, pipeline: Pipeline) -> Pipeline:
    return pipeline | {"pre_tokenizer": [*pipeline["pre_tokenizer"], cutting_step(view.family.max_word_length)]}


def should_cut_long_words(view: TokenizerView, counts: ColumnCounts, model: AnyModel | None) -> bool:
    """Whether to cut the words over WordPiece's limit: only if `counts` has such words in a script without spaces.

    Elsewhere they are keys and blobs. One UNK serves those better than pieces that push real text past `max_length`.
    """
    return has_phrases_to_cut(view, counts) and survives_saving(view, cutting_long_words(view, view.steps), model)


def survives_saving(view: TokenizerView, pipeline: Pipeline, model: AnyModel | None) -> bool:
    """Whether the tokenizer with these steps would load again as it was saved."""
    edit = VocabularyEdit(pipeline=changed_parts(view, pipeline))
    rounds = (Round((), {}, dict(edit.pipeline)),)
    config = None if model is None else model.config
    try:
        tokenizer_edit(view, view.preview_steps(edit), rounds, (), config)
    except ReloadMismatchError:
        return False
    return True


def needs_exact_decoding(view: TokenizerView) -> bool:
    """Whether `decode` drops the space in `find . -name`, though the ids have it."""
    if view.is_mirror or not getattr(view.wrapper, "clean_up_tokenization_spaces", False):
        return False
    return view.words("a .") != view.words("a.")

"""Markers, such as a chat tag, a placeholder or a code for a sound. Each has one id, wherever it stands."""

from collections.abc import Iterator, Sequence

import regex

from .._utils.characters import BRACKETED
from .._utils.exclusions import Exclusions
from ..results import Skipped
from ..tokenizer.family import Added, Editor
from ..tokenizer.unigram import UnigramEditor
from ..tokenizer.view import TokenizerView
from .plan import HOLDS_EXCLUDED

IS_SINGLE = "It is a single token already."
NOT_DECODED = "A byte-level vocabulary would read its letters as bytes, so it would not decode. Spell it in ASCII."
_ORDINARY = regex.compile(r"[\p{L}\p{M}\p{N}\s'’.,-]+|.", regex.DOTALL)


def is_marker(name: str) -> bool:
    return BRACKETED.fullmatch(name.strip(" ")) is not None


def add_markers(view: TokenizerView, editor: Editor, names: Sequence[str], excluded: Exclusions) -> list[Skipped]:
    """Add the markers that were named in `tokens`. They are not special, so `decode` keeps them."""
    texts, skipped = [name.strip(" ") for name in names], []
    for name, text, words in zip(names, texts, _pre_tokens(view, editor, texts), strict=True):
        is_whole = words == [text]
        if text in excluded or (excluded and view.normalize(text) in excluded):
            skipped.append(Skipped(name, HOLDS_EXCLUDED))
        elif text in view.added_ids or words == [] or (is_whole and editor.reaches(text)):
            skipped.append(Skipped(name, IS_SINGLE))
        elif not view.decodes(text):
            skipped.append(Skipped(name, NOT_DECODED))
        elif is_whole and isinstance(editor, UnigramEditor) and text not in editor.old:
            editor.add_user_defined(text)  # T5 drops the spaces beside an added token, and keeps those beside a piece.
            editor.set_name(text, name)
        else:
            editor.add_added_token(Added(text), name)
    return skipped


def add_special(view: TokenizerView, editor: Editor, names: Sequence[str], excluded: Exclusions) -> list[Skipped]:
    special, skipped = {token.content for token in view.added if token.special}, []
    for text in names:
        if not text.strip():
            reason = "It is empty."
        elif text in excluded:
            reason = HOLDS_EXCLUDED
        elif text in special:
            reason = "It is a special token already."
        elif _ORDINARY.fullmatch(text) or (text in editor and text not in view.added_ids and not is_marker(text)):
            reason = "It would be cut out of ordinary text too, and change its ids. Put it in brackets, as in <word>."
        elif not view.decodes(text):
            reason = NOT_DECODED
        else:
            editor.add_added_token(Added(text, special=True), name=text)
            continue
        skipped.append(Skipped(text, reason))
    return skipped


def _pre_tokens(view: TokenizerView, editor: Editor, texts: Sequence[str]) -> Iterator[list[str] | None]:
    """What the vocabulary gets of each text, or None if that cannot matter. There may be 100,000 texts."""
    matters = editor.chooses_best_split or any(t.normalized and not t.special for t in view.added)
    matters &= not view.is_mirror
    found = view.pre_tokens(text for text in texts if matters or text in editor.old)
    for text in texts:
        if matters or text in editor.old:
            yield [word.removeprefix(view.space_marker) for word in next(found)]
        else:
            yield None

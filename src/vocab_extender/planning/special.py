"""Markers, such as a chat tag or a language code, that are cut out of the text before anything else sees it."""

from collections.abc import Sequence

import regex

from ..exclusions import Exclusions
from ..plan import HOLDS_EXCLUDED
from ..report.results import Skipped
from ..tokenizer.family import Added, Editor
from ..tokenizer.view import TokenizerView

_ORDINARY = regex.compile(r"[\p{L}\p{M}\p{N}\s'’.,-]+|.", regex.DOTALL)
BRACKETED = regex.compile(r"<.+>|\[.+\]")
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")


def add_special(view: TokenizerView, editor: Editor, tokens: Sequence[str], excluded: Exclusions) -> list[Skipped]:
    special, skipped = {token.content for token in view.added if token.special}, []
    for text in tokens:
        if not text.strip():
            reason = "It is empty."
        elif text in excluded:
            reason = HOLDS_EXCLUDED
        elif text in special:
            reason = "It is a special token already."
        elif _ORDINARY.fullmatch(text) or (
            text in editor and text not in view.added_ids and not BRACKETED.fullmatch(text)
        ):
            reason = "It would be cut out of ordinary text too, and change its ids. Put it in brackets, as in <word>."
        elif view.byte_level and view.backend.decoder.decode([text]) != text:
            reason = (
                "A byte-level vocabulary would read its letters as bytes, so it would not decode. Spell it in ASCII."
            )
        else:
            words = view.words(" ".join(_WORD.findall(text)) or text)
            parts = [part for word in words for part in editor.split(word)]
            editor.add(text, 0, [part for part in parts if part in editor.old and part != view.space_marker])
            editor.added.append(Added(text, special=True))
            continue
        skipped.append(Skipped(text, reason))
    return skipped

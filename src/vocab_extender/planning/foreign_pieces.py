"""Another tokenizer's pieces, or its file, among the named tokens. No text would ever reach such tokens."""

import os
from collections.abc import Mapping

import regex

from .._utils.messages import message
from ..errors import VocabExtenderError
from ..options import USE_COMPRESS
from ..tokenizer.view import TokenizerView

# `Ġ` is also a letter of Maltese, where only these others can follow it.
_PIECE = regex.compile(r"▁+[^▁\s]+|##\w+|\S+</w>|Ġ(?!(?i:[aeiouàèìòùbdgħjlmnrw]))\S+")
_FILE = regex.compile(r".*\.(model|vocab|tiktoken)|(.*[/\\])?(tokenizer\.json|vocab\.(json|txt)|merges\.txt)")


def check_no_foreign_pieces(view: TokenizerView, descriptions: Mapping[str, str | None]) -> None:
    """A name with a description is surely meant as it is spelt."""
    for name in (name for name, description in descriptions.items() if not description):
        if _PIECE.fullmatch(name) or (name.startswith("Ġ") and len(name) > 1 and view.family.has(name)):
            what = "a piece of a tokenizer's vocabulary, with its mark for the start or the rest of a word"
        elif _FILE.fullmatch(name) and (len(descriptions) == 1 or os.path.isfile(name)):
            what = "a tokenizer's file"
        else:
            continue
        problem = (
            f"tokens= takes words as they stand in text, and {{name!r:.60}} looks like {what}. {USE_COMPRESS} If your "
            "text does hold it, name it with a description, as in {example}."
        )
        raise VocabExtenderError(message(problem, name=name, example='{"name": "what it means"}'))

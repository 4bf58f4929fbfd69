"""Where the row of a named token starts, if not from its spelling."""

from collections import Counter
from collections.abc import Collection, Mapping

import regex

from ..errors import VocabExtenderError
from ..tokenizer.family import Editor
from ..tokenizer.view import TokenizerView
from .markers import is_marker
from .start_pieces import Start

MIN_CODES = 100  # Words that differ only in a number. Fewer are names that mean something, such as IL-6 and IL-10.
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_NUMBER = regex.compile(r"[0-9]+")
_MEAN_ROW = Start([], "code")


def starts_of(view: TokenizerView, editor: Editor, descriptions: Mapping[str, str | None]) -> dict[str, Start]:
    """The start of each named token: its description, the mean row for a numbered code, or the words in a marker."""
    special = {token.text for token in editor.added if token.special}
    names = {token: draft.name for token, draft in editor.new.items() if draft.name}
    markers = {name for name in names.values() if name in special or is_marker(name)}
    codes = _codes_among(set(names.values()), markers)
    worded = [name for name in markers - codes if not descriptions[name]]
    words = _pieces(view, [" ".join(_WORD.findall(name)) for name in worded])
    starts = dict.fromkeys(codes, _MEAN_ROW)
    starts |= {name: Start(ids, "meaning") if ids else _MEAN_ROW for name, ids in zip(worded, words, strict=True)}
    starts |= described(view, descriptions)
    return {token: starts[name] for token, name in names.items() if name in starts}


def described(view: TokenizerView, descriptions: Mapping[str, str | None]) -> dict[str, Start]:
    """The start of each name that has a description. One that the tokenizer cannot read is an error."""
    given = {name: text for name, text in descriptions.items() if text}
    starts = {}
    texts = list(given.values())
    for (name, text), pieces, words in zip(given.items(), _pieces(view, texts), view.pre_tokens(texts), strict=True):
        own_id = view.backend.token_to_id(text)  # A token may be spelt as in the vocabulary, such as `Ġcat`.
        loses_text = not pieces or (not view.lossless and any(map(view.family.find_loss, words)))
        if own_id is not None and (len(pieces) != 1 or loses_text):
            pieces = [own_id]
        elif loses_text:
            raise VocabExtenderError(
                f"The tokenizer loses some of {text!r:.60}, which describes {name!r:.60}, so no row can start from "
                "it. Describe the token in words that the tokenizer has."
            )
        starts[name] = Start(pieces, "alias" if len(pieces) == 1 else "meaning")
    return starts


def _codes_among(names: Collection[str], markers: Collection[str]) -> set[str]:
    """The numbered codes. A model reads a row that starts from digits as a number, and is slow to unlearn that."""
    shapes = {name: shape for name in names if (shape := _NUMBER.sub("\0", name)) != name}
    counts = Counter(shapes.values())
    return {name for name, shape in shapes.items() if name in markers or counts[shape] >= MIN_CODES}


def _pieces(view: TokenizerView, texts: list[str]) -> list[list[int]]:
    """The ids of each text, without UNK and the bare space marker."""
    if not texts:
        return []
    useless = {view.encoder.token_to_id(token) for token in (view.family.unk_token, view.space_marker) if token}
    encodings = view.encode(view.encoder, texts, ids_only=True)
    return [[index for index in encoding.ids if index not in useless] for encoding in encodings]

"""Words and phrases that the user asked for by name."""

import unicodedata
from collections.abc import Sequence

from .._utils.characters import REPLACEMENT, RESHAPED, UNSPACED, WORD_EDGE
from .._utils.exclusions import Exclusions
from ..results import Skipped
from ..tokenizer.family import Added, Editor
from ..tokenizer.view import TokenizerView
from .markers import IS_SINGLE
from .plan import HOLDS_EXCLUDED
from .python_tokenizers import add_in_python
from .repair import add_characters, can_continue, is_unreachable

PLACES = {
    "at the start": ("", ""),
    "after a space": ("a ", " a"),
    "in brackets": ("a (", ")"),
    "after a hyphen": ("a-", ""),
}


def add_requested(view: TokenizerView, editor: Editor, tokens: Sequence[str], excluded: Exclusions) -> list[Skipped]:
    """Put each token in the vocabulary where it can hold it. The rest need added tokens, or are skipped."""
    skipped = []
    for given in tokens:
        text = given if given.isspace() else given.strip(" ")
        if text in excluded or view.readable("".join(view.words(text))) in excluded:
            skipped.append(Skipped(given, HOLDS_EXCLUDED))
        elif reason := _add(view, editor, text, given):
            skipped.append(Skipped(given, reason))
    return skipped


def still_split(view: TokenizerView, tokens: Sequence[str]) -> list[Skipped]:
    """The requested tokens that the extended tokenizer behind `view` splits in some place."""
    skipped = []
    for text in map(str.strip, tokens):
        if len(text) <= 1:
            continue
        encodings = list(view.encode(view.encoder, [before + text + after for before, after in PLACES.values()]))
        normal = view.normalize(text)
        wanted = {form.replace(" ", "") for form in (text, normal, view.readable("".join(view.words(text))))} - {""}
        found = ([(view.surface(token) or "").replace(" ", "") for token in encoding.tokens] for encoding in encodings)
        lacking = [place for place, pieces in zip(PLACES, found, strict=True) if wanted.isdisjoint(pieces)]
        if lacking:
            reason = f"It is still split {' and '.join(lacking)}, where an old token takes part of it."
            skipped.append(Skipped(text, reason))
    return skipped


def add_missing_continuations(view: TokenizerView, editor: Editor, excluded: Exclusions) -> None:
    """A longer piece can leave WordPiece's greedy match inside an old one, at a character with no `##` form."""
    prefix = view.family.prefix
    inner = set("".join(token.removeprefix(prefix)[1:] for token in editor.old if token not in view.added_ids))
    for character in sorted(inner):
        if prefix + character not in editor and character not in excluded and can_continue(view, character):
            editor.add(prefix + character, 0)


def _add(view: TokenizerView, editor: Editor, text: str, name: str) -> str:
    """Add one token, or return the reason why there is nothing to do."""
    if text in ("", " "):
        return "It is empty."
    (encoding,) = view.encode(view.splitter, [text])
    if text in view.added_ids or (len(encoding) == 1 and encoding.ids[0]):
        return IS_SINGLE
    if not view.can_hold_words:
        return add_in_python(view, editor, text, name)
    words = view.words(text)
    received = view.readable("".join(words))
    visible = received.strip(" ")
    is_control = all(c.isspace() or unicodedata.category(c) in ("Cc", "Cf") for c in text)
    is_erased = is_control and received.removeprefix(" ") not in (text, text.removeprefix(" "))
    is_flattened = RESHAPED.fullmatch(text) and visible != text
    if is_erased or is_flattened or (text == REPLACEMENT and not visible) or is_unreachable(view, editor, text):
        editor.add_added_token(Added(text), name)
        return ""
    if not visible and not is_control:
        return "The normalizer erases it. Use a tokenizer that keeps such marks."
    if view.family.max_word_length and max(map(len, words)) > view.family.max_word_length:
        return f"too_long: WordPiece refuses a word of over {view.family.max_word_length} characters."
    if len([word for word in encoding.tokens if view.readable(word).strip(" ")]) > 1:
        return _add_phrase(view, editor, text, name)
    if words[-1] in view.requested_words:
        return IS_SINGLE  # An earlier extension chose its forms, and its rows may be trained.

    is_new = False
    eager = UNSPACED.search(text) is not None or not text[0].isalnum() or len(text) > 4
    for word, initial in _forms(view, editor, text, words[-1]):
        if not all(part in editor for part in editor.split(word, initial=initial)):
            add_characters(view, editor, dict.fromkeys(visible, 0))
        parts = editor.split(word, initial=initial)
        token = editor.join(parts)
        if len(parts) > 1 and all(part in editor for part in parts):  # ChemBERTa has no token for a space.
            editor.add_word(parts, 0, eager=eager)
            if token in editor.old:
                editor.revived[token] = None
        editor.set_name(token, name)
        is_new |= token in editor.new or token in editor.revived  # The repair may have added it.
    return "" if is_new else IS_SINGLE


def _forms(view: TokenizerView, editor: Editor, text: str, word: str) -> list[tuple[str, bool]]:
    """The spellings that the word needs, each with whether it starts a pre-token."""
    bare = word if text.isspace() else word.removeprefix(view.spell(" "))
    anywhere = UNSPACED.search(text) is not None or len(view.readable(bare)) == 1
    if view.family.prefix:
        if anywhere and can_continue(view, view.readable(bare)[0]):
            return [(word, True), (bare, False)]
        return [(word, True)]
    if len(view.readable(bare)) == 1 or text.isspace() or (anywhere and editor.chooses_best_split):
        return [(bare, True)]
    after_space = view.words(f". {text}")[-1]
    spaced = [after_space] if after_space.endswith(bare) and len(after_space) <= len(bare) + 1 else []
    first = [bare] if anywhere or not text[0].isalnum() else []
    return [(form, True) for form in dict.fromkeys([*first, word, *spaced, bare])]  # The last follows a bracket.


def _add_phrase(view: TokenizerView, editor: Editor, text: str, name: str) -> str:
    """For text that the vocabulary never sees whole, as where the pre-tokenizer cuts it."""
    if not view.decodes(text):
        return "It spans several pre-tokens, and as an added token it would not decode. Ask for its parts."
    unspaced = UNSPACED.search(text) is not None
    # A token that matches after normalization decodes in that form, which for Han on BERT is padded with spaces.
    normal = text if unspaced else view.normalize(text)
    same_length = len(unicodedata.normalize("NFC", normal)) == len(unicodedata.normalize("NFC", text))
    normalized = not unspaced and normal.strip() == normal and same_length and not view.is_mirror
    content = normal if normalized else text
    if content in editor.new or content in view.added_ids or content in editor.revived:
        return IS_SINGLE
    whole_word = not (unspaced or view.is_mirror) and WORD_EDGE.search(content) is not None
    parts = [part for word in view.words(text) for part in editor.split(word)]
    editor.add_added_token(Added(content, normalized=normalized, single_word=whole_word), name, parts)
    return ""

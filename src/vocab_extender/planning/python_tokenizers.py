"""Named tokens for a tokenizer in Python that does not end in WordPiece."""

from collections.abc import Iterator, Sequence

from .._utils.characters import UNSPACED, WORD_EDGE
from .._utils.exclusions import Exclusions
from .._utils.messages import message
from ..results import Skipped
from ..tokenizer.family import Added, Editor, VocabularyEdit
from ..tokenizer.view import TokenizerView
from .markers import IS_SINGLE
from .repair import add_characters


def add_in_python(view: TokenizerView, editor: Editor, text: str, name: str) -> str:
    """Add one token, or return the reason why there is nothing to do."""
    parts = view.words(text)
    joined, known_parts = "".join(parts), [part for part in parts if part in editor.old]
    if len(text) == 1 and text not in editor.old:
        add_characters(view, editor, {text: 0})
        for form in view.family.forms(text):
            editor.set_name(form, name)
    elif len(text) == 1 or (len(parts) == 1 and parts[0] in editor.old):
        return IS_SINGLE
    elif joined.startswith("▁") and not UNSPACED.search(text) and view.storage.files_grow:
        editor.add(joined, 0, known_parts)  # Unlike an added token, a piece keeps the spaces around it.
        editor.set_name(joined, name)
    else:
        editor.add_added_token(Added(text), name, known_parts)
    return ""


def add_characters_of(view: TokenizerView, editor: Editor, names: Sequence[str], excluded: Exclusions) -> list[Skipped]:
    """VITS drops unknown characters before it looks for added tokens, and lowers the capitals that have no token."""
    skipped = []
    for name in (name for name in names if name not in excluded):
        if len(name) > 1 and any(c != c.lower() and c not in editor for c in name):
            skipped.append(Skipped(name, "Tokens for its capitals would change ordinary text. Name it in lower case."))
        else:
            add_characters(view, editor, {c: 0 for c in name if not c.isspace()})
    return skipped


def inside_word_warning(view: TokenizerView, edit: VocabularyEdit) -> Iterator[str]:
    """In Python, even an added token that is for whole words cuts a longer one, and can leave part of it UNK."""
    words = [t.text for t in edit.added if not t.special and WORD_EDGE.search(t.text) and not UNSPACED.search(t.text)]
    if view.is_mirror and words:
        yield message("This tokenizer also matches a name such as {word!r} inside longer words.", word=words[0])

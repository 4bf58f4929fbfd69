"""Tokens for what is lost: every character, then the frequent words."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import regex

from .._utils.characters import BRACKETED, REPLACEMENT, UNSPACED
from .._utils.exclusions import Exclusions
from .._utils.messages import message
from ..auditing.counts import ColumnCounts, by_count
from ..options import Options
from ..results import Skipped
from ..tokenizer.family import Added, Editor
from ..tokenizer.view import TokenizerView
from .commonness import Commonness

MAX_WORD_LENGTH = 50
_TRAILING_PUNCTUATION = regex.compile(r"(?<=\w)\p{P}+$")
_MARKER = regex.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_LEADING_PUNCTUATION = regex.compile(r"^ ?\p{P}+(?=\w)")


def repairable(counts: ColumnCounts, excluded: Exclusions) -> dict[str, int]:
    return {c: count for c, count in counts.lost.items() if c != REPLACEMENT and c not in excluded}


def add_characters(view: TokenizerView, editor: Editor, lost: Mapping[str, int], *, every_form: bool = False) -> None:
    """Give each character a piece, in the positions that the pre-tokenizer can put it in."""
    for character, count in by_count(lost).items():
        only_first = bool(view.family.prefix) and not every_form and not can_continue(view, character)
        for symbol in view.spell(character) if view.byte_level else character:
            for form in view.family.forms(symbol, only_first=only_first):
                editor.add(form, count, view.fallback_tokens(form))


def is_unreachable(view: TokenizerView, editor: Editor, text: str) -> bool:
    """Whether it is an old token that BPE cannot build, since a character of it has no token."""
    if view.family.matches_whole_pieces or text not in editor.old or text in view.added_ids or text in editor.revived:
        return False
    if view.surface(text) != text or all(any(map(view.family.has, view.family.forms(symbol))) for symbol in text):
        return False
    return any(map(view.family.find_loss, view.words(text)))


def revive_old_tokens(view: TokenizerView, editor: Editor, lost: Collection[str], excluded: Exclusions) -> None:
    """Let text reach the old tokens that hold a lost character, as ChemBERTa's `[C@H]` does.

    Tokens that the text lacks are included, or the saved vocabulary would reveal which ones the text holds.
    """
    characters = set(lost) - {" "}
    if view.family.matches_whole_pieces or not characters:
        return
    for token in sorted(editor.old, key=editor.old.__getitem__):
        if not characters.isdisjoint(token) and is_unreachable(view, editor, token) and token not in excluded:
            editor.add_added_token(Added(token))


def can_continue(view: TokenizerView, character: str) -> bool:
    """Whether the character can stand after the start of a pre-token."""
    if view.has_python or view.byte_level:
        return True
    return any(character in word[1:] for word in view.words(f"a{character} {character * 2} !{character}"))


class _Word(NamedTuple):
    """A lost word. It is not `whole` if the pre-tokenizer cuts it, as it may cut a segmenter's."""

    text: str
    uses: int
    parts: list[str]
    whole: bool


def add_words(
    view: TokenizerView, editor: Editor, counts: ColumnCounts, options: Options, commonness: Commonness
) -> list[Skipped]:
    """Make single tokens of the common lost words that save most."""
    words, named = [], {*options["tokens"], *options["special_tokens"]}
    for key, uses in sorted(_without_punctuation(view, counts).items()):
        text = key.strip(" ")
        if uses >= options["min_word_count"] and 0 < len(text) <= MAX_WORD_LENGTH and REPLACEMENT not in text:
            whole = not options["segmenter"] or len(view.words(text)) == 1
            parts = split_key(view, editor, key) if whole else list(text)
            if not named.isdisjoint(_MARKER.findall(text)) or any(map(BRACKETED.fullmatch, parts)):
                continue  # A marker has one id.
            if len(parts) > 1 and any(part not in editor.old for part in parts) and text not in commonness.excluded:
                words.append(_Word(text, uses, parts, whole))
    words.sort(key=lambda word: -word.uses * (len(word.parts) - 1))
    room = len(words) if options["max_words"] is None else options["max_words"]
    skipped = []
    for text, uses, parts, whole in commonness.keep_common(words, lambda word: word.text.encode(), room):
        if not whole and text not in editor and UNSPACED.search(text):
            editor.add(text, uses, [part for word in view.words(text) for part in editor.split(word)])
            editor.added.append(Added(text))
        elif options["byte_fallback"] and not all(part in editor for part in parts):
            continue  # One of its characters is spelt in bytes.
        elif whole and all(part in editor for part in parts) and editor.is_safe_to_join(parts):
            editor.add_word(parts, uses, eager=True)
        else:
            skipped.append(Skipped(text, "One token for it could change text that has no loss. It is spelt in pieces."))
            continue
        room -= 1
        if not room:
            break
    return skipped


def split_key(view: TokenizerView, editor: Editor, key: str) -> list[str]:
    """The tokens of a word as the counts spell it, where a leading space marks the start of a word."""
    family = view.family
    if view.space_marker or view.byte_level:
        return editor.split(view.spell(key), initial=key[0] == " " or not (family.prefix or family.suffix))
    return editor.split(key.removeprefix(" "), initial=key[0] == " ")


def still_lost(view: TokenizerView, counts: ColumnCounts, excluded: Exclusions, options: Options) -> Iterator[Skipped]:
    """What is still lost after extending."""
    named = set(options["exclude"])
    for character in by_count(counts.lost):
        if character == REPLACEMENT:
            reason = message("U+FFFD marks damaged text. Name it in tokens= to give it a token anyway.")
            yield Skipped(character, reason)
        elif character not in excluded:
            yield Skipped(character, "It is lost even with a piece of its own.")
        elif character not in named:
            yield Skipped(character, "It is excluded, in another spelling or by an earlier extension.")
    if counts.causes["too_long"]:
        limit = view.family.max_word_length
        for key in counts.words.by_count():
            if len(view.spell(key.strip(" "))) > limit or key.endswith("…"):
                yield Skipped(key.strip(" "), f"too_long: WordPiece refuses a word of over {limit} characters.")


def _without_punctuation(view: TokenizerView, counts: ColumnCounts) -> Counter[str]:
    """The lost words, with `word,` counted as `word`."""
    uses: Counter[str] = Counter()
    for key, count in counts.words.by_count().items():
        if not view.family.suffix:  # With one, `word` before a comma is spelt differently.
            key = _LEADING_PUNCTUATION.sub("", _TRAILING_PUNCTUATION.sub("", key))
        uses[key] += count
    return uses

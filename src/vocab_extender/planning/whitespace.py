"""Keeping line breaks, tabs and runs of spaces, in one of three forms.

With T5's steps, the character map turns breaks into symbols and runs of spaces are added tokens. Every runtime reads
that form. Where `▁` marks a word in another way, the pre-tokenizer learns to leave white space in. Elsewhere, as in
BERT, all of it becomes added tokens.
"""

from collections import Counter
from collections.abc import Container

from .._utils.exclusions import Exclusions
from ..auditing.erasure import erases_layout
from ..tokenizer.character_map import LITERALS, SYMBOLS, charsmap_of, precompiled, with_rules
from ..tokenizer.components import Pipeline, Step, normalizer_of, replacing, replacing_literal
from ..tokenizer.family import Added, Editor
from ..tokenizer.unigram import UnigramFamily
from ..tokenizer.view import TokenizerView
from .learning_sample import LearningSample, count_pre_tokens
from .phrases import decoder_for_markers, keeping_matches, metaspace_and_pattern

BREAKS = "\n\t\r\f"
USUAL_RUNS = 2, 4, 8  # Runs of this many spaces get a token even if the text lacks them.
RUNS = [" " * length for length in range(2, 33)]  # A character map holds at most 31 rules that begin alike.
DEEP_INDENTS = ["\n" + " " * length for length in range(33, 63)]
"""The longest run would leave one space of a run of 33, and T5 drops a single space beside an added token."""
RETURNS = "\r", " \r"
"""`tokenizers` looks `\\r\\n` up in the map as one character, and would lose the `\\n`. So these are added tokens."""
_ESCAPE = "\ufdd0"  # Unicode keeps these characters for a program's own use, and normalizers leave them alone.
_STAND_INS = {text: _ESCAPE + chr(0xFDD1 + index) for index, text in enumerate(_ESCAPE + BREAKS)}
# Spaces before the one that belongs to a word, spaces before no word, and breaks.
_BEFORE_WORDS = r"▁+(?=▁[^\s▁])|▁+(?![^\s▁])|[\n\t\r\f]|"
_AT_THE_START = r"(?<![\s\S])"


def keeping_whitespace(view: TokenizerView, pipeline: Pipeline, excluded: Container[str]) -> Pipeline:
    if not erases_layout(view):
        return pipeline
    if not (found := metaspace_and_pattern(pipeline["pre_tokenizer"])):
        return pipeline | {"decoder": _without_word_spaces(pipeline["decoder"])}
    # With T5's steps, a word after an added token always begins with a space: `{a` would come back as `{ a`.
    is_stock = pipeline["pre_tokenizer"][0]["type"] == "WhitespaceSplit" and all(t.special for t in view.added)
    if is_stock and isinstance(view.family, UnigramFamily) and (charsmap := charsmap_of(pipeline["normalizer"])):
        return _in_the_map(pipeline, charsmap, [text for text in "\n\t\f" if text not in excluded])
    return _in_the_pre_tokenizer(view, pipeline, *found)


def _in_the_map(pipeline: Pipeline, charsmap: bytes, breaks: list[str]) -> Pipeline:
    symbols = {text: SYMBOLS[text] for text in breaks}
    step = precompiled(with_rules(charsmap, symbols | LITERALS))
    normalizer = [step if old["type"] == "Precompiled" else old for old in pipeline["normalizer"]]
    # transformers.js does not read the map, so plain steps around it do the same.
    hiding = [replacing_literal(text, _STAND_INS[text]) for text in (_ESCAPE, *breaks)]
    hiding += [replacing_literal(symbol, literal) for symbol, literal in LITERALS.items()]
    showing = [replacing_literal(_STAND_INS[text], symbol) for text, symbol in (symbols | {_ESCAPE: _ESCAPE}).items()]
    decoder = [
        *(old for old in pipeline["decoder"] if old["type"] == "ByteFallback"),
        {"type": "Fuse"},
        replacing(f"(?:{_AT_THE_START}|(?<=[ \r]))▁", ""),  # The pre-tokenizer put these there.
        *(replacing_literal(symbol, text) for text, symbol in ({" ": "▁"} | symbols | LITERALS).items()),
    ]
    return pipeline | {"normalizer": hiding + normalizer + showing, "decoder": decoder}


def _in_the_pre_tokenizer(view: TokenizerView, pipeline: Pipeline, marking: Step, words: str) -> Pipeline:
    """The start of a text and of a line gets a `▁` that the decoder takes away again, so that words keep their ids."""
    normalizer = _hiding_breaks([step for step in pipeline["normalizer"] if not _squeezes_spaces(step)])
    normalizer.append(replacing(f"[^\\S{BREAKS} ]", " "))
    decoder = decoder_for_markers(pipeline["decoder"])
    # An added token that is cut out before the normalizer runs would hide the start of a line from it.
    if not any(token.content.isspace() and not token.normalized for token in view.added):
        normalizer.append(replacing(f"(?<=[{BREAKS}])(?=[^{BREAKS}])", " "))
        decoder.append(replacing(f"(?<=[{BREAKS}]) ", ""))
    return {
        # The next step adds no `▁` to a text that begins with a space. The one after it drops the `\v` again.
        "normalizer": [*normalizer, replacing(f"{_AT_THE_START} ", "\v ")],
        "pre_tokenizer": [
            marking | {"prepend_scheme": "first", "split": False},
            keeping_matches(_BEFORE_WORDS + words),
        ],
        "decoder": decoder,
    }


def add_whitespace(
    new: TokenizerView, editor: Editor, sample: LearningSample, min_count: int, excluded: Exclusions
) -> None:
    """Add tokens for breaks and runs of spaces. `new` has the steps of `keeping_whitespace`."""
    if new.symbols:
        for text in filter(new.symbols.__contains__, BREAKS):
            editor.add(new.spell(text), round(sum(part.count(text) for part in sample.texts) / sample.share))
    if erases_layout(new):
        for text in (*RETURNS, *RUNS, *DEEP_INDENTS) if new.symbols else (*BREAKS, *RUNS):
            if text not in new.added_ids and text not in excluded:
                editor.add(text, 0)
                editor.added.append(Added(text))
        return
    uses: Counter[str] = Counter(count_pre_tokens(new, sample.texts))
    for text in BREAKS:
        if text not in excluded:
            editor.add(text, round(uses[text] / sample.share))
    for run in map(new.spell, RUNS):
        if run not in editor and (len(run) in USUAL_RUNS or uses[run] >= min_count):
            editor.add_like(run, "▁", round(uses[run] / sample.share))
            editor.new[run].parts = ()  # Means of `▁` alone would all be the same row.


def _squeezes_spaces(step: Step) -> bool:
    return step["type"] in ("Strip", "Replace") and normalizer_of([step])("  a  a  ") != "  a  a  "


def _hiding_breaks(normalizer: list[Step]) -> list[Step]:
    """The same steps, with the breaks hidden from them."""
    if normalizer_of(normalizer)(f"a{BREAKS}a") == f"a{BREAKS}a":
        return normalizer
    hiding = [replacing_literal(text, stand_in) for text, stand_in in _STAND_INS.items()]
    showing = [replacing_literal(stand_in, text) for text, stand_in in reversed(_STAND_INS.items())]
    return hiding + normalizer + showing


def _without_word_spaces(decoder: list[Step]) -> list[Step]:
    """WordPiece's decoder puts a space before each token. Beside kept white space, that is one too many."""
    if not decoder or decoder[0]["type"] != "WordPiece":
        return decoder
    return [decoder[0], replacing(r"\A (?=\s)", ""), *decoder[1:], {"type": "Fuse"}, replacing(r"(?<=\s) (?=\S)", "")]

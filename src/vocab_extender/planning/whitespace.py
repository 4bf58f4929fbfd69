"""Keeping line breaks, tabs and runs of spaces.

Where `▁` marks a word, as in T5, the text then decodes exactly. The start of a text and of a line gets a `▁` that the
decoder takes away again, so that words keep their old ids wherever they stand. Elsewhere, as in BERT, the white space
becomes added tokens.
"""

from collections import Counter

from ..auditing.erasure import erases_layout
from ..exclusions import Exclusions
from ..tokenizer.components import PREFIX_SPACE, Pipeline, Step, normalizer_of, replacing
from ..tokenizer.family import Added, Editor
from ..tokenizer.view import TokenizerView
from .learning_sample import Sample, count_words
from .phrases import WORDS, cutting_out, decoder_for_markers, word_pattern

BREAKS = "\n\t\r\f"
USUAL_RUNS, LONGEST_RUN = (2, 4, 8), 32
_ESCAPE = "\ufdd0"  # Unicode keeps these characters for a program's own use, and normalizers leave them alone.
_STAND_INS = {text: _ESCAPE + chr(0xFDD1 + index) for index, text in enumerate(_ESCAPE + BREAKS)}
# Spaces before the one that belongs to a word, spaces before no word, other white space, and a word's own space.
_BEFORE_WORDS = r"[ ▁]+(?=[ ▁][^\s▁])|[ ▁]+(?![^\s▁])|[^\S ]| ?"


def keeping_whitespace(view: TokenizerView, pipeline: Pipeline) -> Pipeline:
    if not erases_layout(view):
        return pipeline
    if not _marks_words(pipeline):
        return pipeline | {"decoder": _without_word_spaces(pipeline["decoder"])}
    *cutting, marking = pipeline["pre_tokenizer"]
    normalizer = _sparing_breaks([step for step in pipeline["normalizer"] if not _squeezes_spaces(step)])
    decoder = decoder_for_markers(pipeline["decoder"])
    # An added token that is cut out before the normalizer runs would hide the start of a line from it.
    if not any(token.content.isspace() and not token.normalized for token in view.added):
        normalizer.append(replacing(f"(?<=[{BREAKS}])(?=[^{BREAKS}])", " "))
        decoder.append(replacing(f"(?<=[{BREAKS}]) ", ""))
    return {
        "normalizer": [*normalizer, replacing("(?<![\\s\\S]) ", "▁")],  # Or the next step would add no space there.
        "pre_tokenizer": [
            PREFIX_SPACE | {"prepend_scheme": "first"},
            cutting_out(_BEFORE_WORDS + (word_pattern(cutting[0]) if cutting else WORDS)),
            marking | {"prepend_scheme": "never", "split": False},
        ],
        "decoder": decoder,
    }


def add_whitespace(
    old: TokenizerView, new: TokenizerView, editor: Editor, sample: Sample, min_count: int, excluded: Exclusions
) -> None:
    """`new` has the steps of `keeping_whitespace`."""
    if not erases_layout(old):
        return
    uses: Counter[str] = Counter(count_words(new, sample.texts))
    if erases_layout(new):
        for text in *BREAKS, *(" " * length for length in range(2, LONGEST_RUN + 1)):
            if text not in new.added_ids and text not in excluded:
                editor.add(text, 0)
                editor.added.append(Added(text))
        return
    for text in BREAKS:
        if (uses[text] or text != "\f") and text not in excluded:
            editor.add(text, round(uses[text] / sample.share))
    for run in ("▁" * length for length in range(2, LONGEST_RUN + 1)):
        if run not in editor and (len(run) in USUAL_RUNS or uses[run] >= min_count):
            editor.add_like(run, "▁", round(uses[run] / sample.share))
            editor.new[run].parts = ()  # Means of `▁` alone would all be the same row.


def _marks_words(pipeline: Pipeline) -> bool:
    *cutting, last = pipeline["pre_tokenizer"] or [{}]
    is_plain = len(cutting) < 2 and all(map(word_pattern, cutting))
    return is_plain and last.get("replacement") == "▁" and last["prepend_scheme"] != "never"


def _squeezes_spaces(step: Step) -> bool:
    return step["type"] in ("Strip", "Replace") and normalizer_of([step])("  a  a  ") != "  a  a  "


def _sparing_breaks(normalizer: list[Step]) -> list[Step]:
    """The same steps, with the breaks hidden from them."""
    if normalizer_of(normalizer)(f"a{BREAKS}a") == f"a{BREAKS}a":
        return normalizer
    hiding = [_swapping(text, stand_in) for text, stand_in in _STAND_INS.items()]
    showing = [_swapping(stand_in, text) for text, stand_in in reversed(_STAND_INS.items())]
    return hiding + normalizer + showing


def _swapping(old: str, new: str) -> Step:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _without_word_spaces(decoder: list[Step]) -> list[Step]:
    """WordPiece's decoder puts a space before each token. Beside kept white space, that is one too many."""
    if not decoder or decoder[0]["type"] != "WordPiece":
        return decoder
    return [decoder[0], replacing(r"\A (?=\s)", ""), *decoder[1:], {"type": "Fuse"}, replacing(r"(?<=\s) (?=\S)", "")]

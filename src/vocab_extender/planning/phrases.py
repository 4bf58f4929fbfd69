"""T5 and XLM-R drop the space before an added token. So for them a phrase is a piece, with `▁` inside."""

from collections.abc import Sequence
from itertools import groupby, takewhile

import regex

from ..tokenizer.components import Pipeline, Step, normalizer_of, regex_of, replacing, replacing_literal, splitting
from ..tokenizer.view import TokenizerView

_WORDS = r"▁?(?:[^\s▁])+"
"""The end of our pre-tokenizer's pattern. Phrases go in after its bracket."""
_END, _END_BEFORE_MARKING = r"[^\s▁])+", r"\S)+"  # An earlier release cut first, which `tokenizers` 1.0 refuses.
_SPACES = "\t\n\v\f\r\xa0\u1680\u2003\u2028\u2029\u202f\u205f\u3000"
_FROM_MARKERS: list[Step] = [  # The stock decoder drops every `▁` in a text's first token, not just the one in front.
    replacing_literal("▁", " "),
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]


def metaspace_and_pattern(steps: list[Step]) -> tuple[Step, str] | None:
    """The step that marks words with `▁` and the pattern for those words, if the pre-tokenizer is stock or ours."""
    marking = [step for step in steps if step.get("replacement") == "▁" and step["prepend_scheme"] != "never"]
    if len(marking) != 1 or len(steps) > 2:
        return None
    if steps in (marking, [{"type": "WhitespaceSplit"}, *marking]):
        return marking[0], _WORDS
    if regex_of(steps[-1]).endswith(_END):
        return marking[0], regex_of(steps[-1])
    if regex_of(steps[0]).endswith(_END_BEFORE_MARKING):
        return marking[0], "▁?" + regex_of(steps[0]).removesuffix(_END_BEFORE_MARKING).replace(" ", "▁") + _END
    return None


def keeping_matches(pattern: str) -> Step:
    """The step that makes a pre-token of each match, and drops the text between them."""
    return splitting(pattern) | {"behavior": "Removed", "invert": True}


def decoder_for_markers(old: list[Step]) -> list[Step]:
    return [step for step in old if step["type"] == "ByteFallback"] + _FROM_MARKERS


def keeping_phrases(view: TokenizerView, pipeline: Pipeline, tokens: Sequence[str]) -> Pipeline:
    normalizer, steps, decoder = pipeline["normalizer"], pipeline["pre_tokenizer"], pipeline["decoder"]
    found = metaspace_and_pattern(steps)
    if not view.model_writes:  # Its ids are never decoded, and every class can load an added token.
        return pipeline
    if len(steps) < 2 or not (found or regex_of(steps[-2]).endswith(_END_BEFORE_MARKING)):
        return pipeline
    spanning = (text for text in tokens if text not in view.added_ids and len(view.words(text)) > 1)
    if not (phrases := {" ".join(view.normalize(text).split()) for text in spanning}):
        return pipeline
    if found is None:  # White space that an earlier release kept.
        return pipeline | {"pre_tokenizer": [*steps[:-2], _step_with_phrases(phrases, regex_of(steps[-2])), steps[-1]]}
    marking, pattern = found
    if steps[0] != marking and normalizer_of(normalizer)(_SPACES).strip(" ␤␉␌"):
        normalizer = [*normalizer, replacing(r"[^\S ]", " ")]  # Only a plain space becomes a `▁`.
    words = _step_with_phrases({phrase.replace(" ", "▁") for phrase in phrases}, pattern)
    return {
        "normalizer": normalizer,
        "pre_tokenizer": [marking | {"split": False}, words],
        "decoder": decoder if {"type": "Fuse"} in decoder else decoder_for_markers(decoder),
    }


def _step_with_phrases(phrases: set[str], pattern: str) -> Step:
    return keeping_matches(pattern.replace("(?:", rf"(?:(?<!\w){_any_of(sorted(phrases))}(?!\w)|", 1))


def _any_of(ordered: list[str]) -> str:
    """A pattern for the longest of these texts. Their shared starts are matched once, so that many stay fast."""
    ends = zip(ordered[0], ordered[-1], strict=False)
    shared = "".join(first for first, last in takewhile(lambda pair: pair[0] == pair[1], ends))
    literal = regex.sub(r"[[:punct:]]", r"\\\g<0>", shared, flags=regex.ASCII)
    if len(ordered) == 1:
        return literal
    rests = groupby((text[len(shared) :] for text in ordered), lambda rest: rest[:1])
    choices = [_any_of(list(group)) for _, group in rests]
    return f"{literal}(?:{'|'.join(reversed(choices))})"  # An empty choice sorts first, and must be tried last.

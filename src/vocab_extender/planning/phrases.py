"""T5 and XLM-R drop the space before an added token. So for them a phrase is a piece, with `▁` inside."""

from collections.abc import Sequence
from itertools import groupby, takewhile

import regex

from ..tokenizer.components import Pipeline, Step, splitting
from ..tokenizer.view import TokenizerView

WORDS = r"(?:\S)+"
"""The end of our pre-tokenizer's pattern. Phrases go in after its bracket."""
_FROM_MARKERS: list[Step] = [  # The stock decoder drops every `▁` in a text's first token, not just the one in front.
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]


def word_pattern(step: Step) -> str:
    """The pattern for the words that a pre-tokenizer's step cuts out, if it is stock or ours, and else nothing."""
    pattern = WORDS if step["type"] == "WhitespaceSplit" else step.get("pattern", {}).get("Regex", "")
    return pattern if pattern.endswith(WORDS.removeprefix("(?:")) else ""


def cutting_out(pattern: str) -> Step:
    return splitting(pattern) | {"behavior": "Removed", "invert": True}


def decoder_for_markers(old: list[Step]) -> list[Step]:
    return [step for step in old if step["type"] == "ByteFallback"] + _FROM_MARKERS


def keeping_phrases(view: TokenizerView, pipeline: Pipeline, tokens: Sequence[str]) -> Pipeline:
    steps, decoder = pipeline["pre_tokenizer"], pipeline["decoder"]
    if len(steps) < 2 or not (pattern := word_pattern(steps[-2])) or steps[-1].get("replacement") != "▁":
        return pipeline
    spanning = (text for text in tokens if text not in view.added_ids and len(view.words(text)) > 1)
    if not (phrases := sorted({" ".join(view.normalize(text).split()) for text in spanning})):
        return pipeline
    words = cutting_out(pattern.replace("(?:", rf"(?:(?<!\w){_any_of(phrases)}(?!\w)|", 1))
    return pipeline | {
        "pre_tokenizer": [*steps[:-2], words, steps[-1] | {"split": False}],
        "decoder": decoder if {"type": "Fuse"} in decoder else decoder_for_markers(decoder),
    }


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

"""What the sampled examples with loss show: where the loss is, and how many added characters repair them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import regex

from ..results import Example
from .plain_path import PlainPath
from .sample import Excerpt

NUM_EXAMPLES = 5
CONTEXT = 50
WIDTH = 160
CURVE_POINTS = 60


class LossyText(NamedTuple):
    excerpt: Excerpt
    characters: frozenset[str]
    repairable: bool


def lossy_texts(excerpts: Sequence[Excerpt], plain: PlainPath) -> list[LossyText]:
    found = []
    ordered = sorted(excerpts, key=lambda excerpt: excerpt.example)
    for excerpt, words in zip(ordered, plain.view.pre_tokens(item.text for item in ordered), strict=True):
        if losses := [loss for word in words if (loss := plain.loss_of(word))]:
            characters = frozenset(character for loss in losses for character in loss.characters)
            found.append(LossyText(excerpt, characters, all(loss.cause != "too_long" for loss in losses)))
    return found


def examples_of(texts: Sequence[LossyText], plain: PlainPath) -> tuple[Example, ...]:
    first_of_example = {(item.excerpt.example, item.excerpt.column): item.excerpt for item in reversed(texts)}
    return tuple(_example(excerpt, plain) for excerpt in list(first_of_example.values())[::-1][:NUM_EXAMPLES])


def repair_curve(
    groups: Sequence[tuple[Sequence[LossyText], int]], commonest_first: Sequence[str]
) -> tuple[tuple[int, int], ...]:
    """Pairs of characters added and examples made whole. Each group is a sample and the examples it stands for."""
    ranks = {character: rank for rank, character in enumerate(commonest_first, 1)}
    never = len(ranks) + 1
    gains: dict[int, float] = defaultdict(float)
    for texts, num_examples in groups:
        needs: dict[int, int] = defaultdict(int)
        for item in texts:
            need = max(ranks.get(c, never) for c in item.characters) if item.repairable else never
            needs[item.excerpt.example] = max(needs[item.excerpt.example], need)
        for need in needs.values():
            gains[need] += num_examples / len(needs)
    steps = sorted({len(ranks), *gains} - {0, never})
    stride = max(math.ceil(len(steps) / CURVE_POINTS), 1)
    steps = steps[::stride][:-1] + steps[-1:]
    return tuple((step, round(sum(examples for need, examples in gains.items() if need <= step))) for step in steps)


def _example(excerpt: Excerpt, plain: PlainPath) -> Example:
    view, text = plain.view, excerpt.text
    (encoding,) = view.encode(view.splitter, [text])
    marked: set[int] = set()
    erased = sum(not view.normalize(character) for character in text)  # Some normalizers' offsets fall short by those.
    for word, added, (start, end) in zip(encoding.tokens, encoding.ids, encoding.offsets, strict=True):
        if added or not (loss := plain.loss_of(word)):
            continue
        start, end = (0, len(text)) if view.is_mirror else (start, end)  # Its offsets say nothing.
        whole = [index for index in range(start, end) if text[index] != " "]
        if view.family.greedy:  # It loses the rest of the word as well.
            marked.update(whole)
            continue
        # A letter and its marks can be lost as one character.
        for pattern in r"(?s).", r"\X":
            parts = list(regex.finditer(pattern, text, pos=start, endpos=end + erased))
            images = (view.readable("".join(words)).strip(" ") for words in view.pre_tokens(m[0] for m in parts))
            lost = [m for m, image in zip(parts, images, strict=True) if set(image) & set(loss.characters)]
            if exact := [index for match in lost for index in range(*match.span())]:
                break
        marked.update(exact or whole)
    left = max(0, min(min(marked, default=0) - CONTEXT, len(text) - WIDTH))
    shown = {index - left for index in marked if index < left + WIDTH}
    starts = sorted(index for index in shown if index - 1 not in shown)
    ends = sorted(index + 1 for index in shown if index + 1 not in shown)
    return Example(excerpt.example, excerpt.column, text[left : left + WIDTH], tuple(zip(starts, ends, strict=True)))

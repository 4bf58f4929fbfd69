"""Real words for scripts that are written without spaces."""

from collections import Counter
from collections.abc import Iterable, Iterator
from importlib import import_module

import regex

from ..errors import VocabExtenderError
from ..options import Segmenter
from .counts import ColumnCounts
from .plain_path import PlainPath

_PRIVATE = regex.compile(r"(\p{Co})")
_NAMED = {"jieba": ("rjieba", "cut"), "cantonese": ("pycantonese", "segment")}


def load_segmenter(segmenter: str | Segmenter) -> Segmenter:
    if not isinstance(segmenter, str):
        return segmenter
    package, function = _NAMED[segmenter]
    try:
        segment = getattr(import_module(package), function)
    except ImportError as error:
        raise VocabExtenderError(
            f"The segmenter {segmenter!r} needs the {segmenter!r} extra. Install it with: pip install {package}"
        ) from error

    def words(text: str) -> Iterator[str]:
        # pycantonese uses private characters as placeholders, and would return its own words for them.
        for index, part in enumerate(_PRIVATE.split(text)):
            yield from [part] if index % 2 else segment(part)

    return words


def count_words(
    examples: Iterable[tuple[int, str]], segmenter: Segmenter, plain: PlainPath, counts: ColumnCounts
) -> None:
    """Add the segmenter's lost words in these texts to the counts."""
    view = plain.view
    # One stretch at a time, since a segmenter may join words across a space.
    stretches = [(example, stretch) for example, text in examples for stretch in text.split()]
    first_examples = {stretch: example for example, stretch in reversed(stretches)}
    uses = Counter(stretch for _, stretch in stretches)
    words: Counter[tuple[str, bool]] = Counter()
    for (stretch, times), pre_tokens in zip(uses.items(), view.pre_tokens(uses), strict=True):
        if not (losses := [loss for word in pre_tokens if (loss := plain.loss_of(word))]):
            continue
        counts.words.update((key, times) for loss in losses if loss.cause == "too_long" for key in loss.words)
        for index, word in enumerate(_segment(segmenter, stretch, first_examples[stretch])):
            words[word, index == 0] += times
    found = view.pre_tokens(word for word, _ in words)
    for ((_, initial), times), pre_tokens in zip(words.items(), found, strict=True):
        if any((loss := plain.loss_of(token)) and loss.characters for token in pre_tokens):
            counts.words.update([(plain.key_of(pre_tokens, initial), times)])


def _segment(segmenter: Segmenter, text: str, example: int) -> list[str]:
    try:
        result = segmenter(text)
        words = [result] if isinstance(result, str) else list(result)
    except Exception as error:
        raise VocabExtenderError(
            f"The segmenter failed on row {example}, at {text[:60]!r}: {error!r}. Make it accept that text."
        ) from error
    position = 0
    for word in words:
        position = text.find(word, position) if isinstance(word, str) else -1
        if position < 0:
            raise VocabExtenderError(
                f"On row {example} the segmenter returned {word!r:.60}, which is not the next word of {text[:60]!r}. "
                "It must return a list of pieces of its input, unchanged and in order."
            )
        position += len(word)
    return words

"""What decoding alters, and markers that are cut into pieces, in the sampled examples."""

import re
from collections import Counter
from collections.abc import Iterator

from .._utils.messages import message
from ..results import Finding
from ..tokenizer.view import TokenizerView
from .counts import by_count

_CLEANED = re.compile(r" (?:[.?!,]|' |n't|'m|'s|'ve|'re)")
_MARKERS = re.compile(r"<\|?/?[A-Za-z][\w-]{1,30}\|?>"), re.compile(r"\[/?[A-Z][A-Z_]{2,30}\]")


def decoding_findings(view: TokenizerView, text: str) -> Iterator[Finding]:
    if view.wrapper is None or not (match := _CLEANED.search(text)):
        return
    (encoding,) = view.encode(view.encoder, [f"a{match[0]}"])
    if view.wrapper.decode(encoding.ids).lower().startswith("a "):
        return
    if view.wrapper.decode(encoding.ids, clean_up_tokenization_spaces=False).lower().startswith("a "):
        fix = "Extending turns that off. Until then, decode with clean_up_tokenization_spaces=False."
    else:
        fix = "It does so even with clean_up_tokenization_spaces=False, so quote text by its offsets."
    problem = f"Decoding removes spaces that the text has before punctuation, as in {match[0]!r}."
    yield Finding("decoding", f"{problem} {fix}")


def marker_findings(view: TokenizerView, text: str, num_texts: int) -> Iterator[Finding]:
    markers = Counter(marker for pattern in _MARKERS for marker in pattern.findall(text))
    common = [marker for marker, count in by_count(markers).items() if 100 * count >= num_texts][:20]
    lengths = map(len, view.encode(view.encoder, common))
    if split := [marker for marker, length in zip(common, lengths, strict=True) if length > 1][:4]:
        advice = "These look like markers, and are cut into pieces. Keep them whole with tokens={split}."
        yield Finding("split_markers", message(advice, split=split))

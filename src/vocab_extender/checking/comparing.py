"""Comparing the ids of a runtime with a tokenizer's. `check` and `export` both do that here."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import regex
from tokenizers import models

from ..tokenizer.record import tokens_of
from ..tokenizer.view import TokenizerView

LAST_TOKENS = 200
TEXTS_AT_ONCE = 2000
MOST_DIFFERENCES = 1000
Ids = list[int]


@dataclass(frozen=True)
class Runtime:
    """One way to turn a folder into ids."""

    name: str
    encode: Callable[[Sequence[str]], list[Ids]]
    """The ids of each text, without the special tokens around it."""
    file: str = ""
    """The file that it reads in place of tokenizer.json."""
    vocab: Mapping[str, int] | None = None
    compared_alone: Collection[str] = ()
    """Added tokens that are cut out of the texts, since each runtime treats the spaces beside them differently."""


@dataclass(frozen=True)
class Difference:
    text: str
    ours: Ids
    theirs: Ids

    @property
    def start(self) -> int:
        """How many ids agree before the first that does not."""
        pairs = enumerate(zip(self.ours, self.theirs, strict=False))
        return next((i for i, (a, b) in pairs if a != b), min(len(self.ours), len(self.theirs)))


@dataclass
class Comparison:
    differences: list[Difference] = field(default_factory=list)
    """In the order of the texts. Reading stops once there are `MOST_DIFFERENCES`."""
    harmless: dict[str, Difference] = field(default_factory=dict)
    """The first difference of each kind that stock tokenizers have too, by a description of the kind."""


def compare(view: TokenizerView, runtime: Runtime, texts: Iterable[str]) -> Comparison:
    """Find the texts on which `runtime` gives other ids than `view`."""
    result, parts = Comparison(), _cut(texts, runtime.compared_alone)
    # The tokenizer may find one of these after normalizing, where `_cut` did not.
    uncut = {view.added_ids.get(text) for text in runtime.compared_alone} - {view.wrapper.unk_token_id}
    while len(result.differences) < MOST_DIFFERENCES and (batch := list(islice(parts, TEXTS_AT_ONCE))):
        found = _differences(view, runtime, batch)
        found = [d for d in found if d.text in runtime.compared_alone or uncut.isdisjoint(d.ours)]
        # A minor difference is harmless if it goes away on the canonical form of its text.
        retried = {}
        for difference in found:
            canonical = _canonical(view, difference.text)
            if canonical != difference.text and _is_minor(view, runtime, difference):
                retried[difference.text] = canonical
        still = {d.text for d in _differences(view, runtime, list(retried.values())) if not _is_tie(view, d)}
        for difference in found:
            if _is_tie(view, difference):
                result.harmless.setdefault("which of two equally likely splits it takes", difference)
            elif difference.text in retried and retried[difference.text] not in still:
                result.harmless.setdefault("how it takes spaces, or unusual forms of characters", difference)
            else:
                result.differences.append(difference)
    return result


def ids_of(view: TokenizerView, texts: Sequence[str]) -> list[Ids]:
    is_stand_in = isinstance(view.backend.model, models.WordLevel) and not view.is_mirror
    return [item.ids for item in view.encode(view.backend if is_stand_in else view.encoder, texts, ids_only=True)]


def near(view: TokenizerView, difference: Difference) -> str:
    """The text from the word at which the ids first differ."""
    text, start = difference.text, 0
    if not view.is_mirror and (offsets := next(view.encode(view.encoder, [text])).offsets):
        start = offsets[min(difference.start, len(offsets) - 1)][0]
    start -= len(regex.split(r"\s", text[max(start - 20, 0) : start + 1])[-1][:-1])
    return text[start : start + 40]


def last_tokens(view: TokenizerView) -> list[str]:
    """Every token since the first extension. Without a record, the ends of the vocabulary and of the added tokens."""
    vocab = view.backend.get_vocab()
    ordered = sorted(vocab, key=vocab.__getitem__)
    if recorded := tokens_of(view.rounds):
        return [token for token in ordered if vocab[token] >= recorded[0].id]
    added = [token for token in ordered if token in view.added_ids]
    return [token for token in ordered if token not in view.added_ids][-LAST_TOKENS:] + added[-LAST_TOKENS:]


def texts_with(view: TokenizerView, tokens: Iterable[str]) -> list[str]:
    """A text for each token, which has it both at the start of a word and after another character."""
    words = dict.fromkeys(filter(None, map(view.surface, tokens)))
    return ["The text ends.", *(word if word in view.added_ids else f"a {word} ({word}) a" for word in words)]


def _differences(view: TokenizerView, runtime: Runtime, texts: list[str]) -> list[Difference]:
    found = zip(texts, ids_of(view, texts), runtime.encode(texts), strict=True) if texts else ()
    return [Difference(text, ours, theirs) for text, ours, theirs in found if ours != theirs]


def _cut(texts: Iterable[str], tokens: Collection[str]) -> Iterator[str]:
    pattern = regex.compile(r"(\L<tokens>)", tokens=list(tokens)) if tokens else regex.compile("(?!)")
    for text in texts:
        parts = pattern.split(text)
        yield from filter(None, (part if len(parts) == 1 or part in tokens else part.strip(" ") for part in parts))


def _is_tie(view: TokenizerView, difference: Difference) -> bool:
    """Unigram gives `- ---` and `--- -` the same score, and rounding decides between them."""
    ours, theirs = difference.ours, difference.theirs
    is_unigram = isinstance(view.backend.model, models.Unigram)
    return is_unigram and sorted(ours) == sorted(theirs) and _text_of(view, ours) == _text_of(view, theirs)


def _has_character_map(view: TokenizerView) -> bool:
    """SentencePiece applies one to the longest match, and `tokenizers` to each letter with its marks."""
    return any(step["type"] == "Precompiled" for step in view.steps["normalizer"])


def _canonical(view: TokenizerView, text: str) -> str:
    """The text without what runtimes disagree on for stock tokenizers. Steps that an extension chose must be kept."""
    if any(entry.pipeline.keys() & {"normalizer", "pre_tokenizer"} for entry in view.rounds):
        return text
    parts = _cut([text], [token.content for token in view.added if token.special and token.content in text])
    text = "".join(" ".join((view.normalize(part) if _has_character_map(view) else part).split()) for part in parts)
    return regex.sub(r" (?=\p{N})", "", text)  # SmolLM2's file cuts a space off a number, and its class does not.


def _is_minor(view: TokenizerView, runtime: Runtime, difference: Difference) -> bool:
    """Whether the runtime misses no token that was added, and reads the same but for spaces and characters' forms."""
    new = {token.id for token in tokens_of(view.rounds)} | set(view.added_ids.values())
    for index in set(difference.ours) - set(difference.theirs) - {view.wrapper.unk_token_id}:
        if index in new or (runtime.vocab and runtime.vocab.get(view.backend.id_to_token(index) or "") != index):
            return False
    if _has_character_map(view) and not unicodedata.is_normalized("NFKC", difference.text):
        return True
    ours, theirs = (view.readable(_text_of(view, ids)).replace(" ", "") for ids in (difference.ours, difference.theirs))
    return ours == theirs


def _text_of(view: TokenizerView, ids: Ids) -> str:
    return "".join(view.backend.id_to_token(index) or "" for index in ids)

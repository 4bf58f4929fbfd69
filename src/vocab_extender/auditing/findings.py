"""Plain-words explanations of what a scan found, each with its numbers and its fix."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

from .._utils.characters import REPLACEMENT, RESHAPED, describe, script_of
from .._utils.messages import message
from ..options import resolve_options
from ..report.summary import unseen_loss, visible
from ..results import Finding, Fragmentation
from ..tokenizer.reloading import wrong_class_message
from ..tokenizer.view import TokenizerView
from .counts import MAX_LOST_WORDS, ColumnCounts, by_count
from .fragmentation import expected_saving
from .sample import MEASURED_EXAMPLES

BUDGET = 2000
DEFAULT_ALPHABET = 1000  # The `limit_alphabet` of the `tokenizers` wrappers' `train`.

# UTF-8 read as Latin-1 or Windows-1252: a lead byte, then the continuation bytes that it calls for.
_TAIL = "\\x{80}-\\x{bf}" + bytes(range(0x80, 0xA0)).decode("cp1252", "ignore")
_NOT_PUNCTUATION = "".join(c for c in bytes(range(0xA1, 0xC0)).decode("cp1252") + "€" if c != "»")
_MISDECODED = f"[ÂÃÄÅÐÑØÙ][{_TAIL}]|[à-ð][\\x{{80}}-\\x{{9f}}‚ƒ„†‡ˆ‰Š‹Œ˜™šœžŸ{_NOT_PUNCTUATION}][{_TAIL}]"
_MAY_BE_ERASED = regex.compile(r"[^\p{L} ]|[\p{Lm}\p{Decomposition_Type=Canonical}--\p{Hangul}--\p{Han}]", regex.V1)


def count_misdecoded(texts: pa.LargeStringArray, histogram: np.ndarray) -> int:
    if not histogram[0xC2:0xF1].any():
        return 0
    return pc.sum(pc.count_substring_regex(texts, _MISDECODED)).as_py()


def is_fragmented(counts: ColumnCounts, fragmentation: Fragmentation) -> bool:
    return not counts.causes and (fragmentation.byte_split_rate > 0.05 or fragmentation.tokens_per_word > 2)


def has_phrases_to_cut(view: TokenizerView, counts: ColumnCounts) -> bool:
    """Whether `extend` cuts long phrases by default. It does not after an earlier extension, or with Python code."""
    return bool(counts.long_phrases) and not view.rounds and not view.has_python


class Explainer:
    def __init__(self, view: TokenizerView) -> None:
        self.view = view

    def explain(
        self, counts: ColumnCounts, fragmentation: Fragmentation, estimates: Mapping[str, float], num_examples: int
    ) -> list[Finding]:
        found = [("wrong_class", problem)] if (problem := wrong_class_message(self.view)) else []
        found += self._losses(counts, num_examples)
        found += self._scripts(counts)
        found += self._erased(counts)
        found += self._corrupted_text(counts)
        if is_fragmented(counts, fragmentation):
            text = (
                f"The text is cut finely: {fragmentation.tokens_per_word:.1f} tokens a word, and "
                f"{fragmentation.byte_split_rate:.0%} of characters split into bytes."
            )
            if (saving := estimates["compress_saving"]) >= 0.01:
                text += (
                    f" Extending with compress={BUDGET} should save about {saving:.0%} of the tokens, and often more."
                )
            else:
                text += " With more text than this, compress= could shorten it."
            if estimates["compress_needs_marks"]:
                text += " Add keep_marks=True to save more, since this tokenizer ends a word at each vowel sign."
            found.append(("fragmented", message(text)))
        return [Finding(code, text) for code, text in found]

    def estimates(
        self,
        counts: ColumnCounts,
        fragmentation: Fragmentation,
        samples: list[tuple[list[str], int]],
        num_examples: int,
    ) -> dict[str, float]:
        """The phrases that extending would cut, or what `compress` would gain if the text is cut finely.

        `samples` has some texts of each column, and its length in tokens. They stay apart, since two columns can hold
        the same text, as a sentence and its words do.
        """
        if has_phrases_to_cut(self.view, counts):
            return {"long_phrases": counts.long_phrases}
        if not is_fragmented(counts, fragmentation):
            return {}
        min_count = resolve_options({})["min_word_count"] * min(MEASURED_EXAMPLES, num_examples) // num_examples
        marks = sum(count for character, count in counts.seen.items() if unicodedata.category(character)[0] == "M")
        cuts_at_marks = self.view.byte_level and marks > counts.characters / 20 and len(self.view.words("a\u0941")) > 1
        saved = sum(expected_saving(self.view, texts, max(min_count, 2)) * tokens for texts, tokens in samples)
        saving = float(saved / max(sum(tokens for _, tokens in samples), 1))
        return {"compress_budget": BUDGET, "compress_saving": saving, "compress_needs_marks": int(cuts_at_marks)}

    def _losses(self, counts: ColumnCounts, num_examples: int) -> Iterator[tuple[str, str]]:
        family, unseen = self.view.family, unseen_loss(counts.lost, num_examples)
        if count := counts.causes["unknown"]:
            text = (
                f"Characters without a piece: {count:,}, of {len(counts.lost):,} kinds. The model sees "
                "{unk} in their place and can never write them. Extending adds them."
            )
            yield "unknown", message(f"{text} {unseen}".rstrip(), unk=family.unk_token)
        if count := counts.causes["dropped"]:
            text = (
                f"Characters that vanish without a trace: {count:,}, of {len(counts.lost):,} kinds. This BPE model "
                "has no unk_token, so it emits nothing for what it does not know. Extending adds them."
            )
            yield "dropped", message(f"{text} {unseen}".rstrip())
        if count := counts.causes["too_long"]:
            fix = "No new token helps. If they matter, put spaces in them. Or extend with byte_fallback=True."
            if has_phrases_to_cut(self.view, counts):
                fix = "In a script without spaces that is a whole phrase. Extending cuts them into parts."
            text = (
                f"Words over WordPiece's limit of {family.max_word_length} characters: {count:,}. Each becomes "
                f"{{unk}}. {fix}"
            )
            yield "too_long", message(text, unk=family.unk_token)
        if counts.lost and self._alphabet_was_cut(counts):
            holds, lacks = len(self._alphabet), len(set(counts.lost) - self._alphabet)
            text = (
                f"The trainer seems to have cut the alphabet off: it holds {holds:,} characters, and this corpus "
                f"needs {holds + lacks:,}. The default limit_alphabet={DEFAULT_ALPHABET} keeps only the commonest. "
                f"Retrain with limit_alphabet={holds + lacks}, or call extend to add the rest and keep the ids."
            )
            if lacks:
                yield "alphabet_limit", text
        if counts.words_truncated:
            text = (
                f"There are over {MAX_LOST_WORDS:,} distinct lost words. The rarest were dropped, so word counts are "
                "lower bounds. Rows, characters and UNK counts are exact, and extending still adds every character."
            )
            yield "lost_words_truncated", message(text)

    def _alphabet_was_cut(self, counts: ColumnCounts) -> bool:
        view = self.view
        published = view.wrapper is not None and type(view.wrapper).__name__ != "TokenizersBackend"
        if view.byte_level or published or not view.family.trainer_limits_alphabet:
            return False
        # A limit other than the default shows in this: the kept characters are nearly all commoner than the lost.
        kept = [counts.seen[c] for c in self._alphabet if not c.isascii() and c != view.space_marker]
        most_lost = max(counts.lost.values())
        commoner = sum(count >= most_lost for count in kept)
        return len(self._alphabet) == DEFAULT_ALPHABET or commoner >= max(10, 0.9 * len(kept))

    @cached_property
    def _alphabet(self) -> set[str]:
        return {token for token in self.view.encoder.get_vocab(with_added_tokens=False) if len(token) == 1}

    def _scripts(self, counts: ColumnCounts) -> Iterator[tuple[str, str]]:
        lost: Counter[str] = Counter()
        for character, count in counts.lost.items():
            if character.isalpha():
                lost[script_of(character)] += count
        del lost["Latin"], lost["Other"]
        for script, count in by_count(lost).items():
            if count < 0.05 * counts.characters:
                break
            total = sum(n for c, n in counts.seen.items() if c.isalpha() and script_of(c) == script)
            if count > total / 2:
                text = (
                    f"The pretrained tokenizer does not cover the {script} script: it loses "
                    f"{min(count / max(total, 1), 1):.0%} of its letters. Extending stops the loss. But the model has "
                    "hardly seen this script. A multilingual model, such as FacebookAI/xlm-roberta-base, will likely "
                    "serve you better."
                )
                yield "script_not_covered", message(text)

    def _erased(self, counts: ColumnCounts) -> Iterator[tuple[str, str]]:
        candidates = _MAY_BE_ERASED.findall("".join(counts.seen))
        marks: Counter[str] = Counter()
        others: Counter[str] = Counter()
        (bare,) = self.view.as_tokenized(["aa"])
        for character, image in zip(candidates, self.view.as_tokenized(f"a{c}a" for c in candidates), strict=True):
            decomposed = unicodedata.normalize("NFD", character)
            kept = unicodedata.normalize("NFD", image)
            erased = image.replace(" ", "") == bare.replace(" ", "")
            if not _has_marks(kept) and _has_marks(decomposed):
                marks[character] += counts.seen[character]
            elif erased and unicodedata.category(character) != "Zs":
                others[character] += counts.seen[character]
        if marks:
            text = (
                "The normalizer erases vowel signs, accents or other marks, so words that differ only in them "
                "become one: {marks}. If they matter, extend with keep_marks=True."
            )
            yield "normalized", message(text, marks=_listed(marks))
        if others:
            text = "The tokenizer erases these or makes them spaces: {others}."
            if any(character.isspace() for character in others):
                text += " Extend with keep_whitespace=True to keep white space."
            if not all(character.isspace() for character in others):
                text += " To keep a character that is not white space, name it in tokens=."
            yield "normalized", message(text, others=_listed(others))
        symbols = [] if self.view.is_mirror else RESHAPED.findall("".join(counts.seen))
        if flattened := {c: counts.seen[c] for c in symbols if c not in self.view.as_tokenized([c])[0]}:
            first = next(iter(by_count(flattened)))
            text = (
                "The normalizer flattens symbols, so that {first} becomes {flat}: {symbols}. To keep one, name it in "
                "tokens= when you extend."
            )
            flat = self.view.normalize(first).strip()
            yield "normalized", message(text, first=first, flat=flat, symbols=_listed(flattened))

    def _corrupted_text(self, counts: ColumnCounts) -> Iterator[tuple[str, str]]:
        if counts.spelt_unks:
            text = (
                f"The text already holds the marker {self.view.family.unk_token} (times: {counts.spelt_unks:,}). "
                "That is not counted as loss, but an earlier tool may have destroyed text there. Use the raw text."
            )
            yield "unk_marker", text
        if count := counts.seen[REPLACEMENT]:
            text = (
                f"The text holds U+FFFD (times: {count:,}), which stands where bytes could not be decoded. It gets no "
                "token unless tokens= names it. Read the source again with its right encoding."
            )
            yield "replacement_character", message(text)
        if counts.misdecoded:
            text = (
                "The text looks like UTF-8 that was read as Latin-1, as with Ã© for é "
                f"(places: {counts.misdecoded:,}). Read the source again as UTF-8 before you make tokens of it."
            )
            yield "misdecoded", text


def _has_marks(text: str) -> bool:
    return any(unicodedata.category(character)[0] == "M" for character in text)


def _shown(character: str) -> str:
    is_seen = visible(character).lstrip("◌") == character
    return f"{visible(character)} ({describe(character)})" if is_seen else describe(character)


def _listed(counts: Mapping[str, int]) -> str:
    """Each character by its name, and as itself if it can be seen."""
    items = [f"{_shown(c)} ×{count:,}" for c, count in by_count(counts).items()]
    return ", ".join(items[:4]) + (f" and {len(items) - 4} more" if len(items) > 4 else "")

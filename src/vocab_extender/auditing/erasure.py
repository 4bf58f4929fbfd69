"""Marks and white space that a tokenizer erases, and whether the text needs them. It is measured on a sample."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import regex

from .._utils.characters import marks_of
from ..tokenizer.view import TokenizerView
from .counts import by_count

NEEDS_MARKS, NEEDS_LAYOUT = "needs_marks", "needs_whitespace"
"""The codes of the findings."""
# docs/reference/marks.md has the measurements behind these three.
LEAST_MARKED_SHARE, LEAST_MARKED_KINDS = 0.03, 20
LEAST_LAYOUT_SHARE = 0.2
SHOWN_GROUPS = 20
AFTER_A_MARK = "e\u0302"
"""The normalizer of T5 and XLM-R drops a second mark that follows such a letter as a character of its own."""
ERASED_LAYOUT = r"[\n\t\r]|  |^ "

_WORD = regex.compile(r"[[\p{L}\p{M}]--\p{Han}]+", regex.V1)
_ASCII_LETTERS = bytes(
    byte if byte > 127 else ord(chr(byte).lower()) if chr(byte).isalpha() else 32 for byte in range(256)
)
_MAY_CHANGE = regex.compile(r"[[\p{L}\p{M}]--\p{ASCII}--\p{Han}--\p{Hangul}]", regex.V1)
_HAN = re.compile("[\u4e00-\u9fff]+")
_SENTENCE = regex.compile(r"([\p{L}\p{M}'’]+[,.]? ){6}|\p{Han}{8}")
_COLUMNS = re.compile(r"\S\t+\S|[^.!?:\s] {2,}\S.*[^.!?:\s] {2,}\S")
_CODE = re.compile(
    r"\w ?[:+?]?= ?\S|\w\((?!s\)).*\)|([{}]|\);)\s*$|^\s*[\[{].*[\]}],?\s*$"  # An assignment, a call or a block.
    r"|^\s*<\w+ \w+=|^\s+<.*>\s*$"  # A tag with attributes or inside another, unlike a prompt's.
    r"|^\s*(import [\w.]+( as \w+)?$|from [\w.]+ import |(def|class) \w+[(:]|(SELECT|FROM|WHERE|#include) )"
    r"|^\s*(if|elif|else|for|while|with|try|except)\b.*:$|^\s+return\b"
    r"|\$[@<({]|^\s*[\w./-]+ (\S+ )?--?[a-z]"  # A shell's variable or flag.
    r"|\|.*\||\S[,;]\S*[^\d\s]|[^\d\s][,;]\S|^[\d.-]+([,;][\d.-]+)+$"  # Cells.
)
_TEMPLATE_MARK = re.compile(r"<\|\w+\|>|</s>|\[/?[A-Z]\w*\]|\{\w+\}")
_ITEM_OR_SENTENCE = re.compile(r"^\s*([-*•]|\(?\w{1,2}[.):]) |[.?!]\s*$")
_KEY = re.compile(r"(\s*(?:- )?)([\w.-]+):(?: +(.*))?$")
_NAME = re.compile(r"[A-Za-z][_./-]\w|^(true|false|null)$")


@dataclass(frozen=True)
class Erasure:
    rate: float = 0.0
    """The share of words that become the same as another."""
    groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The commonest such groups, by what they become."""
    marked_share: float = 0.0
    """The share of words that lose a mark."""
    needed: str = ""
    """The characters that lose a mark, if the text needs its marks."""


def erasure_of(view: TokenizerView, text: str, seen: Iterable[str]) -> Erasure:
    """`seen` holds the text's characters. Words that differ only in case or in their Unicode form are one word."""
    if view.normalizer is None or view.is_mirror:
        return Erasure()

    def normalized(word: str) -> str:
        return _folded(view.normalizer.normalize_str(word).replace(view.space_marker or " ", " ").replace(" ", ""))

    def loses_a_mark(word: str) -> bool:
        return len(marks_of(normalized(word))) < len(marks_of(word))

    candidates = _MAY_CHANGE.findall("".join(seen))
    stripped = {c for c in candidates if loses_a_mark(f"a{c}")}
    if not loses_a_mark(AFTER_A_MARK):
        stripped |= {c for c in candidates if not c.isalpha() and loses_a_mark(AFTER_A_MARK + c)}
    changed = stripped | {c for c in candidates if normalized(f"a{c}") != _folded(f"a{c}")}
    if not any(character in text for character in changed):
        return Erasure()
    words: Counter[str] = Counter()
    stretches = Counter(text.encode().translate(_ASCII_LETTERS).split())
    for stretch in [stretch for stretch in stretches if not stretch.isascii()]:
        count, decoded = stretches.pop(stretch), stretch.decode()
        for word in _WORD.findall(decoded):
            words[word] += count
    han = sum(map(len, _HAN.findall(text))) // 2  # Two characters count as a word.
    total, groups = max(stretches.total() + words.total() + han, 1), defaultdict[str, Counter[str]](Counter)
    for word, count in words.items():
        groups[_folded(word) if changed.isdisjoint(word) else normalized(word)][_folded(word)] += count
    for key, group in groups.items():
        group += Counter({key: stretches[key.encode()]})
    totals = by_count({key: group.total() for key, group in groups.items() if key and len(group) > 1})
    shown = {key: tuple(by_count(groups[key]))[:8] for key in list(totals)[:SHOWN_GROUPS]}

    marked = [count for word, count in words.items() if not stripped.isdisjoint(word) and loses_a_mark(word)]
    # In a short English text, a few loanwords can be a large share. But they are few, and stay apart from other words.
    is_needed = sum(marked) >= LEAST_MARKED_SHARE * total and (totals or len(marked) >= LEAST_MARKED_KINDS)
    needed = "".join(sorted(stripped)) if is_needed else ""
    return Erasure(sum(totals.values()) / total, shown, sum(marked) / total, needed)


def layout_share(texts: Iterable[str]) -> float:
    """The share of lines that look like code, config or a table, where white space carries meaning."""
    num_lines = num_laid_out = 0
    for text in texts:
        lines = [line[:200] for line in text.splitlines() if line.strip()]
        is_structured = any(map(_is_code, lines)) or _is_config(lines) or _is_nested(lines)
        for line in lines:
            # Prose has indents and labels too, so they count only beside a surer sign.
            is_indented_or_key = is_structured and (line.startswith(("\t", "  ")) or _KEY.match(line))
            is_laid_out = _COLUMNS.search(line) or (len(lines) > 1 and (is_indented_or_key or _is_code(line)))
            num_laid_out += bool(is_laid_out) and not _SENTENCE.search(line)
        num_lines += len(lines)
    return num_laid_out / max(num_lines, 1)


def _is_code(line: str) -> bool:
    return _CODE.search(_TEMPLATE_MARK.sub("", line)) is not None and not _SENTENCE.search(line)


def _is_nested(lines: list[str]) -> bool:
    """Whether it is indented to three depths, apart from its lists and sentences."""
    others = (line for line in lines if not _ITEM_OR_SENTENCE.search(line) and not _SENTENCE.search(line))
    return len({line.removesuffix(line.lstrip()) for line in others}) >= 3


def _is_config(lines: list[str]) -> bool:
    """Whether its keys are nested, or are mostly names and switches, unlike the labels of a prompt or a dialogue."""
    keys = [match for line in lines if (match := _KEY.match(line))]
    nested = [inner for outer, inner in pairwise(keys) if not outer[3] and len(outer[1]) < len(inner[1])]
    if not all(map(_is_dialogue, nested)):
        return True
    names = sum(bool(_NAME.search(key[2]) or _NAME.search(key[3] or "")) for key in keys)
    return len(keys) > 1 and 2 * names >= len(keys) and not any(map(_is_dialogue, keys))


def _is_dialogue(key: re.Match[str]) -> bool:
    """Whether the line is a speaker's turn or a lettered option."""
    value = key[3] or ""
    return len(key[2]) == 1 or value.endswith(tuple(".?!")) or len(value.split()) > 3


def erases_layout(view: TokenizerView) -> bool:
    if view.is_mirror:
        return False
    (normalized,) = view.as_tokenized(["a\n  a\ta"])
    return "\n  " not in normalized or "\t" not in normalized


def writes_text(view: TokenizerView) -> bool:
    """Whether the tokenizer is for a model that generates text."""
    # A CLS token marks an encoder's tokenizer. Translation models have one too, and do not use it.
    has_cls = getattr(view.wrapper, "cls_token", None) is not None and not hasattr(view.wrapper, "src_lang")
    return view.model_writes and not has_cls and not view.family.greedy


def _folded(word: str) -> str:
    return unicodedata.normalize("NFC", word.casefold())

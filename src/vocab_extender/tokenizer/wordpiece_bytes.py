"""The two forms of the steps of a WordPiece tokenizer whose vocabulary is spelt in bytes.

We plan with the form that cuts text into words and then spells them in bytes. `tokenizers` 1.0 allows that only for
BPE. So the user's tokenizer gets a form with the same ids, which spells first and finds BERT's words among the bytes.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from tokenizers import AddedToken
from tokenizers.pre_tokenizers import BertPreTokenizer

from .byte_level import bytes_to_symbols
from .components import Pipeline, Step, as_json, from_json, regex_of, replacing_literal, splitting
from .wordpiece import cutting_step

BYTE_LEVEL: Step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_BERT: Step = {"type": "BertPreTokenizer"}
# To an added token that must be a whole word, `Ġ` is a letter. So a sign stands for the space until decoding.
_SPACE = "␠"
_SPELLING: list[Step] = [{"type": "ByteLevel"}, replacing_literal("Ġ", _SPACE)]
_READING = replacing_literal(_SPACE, "Ġ")
_CONTINUING = bytes_to_symbols(bytes(range(0x80, 0xC0)))  # The bytes that begin no character.


def planned_components(steps: Pipeline) -> dict[str, Any]:
    """For steps that spell first, the components that cut first. For any others, nothing."""
    normalizer, limit = steps["normalizer"], _word_limit(steps["pre_tokenizer"])
    if not limit or normalizer[-len(_SPELLING) :] != _SPELLING:
        return {}
    decoder = [step for step in steps["decoder"] if step != _READING]
    return _components(normalizer[: -len(_SPELLING)], [_BERT, cutting_step(limit), BYTE_LEVEL], decoder)


def stored_components(steps: Pipeline, added: Sequence[AddedToken]) -> dict[str, Any]:
    """The reverse of `planned_components`. Empty if the pre-tokenizer is not BERT's or an added token would change."""
    limit = _word_limit(steps["pre_tokenizer"])
    needs_characters = any(token.normalized and (token.single_word or not token.content.isascii()) for token in added)
    if needs_characters or steps["pre_tokenizer"] != [_BERT, cutting_step(limit), BYTE_LEVEL]:
        return {}
    cut = splitting(f"(?:[^{_CONTINUING}][{_CONTINUING}]*){{1,{limit}}}")
    return _components([*steps["normalizer"], *_SPELLING], [*_finding_words(), cut], [_READING, *steps["decoder"]])


def _word_limit(steps: list[Step]) -> int:
    limits = (re.search(r"\{1,(\d+)\}$", regex_of(step)) for step in steps)
    return next((int(limit[1]) for limit in limits if limit), 0)


def _components(normalizer: list[Step], pre_tokenizer: list[Step], decoder: list[Step]) -> dict[str, Any]:
    parts = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "decoder": decoder}
    return {name: from_json(name, as_json(name, steps)) for name, steps in parts.items()}


@cache
def _finding_words() -> tuple[Step, Step]:
    """BERT's own step is asked what is a space or punctuation, since its Unicode tables are older than Python's."""
    characters = {chr(point) for point in range(0x20000) if not 0xD800 <= point < 0xE000}
    words = [word for word, _ in BertPreTokenizer().pre_tokenize_str(f"a{'a'.join(characters)}a")]
    spaces = characters - set("".join(words))
    punctuation = {word for word in words if len(word) == 1} - {"a"}
    return splitting(f"{_SPACE}|{_any_in_bytes(spaces)}") | {"behavior": "Removed"}, splitting(
        _any_in_bytes(punctuation)
    )


def _any_in_bytes(characters: Iterable[str]) -> str:
    endings = defaultdict[str, str](str)
    for character in sorted(characters):
        *start, last = list(bytes_to_symbols(character.encode()))
        endings["".join(start)] += f"\\x{ord(last):02x}" if last.isascii() else last
    return "|".join(f"{start}[{lasts}]" for start, lasts in endings.items())

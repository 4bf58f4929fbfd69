"""SentencePiece's character map, the one step that `T5Tokenizer`, SentencePiece and llama.cpp all take from the files.

They all cut the text at white space afterwards. So white space that is to stay must leave the map as a symbol.
"""

import base64
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from .components import Step

SYMBOLS = {"\n": "␤", "\t": "␉", "\f": "␌", "\r": "␍", " ": "␠"}
LITERALS = {symbol: chr(0xFDE0 + index) for index, symbol in enumerate(SYMBOLS.values())}
"""Escapes for a `␤` and so on in the user's own text. They are Unicode noncharacters, meant for internal use."""


def charsmap_of(normalizer: list[Step]) -> bytes | None:
    maps = [step["precompiled_charsmap"] for step in normalizer if step["type"] == "Precompiled"]
    return base64.b64decode(maps[0]) if maps and maps[0] else None


def precompiled(charsmap: bytes) -> Step:
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}


def symbols_in(decoder: list[Step]) -> dict[str, str]:
    """The characters that the vocabulary spells in another way, each with that spelling."""
    swaps = {step["content"]: step["pattern"].get("String") for step in decoder if step["type"] == "Replace"}
    return {text: symbol for text, symbol in (SYMBOLS | LITERALS).items() if swaps.get(text) == symbol}


def to_symbols(white_space: str) -> str:
    return white_space.translate(str.maketrans(SYMBOLS))


def sentencepiece_proto() -> Any:
    from transformers.convert_slow_tokenizer import import_protobuf  # An audit need not wait for transformers.

    return import_protobuf()


def with_rules(charsmap: bytes, rules: Mapping[str, str]) -> bytes:
    return _compiled(charsmap, tuple(rules.items())) if rules else charsmap


@lru_cache(maxsize=4)  # It takes a second or two, and each checkpoint needs the same map.
def _compiled(charsmap: bytes, rules: tuple[tuple[str, str], ...]) -> bytes:
    import sentencepiece

    sentencepiece.set_min_log_level(1)  # Or it reports its progress on the terminal.
    spec = sentencepiece_proto().NormalizerSpec
    old = sentencepiece.SentencePieceNormalizer(normalizer_spec=spec(precompiled_charsmap=charsmap)).Decompile()
    new = sentencepiece.SentencePieceNormalizer(norm_map=list((dict(old) | dict(rules)).items()))
    return spec.FromString(new.serialized_normalizer_spec()).precompiled_charsmap

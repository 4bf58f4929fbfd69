"""How a byte-level vocabulary spells bytes."""

from codecs import charmap_decode

import numpy as np

# A printable byte is itself, and each other byte is a character from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_SYMBOLS = "".join(chr(byte if byte in _PRINTABLE else 0x100 + _OTHERS.index(byte)) for byte in range(256))
_BYTES = np.array([BYTE_SYMBOLS.index(c) if c in BYTE_SYMBOLS else ord("?") for c in map(chr, range(0x145))], np.uint8)
UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]


def bytes_to_symbols(data: bytes) -> str:
    return charmap_decode(data, "strict", BYTE_SYMBOLS)[0]


def symbols_to_bytes(symbols: str) -> bytes:
    return _BYTES.take(np.frombuffer(symbols.encode("utf-32-le"), np.uint32), mode="clip").tobytes()

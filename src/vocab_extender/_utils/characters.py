"""What Unicode says about a character."""

import unicodedata
from functools import cache

import regex

_UNSPACED_SCRIPTS = "Han Hiragana Katakana Thai Lao Khmer Myanmar Tibetan Yi Bopomofo Javanese Balinese"
_SPACED_SCRIPTS = (
    "Latin Greek Cyrillic Armenian Hebrew Arabic Syriac Thaana Nko Devanagari Bengali Gurmukhi Gujarati "
    "Oriya Tamil Telugu Kannada Malayalam Sinhala Georgian Hangul Ethiopic Cherokee Canadian_Aboriginal "
    "Mongolian Tifinagh Ol_Chiki Meetei_Mayek Adlam Coptic Vai"
)
_SCRIPT = regex.compile(
    "|".join(rf"(?P<{name}>\p{{Script={name}}})" for name in f"{_UNSPACED_SCRIPTS} {_SPACED_SCRIPTS}".split())
    + r"|(?P<Emoji>[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}])"
    + r"|(?P<Punctuation>\p{P})|(?P<Symbols>\p{S})|(?P<Numbers>\p{N})|(?P<Marks>\p{M})"
    + r"|(?P<Invisible>[\p{Z}\p{Cc}\p{Cf}])|(?P<Private_use>\p{Co})"
)
_CONTROL_NAMES = {"\t": "TAB", "\n": "LINE FEED", "\r": "CARRIAGE RETURN", "\x1b": "ESCAPE", "\0": "NULL"}

UNSPACED = regex.compile("[" + "".join(rf"\p{{Script={name}}}" for name in _UNSPACED_SCRIPTS.split()) + "]")
"""A character of a script that is written without spaces between words."""

_IDEOGRAPHIC = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]+")
_SPACED_START = regex.compile(rf"(?<!\S)[\S--{UNSPACED.pattern}]", regex.V1)
_UNSPACED_RUN = regex.compile(f"{UNSPACED.pattern}+")

_MARK = regex.compile(r"[\p{M}--\p{Default_Ignorable_Code_Point}--\p{Me}]", regex.V1)

RESHAPED = regex.compile(r"[\p{dt=Super}\p{dt=Sub}\p{dt=Fraction}\p{dt=Circle}\p{dt=Square}\p{dt=Font}]")
"""A symbol whose meaning lies in its shape or place, such as `²` or `™`. Some normalizers flatten those."""

BRACKETED = regex.compile(r"<.+>|\[.+\]")
"""How a marker is spelt."""

WORD_EDGE = regex.compile(r"\A\w|\w\Z")
"""A letter or digit at either end, as `.NET` and `C#` have. Such a name could be part of a longer word."""

REPLACEMENT = "\ufffd"


def quarter_words(text: str) -> int:
    """Words between spaces, times four. Without spaces, a word is two Han or kana characters, or four others."""
    if text.isascii():
        return 4 * len(text.split())
    spaced = len(_SPACED_START.findall(text))
    return 4 * spaced + sum(map(len, _UNSPACED_RUN.findall(text))) + sum(map(len, _IDEOGRAPHIC.findall(text)))


def marks_of(text: str) -> list[str]:
    """Its accents and vowel signs, also where they are part of a letter."""
    return _MARK.findall(unicodedata.normalize("NFD", text))


@cache
def script_of(character: str) -> str:
    """The character's script or, where it has none of its own, its kind, such as `Emoji`."""
    match = _SCRIPT.match(character)
    return match.lastgroup.replace("_", " ") if match else "Other"


def describe(character: str) -> str:
    """The code point and name, such as `U+200C ZERO WIDTH NON-JOINER`."""
    name = unicodedata.name(character, _CONTROL_NAMES.get(character, ""))
    if unicodedata.category(character) == "Co":
        name = "PRIVATE USE"
    elif name.startswith("CJK"):
        name = ""  # It only repeats the code point.
    return f"U+{ord(character):04X} {name}".rstrip()

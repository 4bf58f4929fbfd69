"""The record of past extensions, which `save_pretrained` keeps in tokenizer_config.json."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from .errors import VocabExtenderError
from .report.results import NewToken

KEY = "vocab_extender"
VERSION = 1


@dataclass(frozen=True, slots=True)
class Round:
    """One extension. Its tokens' pieces may be tokens of earlier rounds, never of this one."""

    tokens: tuple[NewToken, ...]
    compressed: Mapping[str, int]
    """The `compress=` that has been served, by the digest of the text that it learned from."""


def read_record(config: Mapping[str, Any]) -> tuple[Round, ...]:
    """The rounds in a tokenizer's `init_kwargs`, or in its saved form."""
    record = config.get(KEY)
    if record is None:
        return ()
    if record["version"] > VERSION:
        raise VocabExtenderError(
            f"This tokenizer's extension record has format {record['version']}, and this release reads up to "
            f"{VERSION}. Upgrade vocab-extender."
        )
    return tuple(Round(tuple(map(_read_token, entry["tokens"])), entry["compressed"]) for entry in record["rounds"])


def as_json(rounds: tuple[Round, ...]) -> dict[str, Any]:
    entries = [
        {"compressed": dict(entry.compressed), "tokens": list(map(_token_as_json, entry.tokens))} for entry in rounds
    ]
    return {"version": VERSION, "rounds": entries}


def _read_token(saved: Mapping[str, Any]) -> NewToken:
    pieces = tuple(map(int, saved["pieces"].split()))
    return NewToken(saved["text"], saved["id"], saved["count"], pieces, saved["basis"])


def _token_as_json(token: NewToken) -> dict[str, Any]:
    # The file is written with one value a line, so the pieces go in one string.
    return asdict(token) | {"pieces": " ".join(map(str, token.pieces))}

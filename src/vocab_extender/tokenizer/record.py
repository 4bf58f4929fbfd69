"""The record of past extensions and trims that tokenizer_config.json carries for us."""

import hashlib
import json
import zlib
from base64 import b64decode, b64encode
from bisect import bisect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from .._utils.exclusions import without_hashes
from ..errors import VocabExtenderError
from ..results import NewToken

KEPT, LAST_TEXT, END_OF_TURN = "kept", "last_text", "end_of_turn"
KEY = "vocab_extender"
VERSION = 1
NEWEST_VERSION = 2
"""Written only if the record has `excluded`, `replaced` or `inserted`, so that earlier releases can read the rest."""
SPELLED_BASES = frozenset({"spelling", "meaning", "alias", "code"})
"""The bases of the new tokens that are not for lost text, so that the old tokenizer spelt them in pieces."""


@dataclass(frozen=True, slots=True)
class Round:
    """One extension. Its tokens' pieces may be tokens of earlier rounds, never of this one."""

    tokens: tuple[NewToken, ...]
    compressed: Mapping[str, int]
    """The `compress=` budget that was spent, keyed by the size of its text. Earlier releases used a digest as key."""
    pipeline: Mapping[str, str] = field(default_factory=dict)
    """The normalizer, pre-tokenizer or decoder that it replaced, by name, as JSON."""
    replaced: tuple[str, ...] = ()
    """If its tokens were not appended, the placeholder whose id each one took."""
    revived: tuple[str, ...] = ()
    """The old tokens that no text reached before it."""
    inserted: bool = False
    """Whether its tokens went among the old ones, and those after them moved up."""
    taken_back: tuple[str, ...] = ()
    """The tokens that `compress=` chose and the fit removed again."""


@dataclass(frozen=True)
class LastText:
    """Statistics of the last extension's text. They tell whether ids are stale when their text is not at hand."""

    unk_tokens: int = 0
    unk_rate: float = 0.0
    """With `unk_tokens`, what the train split gives still. It is 1 if that is not known."""
    others_lose: bool = False
    mostly_repaired: bool = False
    """Whether most of its examples lost text before."""


class Trim(NamedTuple):
    """Identifies a trim. Two files agree on their ids only if their trims are equal."""

    digest: str
    original_size: int


def read_trim(record: Mapping[str, Any] | None) -> Trim | None:
    """From the tokenizer's record or the model's."""
    return Trim(**record["trim"]) if record and "trim" in record else None


def with_trim(record: dict[str, Any], trim: Trim | None) -> dict[str, Any]:
    if not trim:
        return record
    digest, original_size = trim
    return record | {"trim": {"digest": digest, "original_size": original_size}}


def tokens_of(rounds: Sequence[Round]) -> list[NewToken]:
    return [token for entry in rounds for token in entry.tokens]


def first_ids(rounds: Sequence[Round], size: int) -> list[int]:
    """The vocabulary's size before each round. `size` is the one after the last."""
    sizes: list[int] = []
    for entry in reversed(rounds):
        if entry.inserted:
            size -= len(entry.tokens)
        elif entry.tokens and not entry.replaced:
            size = entry.tokens[0].id
        sizes.insert(0, size)
    return sizes


def inserted_ids(rounds: Sequence[Round]) -> list[int]:
    return sorted(token.id for entry in rounds if entry.inserted for token in entry.tokens)


def shifted_ids(size: int, inserted: Collection[int]) -> list[int]:
    """The new id of each of `size` old ids, once new tokens have the `inserted` ids."""
    return np.setdiff1d(np.arange(size + len(inserted)), list(inserted)).tolist()


def moved_token(token: NewToken, index: int, new_ids: Sequence[int] | Mapping[int, int]) -> NewToken:
    return replace(token, id=index, pieces=tuple(new_ids[piece] for piece in token.pieces))


def moved_round(entry: Round, new_ids: Sequence[int] | Mapping[int, int]) -> Round:
    return replace(entry, tokens=tuple(moved_token(token, new_ids[token.id], new_ids) for token in entry.tokens))


def first_tokens(rounds: Sequence[Round], count: int) -> list[NewToken]:
    """The first `count` new tokens, with the ids that they had before the others were added."""
    tokens = tokens_of(rounds)
    later = sorted({token.id for token in tokens[count:]}.intersection(inserted_ids(rounds)))
    return [replace(t, id=t.id - bisect(later, t.id)) for t in tokens[:count]] if later else tokens[:count]


def budgets_of(rounds: Sequence[Round]) -> dict[str, int]:
    return {text: budget for entry in rounds for text, budget in entry.compressed.items()}


def same_compression(theirs: Mapping[str, int], ours: Mapping[str, int]) -> bool:
    """Whether both spent the same budgets on the same text. If `theirs` has a digest, any text will do."""
    if any(":" not in text for text in theirs):
        return sorted(theirs.values()) == sorted(ours.values())
    return theirs == ours


def digest_of(tokens: Sequence[NewToken]) -> str:
    """Identifies what the new ids mean."""
    return hashlib.sha256(json.dumps([(token.id, token.text) for token in tokens]).encode()).hexdigest()[:16]


def check_version(owner: str, version: int, newest: int = VERSION) -> None:
    if version > newest:
        raise VocabExtenderError(
            f"{owner} has format {version}, and this release reads up to {newest}. Upgrade vocab-extender."
        )


def read_rounds(tokenizer_config: Mapping[str, Any]) -> tuple[Round, ...]:
    """The rounds in a tokenizer's `init_kwargs`, or in its saved form."""
    record = _record_in(tokenizer_config)
    check_version("This tokenizer's extension record", record["version"], NEWEST_VERSION)
    return tuple(
        Round(
            tuple(map(_read_token, entry["tokens"])),
            entry["compressed"],
            entry.get("pipeline", {}),
            tuple(entry.get("replaced", ())),
            tuple(entry.get("revived", ())),
            entry.get("inserted", False),
            tuple(entry.get("taken_back", ())),
        )
        for entry in record["rounds"]
    )


def read_excluded(tokenizer_config: Mapping[str, Any]) -> tuple[str, ...]:
    """The lost characters that its extensions were told to exclude, and whether there was anything else."""
    return without_hashes(_record_in(tokenizer_config).get("excluded", ()))


def tokenizer_record(rounds: Sequence[Round], excluded: Sequence[str] = ()) -> dict[str, Any]:
    entries = list(map(_round_as_json, rounds))
    version = NEWEST_VERSION if excluded or any(entry.replaced or entry.inserted for entry in rounds) else VERSION
    return {"version": version, "rounds": entries} | ({"excluded": list(excluded)} if excluded else {})


def read_kept(tokenizer_config: Mapping[str, Any]) -> list[np.ndarray]:
    """For each trim, a mask of the ids that it kept. It serves to recognize ids from before the trim."""
    packed = _record_in(tokenizer_config).get(KEPT, ())
    return [np.unpackbits(np.frombuffer(zlib.decompress(b64decode(text)), np.uint8)).astype(bool) for text in packed]


def carried_over(tokenizer_config: Mapping[str, Any], old_ids: Sequence[int]) -> dict[str, Any]:
    """The entries of a tokenizer's record that stay through a change. A trim has `old_ids`, and adds its mask."""
    record = _record_in(tokenizer_config)
    entries = {key: record[key] for key in (KEPT, LAST_TEXT, END_OF_TURN) if key in record}
    if old_ids:
        mask = np.packbits(np.bincount(old_ids) > 0).tobytes()
        entries[KEPT] = [*entries.get(KEPT, ()), b64encode(zlib.compress(mask)).decode()]
    return entries


def read_last_text(tokenizer_config: Mapping[str, Any]) -> LastText:
    return LastText(**_record_in(tokenizer_config).get(LAST_TEXT, {}))


def with_last_text(tokenizer_config: Mapping[str, Any], text: LastText) -> dict[str, Any]:
    if text == read_last_text(tokenizer_config):
        return dict(tokenizer_config)
    return {**tokenizer_config, KEY: _record_in(tokenizer_config) | {LAST_TEXT: asdict(text)}}


def read_end_of_turn(tokenizer_config: Mapping[str, Any]) -> str:
    """The chat template's end of turn, if an extension found that its data teaches it."""
    return _record_in(tokenizer_config).get(END_OF_TURN, "")


def with_end_of_turn(tokenizer_config: Mapping[str, Any], text: str) -> dict[str, Any]:
    return {**tokenizer_config, KEY: _record_in(tokenizer_config) | {END_OF_TURN: text}}


def _record_in(tokenizer_config: Mapping[str, Any]) -> dict[str, Any]:
    return tokenizer_config.get(KEY) or tokenizer_record(())


def _round_as_json(entry: Round) -> dict[str, Any]:
    required = {"compressed": dict(entry.compressed), "tokens": list(map(_token_as_json, entry.tokens))}
    optional = {
        "pipeline": dict(entry.pipeline),
        "replaced": list(entry.replaced),
        "revived": list(entry.revived),
        "inserted": entry.inserted,
        "taken_back": list(entry.taken_back),
    }
    return required | {name: value for name, value in optional.items() if value}


def _read_token(saved: Mapping[str, Any]) -> NewToken:
    pieces = tuple(map(int, saved["pieces"].split()))
    return NewToken(saved["text"], saved["id"], saved["count"], pieces, saved["basis"])


def _token_as_json(token: NewToken) -> dict[str, Any]:
    pieces = " ".join(map(str, token.pieces))  # One string, since the file is written with one value a line.
    return {"text": token.text, "id": token.id, "count": token.count, "pieces": pieces, "basis": token.basis}

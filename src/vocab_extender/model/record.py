"""The record in a model's config: which new tokens it has rows for, and which old rows were untrained."""

from collections.abc import Collection, Sequence
from typing import Any

from ..results import NewToken
from ..tokenizer.record import KEY, VERSION, Trim, check_version, digest_of, read_trim


def read_model_trim(config: object) -> Trim | None:
    return read_trim(getattr(config, KEY, None))


def read_model_record(config: object) -> tuple[int, str]:
    """How many new tokens the model has rows for, and their digest."""
    record = getattr(config, KEY, None) or model_record(())
    check_version("The model's extension record", record["version"])
    return record["tokens"], record["digest"]


def read_untrained(config: object) -> frozenset[int]:
    """The old ids whose rows an extension found untrained. They keep training, and never start again."""
    return frozenset((getattr(config, KEY, None) or {}).get("untrained", ()))


def model_record(tokens: Sequence[NewToken], untrained: Collection[int] = ()) -> dict[str, Any]:
    record = {"version": VERSION, "tokens": len(tokens), "digest": digest_of(tokens)}
    return record | ({"untrained": sorted(untrained)} if untrained else {})

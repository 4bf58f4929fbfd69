"""Which columns of a split are read."""

from collections.abc import Sequence

from ..errors import VocabExtenderError
from .split import Split


def columns_to_audit(split: Split, named: Sequence[str] | None) -> list[str] | None:
    """The named columns, else all that hold text. None leaves that to be found out while reading."""
    if split.schema is None:
        return list(named) if named else None
    for name in named or ():
        if name not in split.text_columns:
            raise split.not_text(name)
    if not split.text_columns:
        raise split.no_text()
    return list(named or split.text_columns)


def columns_to_learn_from(split: Split, named: Sequence[str] | None, but: Sequence[str] = ()) -> list[str]:
    """The named columns, else those that are surely the model's text, never ids or labels."""
    if named:
        columns_to_audit(split, named)
        return [name for name in named if name not in but] or list(named)
    candidates = [name for name in split.text_columns if name not in but]
    if not candidates:
        raise split.no_text()
    if len(candidates) == 1:
        return candidates
    if "prompt" in candidates and "completion" in candidates:
        return ["prompt", "completion"]
    lists = [name for name in split.names if split.is_list(name)]
    if "tokens" in candidates and "tokens" in lists and len(lists) > 1 and "text" not in candidates:
        return ["tokens"]
    ask = f"Several columns hold text: {candidates}. Name those that the model reads, so that ids and labels do not "
    error = VocabExtenderError(f"{ask}become tokens, as in columns=[{candidates[0]!r}].")
    error.for_command = f"{ask}become tokens, as in --column {candidates[0]!r}."
    raise error

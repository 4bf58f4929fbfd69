"""Writing new tokens into the files that a tokenizer in Python has saved. A file's content gives its format."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from .sentencepiece_file import with_characters, with_pieces

Ids = Mapping[str, int]


def write_tokens(files: Collection[Path], old: Ids, new: Ids) -> None:
    """`new` has every token, with the `old` ones under their old ids.

    Where a list of tokens gives the ids, a SentencePiece model beside it only cuts the text.
    """
    has_list = False
    for file in files:
        if _write_json(file, old, new) or _write_lines(file, old, new):
            has_list = True
    words = [token for token in new if token not in old]
    for file in files:
        content = file.read_bytes()
        changed = with_characters(content, new, words) if has_list else with_pieces(content, old, new)
        if changed:
            file.write_bytes(changed)


def has_two_vocabularies(files: Collection[Path]) -> bool:
    """A translation model can have one vocabulary for each language."""
    tables = [table for file in files if _is_table(table := _json_in(file)) and "</s>" in table]
    return any(table != tables[0] for table in tables)


def _write_json(file: Path, old: Ids, new: Ids) -> bool:
    """Append to the file and return True, if it maps tokens to ids. MMS nests one such table for each language."""
    content = _json_in(file)
    candidates = [content, *content.values()] if isinstance(content, dict) else []
    tables = [table for table in candidates if _is_table(table) and table.items() <= old.items()]
    if not tables:
        return False
    table = max(tables, key=len)
    last = max(table.values())
    table |= {token: index for token, index in new.items() if index > last}
    file.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    return True


def _write_lines(file: Path, old: Ids, new: Ids) -> bool:
    """Append to the file and return True, if it has a token a line in id order. fairseq puts a count after each."""
    lines = file.read_bytes().decode(errors="replace").removesuffix("\n").split("\n")
    count = "" if lines[-1] in old else " 1"
    first, last = (old.get(line.rpartition(" ")[0] if count else line) for line in (lines[0], lines[-1]))
    if first is None or last is None or last - first != len(lines) - 1:
        return False
    lines += [token + count for token in sorted(new, key=new.__getitem__) if new[token] > last]
    file.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return True


def _json_in(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError:
        return None


def _is_table(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and all(type(index) is int for index in value.values())

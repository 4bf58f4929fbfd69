"""What is left out of files that travel with a model, since it quotes the user's data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .results import Extension, write_result


def save_beside_weights(extension: Extension, folder: Path, min_word_count: int, *, audit_only: bool = False) -> None:
    shared = without_private_text(extension.to_dict(), min_word_count)
    for token in shared["new_tokens"]:  # `compress=` can make a token of a word that occurs twice.
        if 0 < token["count"] < min_word_count and len(token["surface"] or token["text"]) > 1:
            token.update(text="…", surface="…", pieces=[])
    write_result(folder / "vocab_report.json", shared, extension.subject)
    write_result(folder / "vocab_report.html", shared["before"] if audit_only else shared, extension.subject)


def without_private_text(result: Mapping[str, Any], min_word_count: int) -> dict[str, Any]:
    """A result's dict without examples, and without words that were seen too rarely to become tokens."""
    shared = dict(result)
    for key in {"before", "after"} & shared.keys():
        shared[key] = without_private_text(result[key], min_word_count)
    for key in {"columns", "splits", "evals"} & shared.keys():
        shared[key] = {name: without_private_text(part, min_word_count) for name, part in result[key].items()}
    if "lost_words" in result:
        words = {word: count for word, count in result["lost_words"].items() if count >= min_word_count}
        shared["lost_words_truncated"] |= len(words) < len(result["lost_words"])
        shared["fragmentation"] = result["fragmentation"] | {"costliest_words": {}}
        shared |= {"lost_words": words, "examples": [], "erased_words": {}}
    if "skipped" in result:
        rare = {word for word in result["after"]["lost_words"] if len(word) > 1} - shared["after"]["lost_words"].keys()
        shared["skipped"] = [item | {"text": "…"} if item["text"] in rare else item for item in result["skipped"]]
    return shared

"""The words in --tokens-file: one on each line, in JSON, or in a table beside their counts."""

import csv
import re
from statistics import median

from ..._utils.messages import message
from ...errors import VocabExtenderError, warn
from ...options import USE_COMPRESS
from .headers import is_value
from .json_files import parse_json

Words = list[str] | dict[str, str | None]
_STARTS_AS_JSON = re.compile(r"""\s*(\[\s*[\[{]?|\{)\s*(".+"|'.+')""")
_WITH_COUNT = re.compile(r".*\S\s*[ ,;|](0\.)?\d+( [a-z]{1,4})?|\d+[ ,;|].+")  # jieba's lists end with a tag.
_HEADERS = {"word", "words", "token", "tokens", "term", "terms", "text", "0"}
_PLAIN_LIST = "Put one word on each line of a .txt file, or in a JSON list of strings."


def words_in(lines: list[str], suffix: str) -> Words:
    """A JSON object gives each word with its description."""
    filled = [line for line in lines if line.strip()]
    words: Words
    if not filled:
        words = []
    elif suffix in ("json", "jsonl", "ndjson") or _STARTS_AS_JSON.match("".join(filled[:4])):
        words = _from_json(lines, by_line=suffix in ("jsonl", "ndjson"))
    elif suffix in ("csv", "tsv") or any("\t" in line.strip() for line in filled):
        words = _from_table(lines, "," if suffix == "csv" else "\t")
    else:
        words = [line.strip() for line in filled]
        _check_no_counts(words)
        _check_no_title([line.strip() for line in lines])
    if not words:
        raise VocabExtenderError("it is empty. Put one word on each line.")
    return words


def _check_no_counts(lines: list[str]) -> None:
    below_any_header = lines[1:] if len(lines) > 2 else lines
    if len(lines) > 1 and all(map(_WITH_COUNT.fullmatch, below_any_header)):
        raise VocabExtenderError(
            f"its lines, such as {lines[-1]!r:.40}, could be words with their counts. Remove the counts, or, if the "
            "numbers belong to the words, put them in a JSON list of strings."
        )


def _check_no_title(lines: list[str]) -> None:
    """Every line becomes a token, so a first line that is unlike the others is not guessed at."""
    first, *rest = "\n".join(lines).strip().split("\n")
    if not (sizes := [len(line.split()) for line in rest if line]):
        return
    is_set_apart = len(sizes) > 1 and not rest[0] and "\n\n" not in "\n".join(rest).strip()
    size = len(re.sub(r" \d+$", "", first).split())  # A number is part of a name, as in "iPhone 15".
    is_longer = size > (median(sizes) if first[0].isupper() else max(sizes))
    is_marked = first.endswith((":", "：")) and not any(line.endswith(first[-1]) for line in rest)
    if is_set_apart or is_longer or is_marked or first.lower() in _HEADERS:
        raise VocabExtenderError(
            f"its first line, {first!r:.60}, could be a title. Remove it, and if it is a token, pass it with --token. "
            "Or put the tokens in a JSON list of strings."
        )


def _from_json(lines: list[str], *, by_line: bool) -> Words:
    if by_line:
        items = [parse_json(line, number) for number, line in enumerate(lines, 1) if line.strip()]
    else:
        items = parse_json("\n".join(lines))
    if isinstance(items, dict) and all(isinstance(value, int | float | str | None) for value in items.values()):
        return {word: value if isinstance(value, str) else None for word, value in items.items() if word}
    if isinstance(items, dict) and "model" in items and "added_tokens" in items:
        raise VocabExtenderError(message(f"it is a tokenizer's file. {USE_COMPRESS}"))
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise VocabExtenderError(
            f"its JSON is no list of words, and no object of words with counts or descriptions. {_PLAIN_LIST}"
        )
    return [item for item in items if item]


def _from_table(lines: list[str], default: str) -> list[str]:
    common = (mark for mark in "\t;,|" if 2 * sum(mark in line for line in lines) > sum(map(bool, lines)))
    try:
        parsed = list(csv.reader(lines, delimiter=next(common, default), skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise VocabExtenderError(f"its quotes do not enclose whole cells ({error}). {_PLAIN_LIST}") from None
    if len(parsed) < len(lines):
        raise VocabExtenderError(f"a quote in it is not closed on its line. {_PLAIN_LIST}")
    table = [[cell.strip() for cell in cells] for cells in parsed if "".join(cells).strip()]
    if len(set(map(len, table))) > 1:
        raise VocabExtenderError(f"its lines have different numbers of cells, as if below a title. {_PLAIN_LIST}")

    columns = [column for column in zip(*table, strict=True) if any(column)]
    counts = [column for column in columns if len(columns) > 1 and all(map(is_value, column[1:] or column))]
    texts = [column for column in columns if column not in counts]
    if len(texts) != 1:
        raise VocabExtenderError(
            f"it has {len(texts)} columns that hold more than numbers below the first line. Remove any title, and all "
            "columns but the words and their counts."
        )
    words = [word for word in texts[0] if word]
    if any(not is_value(column[0]) for column in counts):  # A header, such as "count" above the numbers.
        return [word for word in texts[0][1:] if word]
    if words[0].lower() in _HEADERS and all(column[0] in ("", "0", "1") for column in counts):  # As pandas names them.
        warn(f"{words[0]!r} was taken for the header of the tokens file. If it is a word to add, pass it with --token.")
        return words[1:]
    if not any(column[0] for column in counts):
        _check_no_title(["".join(cells[:1]).strip() for cells in parsed] if len(table[0]) == 1 else words)
    return words

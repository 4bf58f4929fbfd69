"""Files made from known lines are read with exactly the known loss, or refused with a flag that then works."""

import csv
import json
import random
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest
from helpers import make_tokenizer

WORDS = ["the", "dog", "fox", "lazy", "quick", "over"]
LOST = "žřñ🦊"  # The tokenizer has none of these, and the headers and titles have some.
HEADERS = [
    ("text", "label"),
    ("Review", "Stars"),
    ("věta", "štítek"),
    ("Text řádku", "Počet hvězd"),
    ("reseña", "año"),
    ("отзыв", "оценка"),
    ("评论内容", "标签"),
    ("ข้อความ", "คะแนน"),
    ("वाक्य", "अंक"),
    ("النص", "التقييم"),
]
TITLES = [[["My export"]], [["Přehled"]], [["Reviews, March; draft"]], [["Příloha 2"], ["2024-03-01"], []]]
TITLES += [[["Made by", "Jiří Novák"], []], [["三月的评论"], []]]
FORMATS = [("csv", ","), ("csv", ";"), ("csv", "|"), ("csv", "\t"), ("tsv", "\t"), ("tsv", "\t"), ("xlsx", "")]
FORMATS += [("txt", ""), ("jsonl", "")]


class Made(NamedTuple):
    name: str
    texts: list[str]
    flags: dict[str, str]
    """For each flag that a refusal may name, what the file's author would pass."""
    is_ordinary: bool


def sentence(rng, is_short):
    words = rng.choices(WORDS, k=rng.randint(1, 3) if is_short else rng.randint(5, 9))
    if rng.random() < 0.5:
        words[rng.randrange(len(words))] += rng.choice(LOST)
    return " ".join(words)


def make_file(rng):
    suffix, separator = rng.choice(FORMATS)
    name, is_short = f"made.{suffix}", rng.random() < 0.25
    texts = [sentence(rng, is_short) for _ in range(rng.randint(12, 30))]
    is_plain = suffix == "tsv" and rng.random() < 0.7  # Written by joining cells, with no quoting.
    has_strays, has_short_lines = is_plain and rng.random() < 0.6, is_plain and rng.random() < 0.5
    first, second = sorted(rng.sample(range(len(texts)), 2))
    if has_strays:
        texts[first], texts[second] = '"' + texts[first], texts[second] + rng.choice(['"', ""])
    elif not is_plain and rng.random() < 0.5:
        texts[first] += ', "the" dog; the | fox'
        texts[second] += "" if suffix == "txt" else "\nthe dog"
    if suffix in ("txt", "jsonl"):
        lines = texts if suffix == "txt" else [json.dumps({"věta": text, "n": 1}) for text in texts]
        Path(name).write_text("\n".join(lines), rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        return Made(name, texts, {}, is_ordinary=True)

    labels = rng.choice([None, ["0", "1"], ["0", "1", "NA"], ["dog", "fox"]])
    order = [0] if labels is None else [0, 1] if has_short_lines else rng.choice([[0, 1], [1, 0]])
    rows = [[(text, rng.choice(labels or [""]))[index] for index in order] for text in texts]
    for index in {first, *rng.sample(range(len(rows)), 2)} if has_short_lines else ():
        del rows[index][1:]
    header = rng.choice(HEADERS) if rng.random() < 0.7 else None
    title = rng.choice(TITLES) if header and rng.random() < 0.5 else []
    rows = title + ([[header[index] for index in order]] if header else []) + rows
    if suffix == "xlsx":
        pd.DataFrame([(row + [None] * 2)[:2] for row in rows]).to_excel(name, header=False, index=False)
    elif is_plain:
        Path(name).write_text("".join("\t".join(row) + "\n" for row in rows), "utf-8")
    else:
        with open(name, "w", encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16"]), newline="") as file:
            quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            csv.writer(
                file, delimiter=separator if labels else {"csv": ",", "tsv": "\t"}[suffix], quoting=quoting
            ).writerows(rows)

    flags = {
        "--no-header": "--no-header" if not header else f"--column={header[0]}" if title else "--header",
        "--no-quotes": "--no-quotes" if is_plain else "--quotes",
        "--delimiter": "--delimiter=" + separator,
    }
    is_title_plain = not title or not title[-1] or labels or header[0] == "text"  # Else it has the shape of a header.
    return Made(name, texts, flags, bool(header and is_title_plain and not (is_short or has_strays)))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.heavy
def test_a_file_is_read_with_its_known_loss_or_with_the_flag_that_its_refusal_names(run, seed):
    known = set("".join(make_tokenizer("bpe").get_vocab()))
    assert known.isdisjoint(LOST) and known.issuperset("".join(WORDS))
    for number in range(20 * seed, 20 * seed + 20):
        made = make_file(random.Random(number))
        command, unused = ["audit", made.name, "--tokenizer", "tok", "--json"], dict(made.flags)
        while (result := run(command))[0]:
            code, _, errors = result
            named = [flag for flag in unused if flag in errors]
            assert code == 2 and named and not made.is_ordinary, (number, command, errors)
            command.append(unused.pop(named[0]))
        report = json.loads(result[1])
        # Labels are text too, so only characters that they lack are compared.
        lost = {text: count for text, count in report["lost_characters"].items() if not text.isascii()}
        expected = Counter(re.findall(f"[{LOST}]", "".join(made.texts)))
        assert (report["num_rows"], lost) == (len(made.texts), expected), (number, command, result[2])

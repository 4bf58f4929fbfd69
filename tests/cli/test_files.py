"""The same examples, saved in each way that a spreadsheet, pandas or `datasets` offers, give the same counts."""

import csv
import json
from pathlib import Path

import pandas as pd
import pytest
from datasets import Dataset
from helpers import make_tokenizer

from vocab_extender import audit

TEXTS = ["ř, a", 'say "ñ"', "two\nlines ž", "2020-01-01", "007", "a\tb; c|d", '"quoted"', "plain"]
FRAME = pd.DataFrame({"text": TEXTS, "label": range(len(TEXTS)), "score": 0.5, "flag": True})


def counts(report):
    return [report[name] for name in ("num_rows", "num_rows_with_loss", "num_characters", "lost_characters")]


def audited(run, arguments):
    code, output, errors = run(f"audit {arguments} --tokenizer tok --json")
    assert code == 0, errors
    return json.loads(output)


WRITERS = {
    **{
        f"{o}.json": lambda p, o=o: FRAME.to_json(p, orient=o)
        for o in ("columns", "index", "records", "split", "table", "values")
    },
    **{
        f"ds-{o}.json": lambda p, o=o: Dataset.from_pandas(FRAME).to_json(p, orient=o, lines=False)
        for o in ("records", "split", "columns")
    },
    "indented.json": lambda p: FRAME.to_json(p, indent=2),
    "named-index.json": lambda p: FRAME.set_axis(list("abcdefgh")).to_json(p),
    "series.json": lambda p: FRAME["text"].to_json(p),
    "series-split.json": lambda p: FRAME["text"].to_json(p, orient="split"),
    "lists.json": lambda p: Path(p).write_text(json.dumps(FRAME.to_dict("list"))),
    "wrapped.json": lambda p: Path(p).write_text(json.dumps({"version": "1", "data": FRAME.to_dict("records")})),
    "lines.json": lambda p: Dataset.from_pandas(FRAME).to_json(p),
    "strings.jsonl": lambda p: Path(p).write_text("\n".join(map(json.dumps, TEXTS))),
    "index.csv": FRAME.to_csv,
    "index.csv.zip": FRAME.to_csv,
    "series.csv": lambda p: pd.Series(TEXTS).to_csv(p),
    "no-header.csv": lambda p: FRAME.to_csv(p, header=False, index=False),
    "all-quoted.csv": lambda p: FRAME.to_csv(p, index=False, quoting=csv.QUOTE_ALL),
    "european.csv": lambda p: FRAME.to_csv(p, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n"),
    "bars.csv": lambda p: FRAME.to_csv(p, sep="|"),
    "hint.csv": lambda p: Path(p).write_text("sep=;\n" + FRAME.to_csv(sep=";", index=False), "utf-8"),
    "wide.csv": lambda p: FRAME.to_csv(p, encoding="utf-16"),
    "excel.txt": lambda p: FRAME.to_csv(p, sep="\t", index=False, encoding="utf-16", lineterminator="\r\n"),
    "a.tsv": lambda p: FRAME.to_csv(p, sep="\t"),
    "one.tsv": lambda p: FRAME["text"].to_csv(p, sep="\t", index=False),
    "a.xlsx": FRAME.to_excel,
    "a.feather": FRAME.to_feather,
    "category.parquet": FRAME.astype({"text": "category"}).to_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_way_of_saving_gives_the_same_counts(run, name):
    WRITERS[name](name)
    assert counts(audited(run, name)) == counts(audit(TEXTS, make_tokenizer("bpe")).to_dict())


@pytest.mark.parametrize(
    ("name", "content", "flags", "texts"),
    [
        ("a.tsv", 'text\n"ř\nplain\nñ"\n', "", ['"ř', "plain", 'ñ"']),
        ("a.tsv", 'text\n"ř\nplain\nñ"\n', "--quotes", ["ř\nplain\nñ"]),
        ("a.tsv", 'text\tn\n"ř\t1\nplain\t0\nñ"\t1\n', "", ['"ř', "plain", 'ñ"']),
        ("a.tsv", 'n\ttext\n1\t"ř" he said\n0\ta, b\n', "", ['"ř" he said', "a, b"]),
        ("a.csv", "1,Dvořák wrote it\n0,plain words\n", "", ["Dvořák wrote it", "plain words"]),
        ("a.csv", "Dvořák wrote it\nplain words\n", "--no-header", ["Dvořák wrote it", "plain words"]),
        ("a.csv", "věta\nplain words\n", "--header", ["plain words"]),
        ("a.csv", "句子,标签\nž,1\n", "", ["ž"]),
        ("a.jsonl", '{"text": "ř"}', "", ["ř"]),
        ("a.jsonl", '{"text": "a"}\n{"text": ["ř"]}\n{"text": 7}', "", ["a", "ř", None]),
        ("a.json", '{"train": [{"q": "ř"}], "test": [{"q": "a"}]}', "--split train", ["ř"]),
        ("a.json", '{"x": {"q": "ř"}, "y": {"q": "a"}}', "--column q", ["ř", "a"]),
    ],
)
def test_a_file_is_read_as_it_was_meant(run, name, content, flags, texts):
    Path(name).write_text(content, encoding="utf-8")
    assert counts(audited(run, f"{name} {flags}")) == counts(audit(texts, make_tokenizer("bpe")).to_dict())


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("a.csv", "Dvořák wrote it\nplain words\n", "--no-header"),
        ("a.csv", "good film,pos\nfine,pos\n", "--no-header"),
        ("a.json", '{"train": [{"q": "ř"}], "test": [{"q": "a"}]}', "--split"),
        ("a.json", '{"x": {"q": "ř"}, "y": {"q": "a"}}', "--column"),
    ],
)
def test_an_ambiguous_file_gets_one_line_that_names_the_flag(run, name, content, says):
    Path(name).write_text(content, encoding="utf-8")
    code, _, errors = run(f"audit {name} --tokenizer tok")
    assert (code, errors.count("\n")) == (2, 1) and says in errors


@pytest.mark.parametrize("size", [3000, pytest.param(900_000, marks=pytest.mark.slow)])
def test_a_key_that_first_appears_on_the_last_line_is_read(run, size):
    Path("a.jsonl").write_text('{"text": "a"}\n' * size + '{"text": "a", "note": "ř"}\n', encoding="utf-8")
    assert counts(audited(run, "a.jsonl")) == [size + 1, 1, size + 2, {"ř": 1}]

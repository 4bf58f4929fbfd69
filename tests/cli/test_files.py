"""The same examples, saved in each way that a spreadsheet, pandas or `datasets` offers, give the same counts."""

import csv
import json
import shutil
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from datasets import Dataset
from helpers import make_model, make_tokenizer, python

from vocab_extender import audit
from vocab_extender.cli.readers.dataset import _naming_in_errors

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
        ("a.tsv", 'text\n"ř\nplain\nñ"\n', "--no-quotes", ['"ř', "plain", 'ñ"']),
        ("a.tsv", 'text\n"ř\nplain\nñ"\n', "--quotes", ["ř\nplain\nñ"]),
        ("a.tsv", 'n\ttext\n1\t"ř" he said\n0\ta, b\n', "", ['"ř" he said', "a, b"]),
        ("a.csv", "the dog ran\nthe ž dog\n", "", ["the dog ran", "the ž dog"]),
        ("a.csv", "ž,NA\ndog,1\nfox,0\n", "", [["ž", "NA"], ["dog", "1"], ["fox", "0"]]),
        (
            "a.csv",
            "the dog | the fox\nthe fox | ž\n",
            "--delimiter , --no-header",
            ["the dog | the fox", "the fox | ž"],
        ),
        ("a.csv", "句子,标签\nž,1\n", "", ["ž"]),
        ("a.tsv", "good day\tahoj\nthank you\tdík\n", "--no-header", [["good day", "ahoj"], ["thank you", "dík"]]),
        ("a.tsv", "source\ttarget\nthank you\tdík\n", "", [["thank you", "dík"]]),
        ("a.tsv", 'My export\ntext\tn\n"ř\t1\nplain\t0\nñ"\t1\n', "", ['"ř', "plain", 'ñ"']),
        ("a.csv", "type,body\ntext,hello\nimage,ř\n", "", [["text", "hello"], ["image", "ř"]]),
        ("a.csv", "Item kind,Body\nimage,ř\ntext,hello\n", "--header", [["image", "ř"], ["text", "hello"]]),
        ("a.csv", "said,stars\nř,1\na,NA\nb,2\n", "", [["ř", "1"], ["a", "NA"], ["b", "2"]]),
        ("a.csv", "review\ngood\nř is fine\n", "", ["good", "ř is fine"]),
        ("a.csv", "Review\ngood\nř is fine\n", "--header", ["good", "ř is fine"]),
        ("a.csv", "My export\nReview\n我去\n你好\n", "", ["我去", "你好"]),
        ("a.tsv", "Said\na, b\nc, ř\ne, f\n", "--header", ["a, b", "c, ř", "e, f"]),
        ("a.csv", "My export\nvěta\nř is fine\nso is this\n", "--column věta", ["ř is fine", "so is this"]),
        ("a.csv", "My export\nreview\nř\nfine\n", "--column review", ["ř", "fine"]),
        ("a.csv", "My export\n\nreview\nř\nfine\n", "", ["ř", "fine"]),
        ("a.csv", "text,n\na,१२३\nb,٤٥\n", "", [["a", "१२३"], ["b", "٤٥"]]),
        ("a.csv", "संख्या\n१२३\n४५\n", "", ["१२३", "४५"]),
        ("a.jsonl", '{"text": "ř", "score": NaN}\n{"text": NaN, "score": -Infinity}', "", ["ř", None]),
        ("a.json", '[{"text": "ř", "score": NaN}]', "", ["ř"]),
        ("a.jsonl", '{"text": "ř"}', "", ["ř"]),
        ("a.jsonl", '{"text": "a"}\n{"text": ["ř"]}\n{"text": 7}', "", ["a", "ř", None]),
        ("a.json", '{"train": [{"q": "ř"}], "test": [{"q": "a"}]}', "--split train", ["ř"]),
        ("a.json", '{"x": {"q": "ř"}, "y": {"q": "a"}}', "--column q", ["ř", "a"]),
        ("a.json", '{"data": [{"text": "ř"}], "ids": ["d1"], "version": "1"}', "", ["ř"]),
        ("a.json", '{"review": ["ř", "a"], "train": [true, false]}', "", ["ř", "a"]),
        ("a.json", '{"train": ["ř", "a"], "test": ["ñ", "b"]}', "--split train", ["ř", "a"]),
        ("a.json", '{"version": "1", "said": ["ř", "a"]}', "--split said --column said", ["ř", "a"]),
        ("a.json", '{"labels": ["ñ"], "data": [{"q": "ř"}, {"q": "a"}]}', "--split data", ["ř", "a"]),
        ("a.csv", ",count\nř is fine,2\nso is this,1\n", "", ["ř is fine", "so is this"]),
        ("a.csv", ",text\n0,007\n1,008\n", "", ["007", "008"]),
        ("a.csv", ",0\n0,007\n1,008\n", "", ["007", "008"]),
        ("a.tsv", 'n\ttext\n1\t"ř\n0\tplain\n1\tñ"\n \n', "", ['"ř', "plain", 'ñ"']),
        ("a.csv", "Questions\ntext;label\nř is fine;0\nso is this;1\n", "", ["ř is fine", "so is this"]),
        ("a.csv", 'id;text\n1;"ř\nAnswer\nno"\n2;plain\n', "", ["ř\nAnswer\nno", "plain"]),
        ("a.csv", "code\nint a;\nint b;\nreturn a;\n", "--header", ["int a;", "int b;", "return a;"]),
    ],
)
def test_a_file_is_read_as_it_was_meant(run, name, content, flags, texts):
    Path(name).write_text(content, encoding="utf-8")
    expected = audit([{"text": text} for text in texts], make_tokenizer("bpe"))
    assert counts(audited(run, f"{name} {flags}")) == counts(expected.to_dict())


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("a.csv", "Dvořák wrote it\nplain words\n", "--no-header"),
        ("a.csv", "the dog | the fox\nthe fox | ž\n", "--delimiter"),
        ("a.csv", "My export\nvěta\nř is fine\nso is this\n", "--column"),
        ("a.csv", "ž ran over the dog\n\nfine\nthe dog ran far\nthe fox ran far\n", "--no-header"),
        ("a.csv", "ž\nř\ntext\ndog\nfox\n", "--no-header"),
        ("a.csv", 'n,text\n1,"ř\n0,plain\n1,ñ"\n', "--no-quotes"),
        ("a.tsv", 'text\n"ř\nplain\nñ"\n', "--no-quotes"),
        ("a.tsv", 'text\tn\na\t1\n"ř\nplain\nñ"\t1\n', "--no-quotes"),
        ("a.json", '{"labels": ["ñ"], "data": [{"q": "ř"}, {"q": "a"}]}', "--split"),
        ("a.tsv", "good morning\tguten Morgen\nthank you\tdanke schön\n", "--no-header"),
        ("a.tsv", "hello\tčau\ngood morning\tdobré ráno\nyes\tano\n", "--no-header"),
        ("a.csv", "Dvořák wrote it\nplain\nmore words\n", "--no-header"),
        ("a.json", '{"train": [{"q": "ř"}], "test": [{"q": "a"}]}', "--split"),
        ("a.json", '{"x": {"q": "ř"}, "y": {"q": "a"}}', "--column"),
        ("a.json", '{"train": ["ř"], "test": ["a"]}', "--split"),
        ("a.json", '{"said": ["ř", "a"], "labels": [{"name": "neg"}]}', "--split"),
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


def test_a_long_list_in_one_example_is_pointed_out(run):
    Path("a.json").write_text(json.dumps({"version": "1", "said": TEXTS * 2}))
    code, _, errors = run("audit a.json --tokenizer tok")
    assert code == 0 and "If 'said' holds the examples, name it with --split" in errors


def test_a_split_that_the_file_lacks_is_refused(run):
    Path("a.json").write_text('{"test": [{"q": "a"}]}')
    code, _, errors = run("audit a.json --split train --tokenizer tok")
    assert code == 2 and "['test']" in errors and run("audit a.json --split test --tokenizer tok")[0] == 0


@pytest.mark.parametrize("data", ["data", "data/*"])
def test_a_report_or_plan_beside_the_data_is_not_read_as_data(run, data):
    Path("data").mkdir()
    FRAME.to_json("data/a.json", orient="records")
    for command in "audit --output data/r.json", "audit --output data/r.html", "extend --save-plan data/p.json":
        assert run(f"{command} {data} --tokenizer tok")[0] == 0
    assert counts(audited(run, data)) == counts(audit(TEXTS, make_tokenizer("bpe")).to_dict())


def test_a_zip_is_read_by_its_one_file_and_several_are_named(run):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.mkdir("data")
        archive.writestr("__MACOSX/data/._a.jsonl", "\0")
        archive.writestr("data/a.jsonl", FRAME.to_json(orient="records", lines=True))
    assert counts(audited(run, "a.zip")) == counts(audit(TEXTS, make_tokenizer("bpe")).to_dict())
    with zipfile.ZipFile("a.zip", "a") as archive:
        archive.writestr("more.txt", "ř")
    code, _, errors = run("audit a.zip --tokenizer tok")
    assert code == 2 and "2 files, ['data/a.jsonl', 'more.txt']" in errors


@pytest.mark.parametrize("name", ["data", "data[1]"])
def test_a_folder_is_read_as_its_files_are_and_those_in_no_split_are_named(run, name):
    (folder := Path(name)).mkdir()
    (folder / "README.md").write_text("About ø", "utf-8")
    FRAME.to_csv(folder / "a.csv", sep=";")
    (folder / "b.csv").write_text("text\nð", "utf-8")
    (folder / "empty.csv").touch()
    (folder / "LICENSE.txt").write_text("©", "utf-8")
    assert counts(audited(run, name)) == counts(audit([*TEXTS, "ð"], make_tokenizer("bpe")).to_dict())
    (folder / "a.csv").rename(folder / "train.csv")
    with zipfile.ZipFile(folder / "test.zip", "w") as archive:
        archive.writestr("a.jsonl", '{"text": "þ"}')
    assert "['LICENSE.txt', 'b.csv'] are in no split" in run(f"audit {name} --tokenizer tok")[2]
    assert audited(run, f"{name} --split test")["num_rows"] == 1
    assert counts(audited(run, f"{name} --split train")) == counts(audit(TEXTS, make_tokenizer("bpe")).to_dict())


def test_a_folder_of_documents_is_read_whole_and_a_bad_one_is_named(run):
    Path("data").mkdir()
    for number, text in enumerate(texts := ["ř a", "b ñ", "c"]):
        Path(f"data/{number}.txt").write_text(text, "utf-16" if number % 2 else "utf-8")
    assert counts(audited(run, "data")) == counts(audit(texts, make_tokenizer("bpe")).to_dict())
    Path("data/bad.txt").write_text("déjà vu", "cp1252")
    assert "bad.txt: it is not utf-8" in run("audit data --tokenizer tok")[2]


def test_a_folder_of_shards_may_differ_in_its_labels_and_be_sliced(run):
    Path("data").mkdir()
    FRAME.assign(label=1).to_parquet("data/a.parquet")
    FRAME.assign(label=1.0).to_parquet("data/b.parquet")
    Path("data/stats.json").write_text('{"rows": 1}')
    assert audited(run, "data")["num_rows"] == 2 * len(TEXTS)
    Path("tables").mkdir()
    FRAME.to_csv("tables/train.csv", index=False)
    assert audited(run, "tables --split train[:2]")["num_rows"] == 2


def test_a_clone_of_a_hub_dataset_is_read_as_its_card_says(run):
    Path("data").mkdir()
    Path("data/README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: a.parquet\n---\n")
    for name in "a", "b":
        FRAME.to_parquet(f"data/{name}.parquet")
    assert audited(run, "data --streaming")["num_rows"] == len(TEXTS)


@pytest.mark.parametrize("note", ["notes.txt", "test-notes.txt", "copy.xlsx"])
def test_a_folder_of_several_formats_is_read_only_as_the_flag_says(run, note):
    Path("data").mkdir()
    FRAME.to_csv("data/reviews.csv", index=False)
    for name in "license.txt", note:
        Path("data", name).write_text("the dog ran")
    code, _, errors = run("audit data --tokenizer tok")
    assert code == 2 and "--format csv" in errors
    assert counts(audited(run, "data --format csv")) == counts(audit(TEXTS, make_tokenizer("bpe")).to_dict())


def test_shards_that_the_flag_chooses_are_read_though_other_files_are_more(run):
    Path("data").mkdir()
    FRAME.to_parquet("data/a.parquet")
    for name in "abc":
        Path(f"data/{name}.csv").write_text("text\nthe dog")
    assert audited(run, "data --format parquet")["num_rows"] == len(TEXTS)


@pytest.mark.downloads
def test_t5_loses_the_first_line_of_a_table_without_a_header(run):
    lines = ["žluť dog ran far,NA", *(f"the dog ran far {number} times,{number % 2}" for number in range(30))]
    Path("a.csv").write_text("\n".join(lines), encoding="utf-8")
    command = "audit a.csv --tokenizer google-t5/t5-small --min-coverage 1 --json"
    code, _, errors = run(command)
    assert code == 2 and "--no-header" in errors
    code, output, _ = run(f"{command} --no-header")
    assert (code, json.loads(output)["num_rows"], json.loads(output)["num_rows_with_loss"]) == (1, 31, 1)


@pytest.mark.parametrize("command", ["extend --compress 5 --dry-run --tokenizer tok", "trim --model tok --output out"])
def test_a_line_in_doubt_stops_a_command_that_learns_from_all_text(run, command):
    make_model(make_tokenizer("bpe")).save_pretrained("tok")
    Path("a.csv").write_text("the dog ran\nthe ž dog\n", encoding="utf-8")
    assert run("extend a.csv --dry-run --tokenizer tok")[0] == 0
    code, _, errors = run(f"{command} a.csv")
    assert code == 2 and "--no-header" in errors and run(f"{command} a.csv --no-header")[0] == 0


def test_a_line_in_doubt_matters_if_any_of_the_tokenizers_loses_it(run):
    make_tokenizer("fallback").save_pretrained("other")
    Path("a.csv").write_text("the ž dog\nthe dog ran\n", encoding="utf-8")
    assert run("audit a.csv --tokenizer other")[0] == 0 and run("audit a.csv --tokenizer other --tokenizer tok")[0] == 2


def test_parquet_from_a_newer_writer_is_read(run):
    """pandas 3.1 wrote it with pyarrow 27. pyarrow 19.0.0 cannot read its size statistics."""
    shutil.copy(Path(__file__).with_name("from-pandas.parquet"), "a.parquet")
    assert counts(audited(run, "a.parquet")) == [2, 1, 8, {"ř": 1}]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("depth", [200, 2000])
def test_json_that_is_nested_too_deep_gets_its_cause(run, name, depth):
    Path(name).write_text(f'{{"text": {"[" * depth}"a"{"]" * depth}}}\n' * 2)
    code, _, errors = run(f"audit {name} --tokenizer tok")
    assert (code, errors.count("\n")) == (2, 1) and "nested more than 100 deep" in errors


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("My export\ntext\na\n", "['My export'] is not data"),
        ("hello\tčau\nhow are you today\tjak se dnes máš\n", "--no-header"),
    ],
)
def test_a_line_that_is_skipped_on_a_guess_is_named(run, content, says):
    Path("a.tsv").write_text(content, encoding="utf-8")
    code, _, errors = run("audit a.tsv --tokenizer tok")
    assert code == 0 and says in errors


@pytest.mark.downloads
@pytest.mark.parametrize("digits", ["१२३", "١٢٣"])
def test_t5_loses_a_column_of_other_digits(run, digits):
    Path("a.csv").write_text(f"text,amount\nhello,{digits}\n", encoding="utf-8")
    output = run("audit a.csv --tokenizer google-t5/t5-small --json")[1]
    assert json.loads(output)["lost_characters"] == dict.fromkeys(digits, 1)


@pytest.mark.parametrize(
    ("name", "start", "separator", "end"), [("a.jsonl", "", "\n", ""), ("a.json", "[", ",\n", "]")]
)
def test_half_of_a_character_is_named_by_its_line(run, name, start, separator, end):
    lines = [r'{"text": "\ud83d\ude00"}', r'{"text": "\\ud83d"}', r'{"text": "cut \ud83d"}']
    Path(name).write_text(start + separator.join(lines) + end)
    code, _, errors = run(f"audit {name} --tokenizer tok")
    assert code == 2 and r"line 3 holds the lone surrogate \ud83d" in errors and "--encoding" not in errors


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit.")
def test_an_object_with_500_keys_is_read_within_5_gb_of_address_space(run):
    Path("a.json").write_text(json.dumps({f"key{index}": "a ř 🦊" for index in range(500)}))
    limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (5_000_000 << 10,) * 2)"
    script = f"{limit}; from vocab_extender.cli.app import main; main()"
    output = python("-c", script, "audit", "a.json", "--tokenizer", "tok", "--json")
    assert json.loads(output)["lost_characters"] == {"ř": 500, "🦊": 500}


def test_running_out_of_memory_is_not_blamed_on_the_file():
    with pytest.raises(MemoryError), _naming_in_errors("a.csv", "utf-8"):
        bytearray(1 << 60)

import csv
import gzip
import importlib.metadata
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset, DatasetDict
from helpers import BERT, CLEAN, LOSSY, T5, make_model, make_tokenizer, python, round_trip
from transformers import AutoTokenizer, LlamaForSequenceClassification

from vocab_extender import audit

TEXTS = [*LOSSY, *CLEAN, "NA", "null", "007", 'a "b"; c']
LINES = "\n".join(TEXTS) + "\n"
JSON_LINES = "".join(json.dumps({"text": text, "label": 1}, ensure_ascii=False) + "\n" for text in TEXTS)


def table(delimiter=",", header=("text", "label")):
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter).writerows([header, *([text, 1][: len(header)] for text in TEXTS)])
    return output.getvalue()


def expected():
    return audit(TEXTS, make_tokenizer("bpe")).to_dict()


FILES = {
    "a.txt": LINES,
    "a.TXT": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "a.txt.gz": gzip.compress(LINES.encode()),
    "a[1].txt": LINES,
    "a.csv": table(),
    "one.csv": table(header=["text"]),
    "semicolons.CSV": "\ufeff\n" + table(";", (" Text", "LABEL")) + ";\n\n",
    "a.tsv": table("\t"),
    "a.jsonl": JSON_LINES,
    "b.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n").replace('"text"', '"TEXT"'),
    "a.jsonl.GZ": gzip.compress(JSON_LINES.encode()),
    "a.json": "\ufeff" + json.dumps([{"text": text} for text in TEXTS], indent=1),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_gives_the_librarys_report(run, name):
    content = FILES[name]
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    code, output, _ = run(f"audit {name} --tokenizer tok --json")
    assert (code, json.loads(output)) == (0, expected())


def test_parquet_arrow_folders_globs_and_encodings_give_it_too(run):
    dataset = Dataset.from_dict({"text": TEXTS})
    dataset.to_parquet("a.parquet")
    DatasetDict(dev=dataset).save_to_disk("saved")
    dataset.select(range(3)).to_json("part1.jsonl")
    dataset.select(range(3, len(TEXTS))).to_csv("part2.csv")
    Path("wide.csv").write_text(table(), encoding="utf-16")
    for data in "a.parquet", "saved --split dev", "saved/dev/*.arrow", "part*", "wide.csv --encoding utf-16":
        assert json.loads(run(f"audit {data} --tokenizer tok/tokenizer.json --json")[1]) == expected()


@pytest.mark.slow
def test_the_installed_command_reads_standard_input_and_shows_progress_apart(run):
    command = [Path(sys.executable).with_name("vocab-extender"), "audit", "-", "--tokenizer", "tok", "--json"]
    environment = {"HF_DATASETS_DISABLE_PROGRESS_BARS": "0", "HOME": str(Path.cwd())}
    done = subprocess.run(command, input=LINES.encode(), capture_output=True, env=environment, check=True)
    assert json.loads(done.stdout) == expected() and b"Auditing" in done.stderr


def test_help_imports_nothing_heavy():
    script = (
        "import sys, vocab_extender.cli.app; print({'torch', 'datasets', 'transformers', 'numpy'} & set(sys.modules))"
    )
    assert python("-c", script).strip() == "set()"


def test_the_gate_sets_the_exit_code_and_reports_are_written(run):
    assert run("audit data.txt --tokenizer tok --min-coverage 0.2 --output r.json")[0] == 0
    code, output, errors = run("audit data.txt --tokenizer tok --min-coverage 0.9 --output r.HTML")
    assert code == 1 and "under --min-coverage" in errors
    assert "⟦ž⟧lu⟦ť⟧" in output and "U+017E LATIN SMALL LETTER Z WITH CARON" in output
    assert json.loads(Path("r.json").read_bytes()) == expected()
    assert Path("r.HTML").read_bytes().startswith(b"<!doctype html>")


def test_tokenizers_are_compared_side_by_side(run):
    make_tokenizer("fallback").save_pretrained("other")
    output = run("audit data.txt --tokenizer tok --tokenizer other --output r.html")[1]
    line = next(line for line in output.splitlines() if "Rows with unknown text" in line)
    assert line.split()[-2:] == [str(expected()["num_rows_with_loss"]), "0"]
    assert "2 tokenizers compared" in Path("r.html").read_text(encoding="utf-8")


@pytest.mark.heavy
def test_extend_writes_a_stock_folder_with_the_models_class_and_type(run):
    config = make_model(make_tokenizer("bpe")).config
    LlamaForSequenceClassification(config).to(torch.bfloat16).save_pretrained("tok")
    assert run("extend data.txt --model tok --output out --dry-run")[0] == 0 and not Path("out").exists()
    assert run("extend data.txt --model tok --output out --token zorb")[0] == 0
    tokenizer, model = (
        AutoTokenizer.from_pretrained("out"),
        LlamaForSequenceClassification.from_pretrained("out", dtype="auto"),
    )
    assert [round_trip(tokenizer, text) for text in TEXTS] == TEXTS and tokenizer.tokenize("zorb") == ["▁zorb"]
    assert (model.dtype, model.config.vocab_size) == (torch.bfloat16, len(tokenizer))
    assert torch.equal(
        model.score.weight, LlamaForSequenceClassification.from_pretrained("tok", dtype="auto").score.weight
    )

    assert run("extend data.txt --tokenizer tok --output out")[0] == 2
    assert run("extend missing.txt --tokenizer tok --output out --overwrite")[0] == 2
    assert Path("out/model.safetensors").exists()
    assert run("extend data.txt --tokenizer tok --output out --overwrite")[0] == 0
    assert Path("out/model.safetensors").exists()
    assert sorted(path.name for path in Path().iterdir()) == ["data.txt", "out", "tok"]


@pytest.mark.parametrize(
    ("command", "content", "says"),
    [
        ("audit missing.csv", None, "no file missing.csv"),
        ("audit f.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "f.jsonl: line 3"),
        ("audit f.jsonl", b'{"text": "a"}\n{"text": nope}\n', "line 2"),
        ("audit f.csv", b"text,label\na,1\nb,c,2\n", "line 3 has more cells"),
        ("audit f.csv", b'text,label\n"a"b,1\n', "line 2 is broken"),
        ("audit f.csv", b"text\na, b\nc, d\n", "line 2 has more cells"),
        (
            "audit f.txt",
            "café".encode("cp1252"),
            "f.txt: it is not utf-8 text. Name its encoding with --encoding",
        ),
        ("audit f.txt", b"\n\n", "empty"),
        ("audit f.csv", b"text\n", "empty"),
        ("audit f.xlsx", b"PK", "--format"),
        ("audit f.parquet", b"not parquet", "Cannot read f.parquet"),
        ("audit data.txt --encoding nope", None, "unknown encoding"),
        ("audit data.txt --column body", None, "no column 'body'. The columns are ['text']"),
        ("audit data.txt --min-coverage 99", None, "from 0 to 1"),
        ("audit data.txt --output data.txt/r.json", None, "Cannot write"),
        ("extend f.csv --header --dry-run", b"a,b\nx,y\n", "--column a --column b"),
        ("extend data.txt --model ./no/such/model --output out", None, "Cannot load the model"),
        ("extend data.txt --output data.txt/out", None, "Cannot write"),
        ("extend --output out", None, "nothing to add"),
        ("extend --plan data.txt --output out", None, "damaged"),
        ("extend --tokens-file missing.txt --output out", None, "Cannot read missing.txt"),
        ("extend data.txt --output . --overwrite", None, "replaces only a saved model"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(run, command, content, says):
    if content is not None:
        Path(command.split()[1]).write_bytes(content)
    code, output, errors = run(f"{command} --tokenizer tok")
    assert (code, output, errors.count("\n")) == (2, "", 1) and says in errors
    assert not Path("out").exists()


def test_a_plan_is_saved_for_review_and_applied_later(run):
    make_model(make_tokenizer("bpe")).save_pretrained("tok")
    Path("words.txt").write_text("\ufeffzorb\r\n\r\n lazy dog \r\n", encoding="utf-8")
    choose = "data.txt --tokens-file words.txt --exclude 🦊"
    code, output, errors = run(f"extend {choose} --tokenizer tok --save-plan plan.json")
    assert code == 0 and "would be added" in output and "lazy dog" in output and errors == "Wrote plan.json\n"
    assert run("extend --plan plan.json --model tok --output a")[0] == run(f"extend {choose} --model tok --output b")[0]
    for name in "tokenizer.json", "model.safetensors":
        assert Path("a", name).read_bytes() == Path("b", name).read_bytes()
    assert AutoTokenizer.from_pretrained("a").tokenize("zorb 🦊") == ["▁zorb", "▁", "<unk>"]


def test_words_are_added_with_no_data(run):
    assert run("extend --token zorb --tokenizer tok --output out")[0] == 0
    assert AutoTokenizer.from_pretrained("out").tokenize("zorb") == ["▁zorb"]


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "text", "flag"), [(BERT, "bán nhà, bàn nhà", "marks"), (T5, "if a:\n  b", "whitespace")]
)
def test_the_gate_counts_erasure_that_extend_then_repairs(run, name, text, flag):
    Path("d.jsonl").write_text(json.dumps({"text": text}))
    assert run(f"audit d.jsonl --tokenizer {name} --min-coverage 0.5")[0] == 1
    for folder, more, code in ("kept", "", 0), ("erased", f"--no-keep-{flag}", 1):
        assert run(f"extend d.jsonl --tokenizer {name} --output {folder} {more}")[0] == 0
        assert run(f"audit d.jsonl --tokenizer {folder} --min-coverage 0.5")[0] == code


def test_the_version_is_the_packages(run):
    assert run("--version")[:2] == (0, f"vocab-extender {importlib.metadata.version('vocab-extender')}\n")

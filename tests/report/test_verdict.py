"""An audit ends with what to do, and its line runs as it stands."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict
from helpers import CLEAN, LOSSY, T5, XLMR, in_examples, load, make_model, make_tokenizer, round_trip

from vocab_extender import VocabExtenderError, audit, extend
from vocab_extender._utils.messages import for_command, message, quoted
from vocab_extender.cli.app import main
from vocab_extender.report.verdict import steps_for

TABLE = {"id": ["ø1", "ø2", "ø3", "ø4"], "my text": LOSSY}
pytestmark = pytest.mark.filterwarnings("ignore")


def printed(capsys, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["vocab-extender", *arguments])
    with pytest.raises(SystemExit, match="0"):
        main()
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "dataset", [LOSSY, Dataset.from_dict(TABLE), DatasetDict(validation=Dataset.from_dict(TABLE))], ids=type
)
def test_the_line_for_python_repairs_all(dataset, tokenizer):
    model = make_model(tokenizer)
    line = str(audit(dataset, tokenizer)).splitlines()[-1].strip()
    exec(line, {"extend": extend, "dataset": dataset, "tokenizer": tokenizer, "model": model})
    after = audit(dataset, tokenizer)
    assert after.num_rows_with_loss == 0 and "Extend." not in str(after)


def test_clean_text_gets_no_advice_and_no_figures_that_say_nothing():
    tokenizer = make_tokenizer("bpe")
    text = str(audit(CLEAN[:3], tokenizer))
    assert text.endswith("Nothing. This tokenizer suits your text.") and "UNK" not in text and "erasure" not in text
    assert str(extend(CLEAN[:3], tokenizer)).startswith("vocab-extender: no tokens to add")


def test_text_that_is_cut_finely_is_shortened_by_what_the_step_says():
    tokenizer, dataset = make_tokenizer("fallback"), in_examples("किताब पढ़ो")
    *text, line = str(audit(dataset, tokenizer)).splitlines()
    promised = int(" ".join(text).split("gets about ")[1].split("%")[0])
    extension = eval(line, {"extend": extend}, {"dataset": dataset, "tokenizer": tokenizer, "model": None})
    assert 10 < promised <= 100 * extension.compression_curve[-1][1]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="It runs bash")
def test_the_printed_command_runs_in_a_shell_whatever_the_file_is_called(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name, tokenizer = "my $(touch oops) 'data'\n" + "long " * 30 + ".dat", make_tokenizer("bpe")
    Dataset.from_dict(TABLE).to_json(tmp_path / "data.jsonl")
    Path("data.jsonl").rename(name)
    Path("extended").mkdir()
    for part in tokenizer, make_model(tokenizer):
        part.save_pretrained("my model")
    line = printed(capsys, monkeypatch, "audit", name, "--format", "jsonl", "--tokenizer", "my model").splitlines()[-1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", "-c", line], check=True, env=os.environ | {"PATH": path})
    after = printed(capsys, monkeypatch, "audit", name, "--format", "jsonl", "--model", "extended-2", "--json")
    assert json.loads(after)["num_rows_with_loss"] == 0 and not Path("oops").exists()


def test_a_comparison_names_the_best_and_why(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("data.txt").write_text("\n".join(LOSSY + CLEAN), "utf-8")
    for family in "bpe", "fallback":
        make_tokenizer(family).save_pretrained(family)
    text = printed(
        capsys, monkeypatch, "audit", "data.txt", "--tokenizer", "bpe", "--tokenizer", "fallback", "--output", "a.html"
    )
    for page in text, Path("a.html").read_text("utf-8").replace("<bdi>", ""):
        assert "Best: fallback" in page and "It keeps 100% of the rows whole, and the next best 50.00%." in page


def test_advice_from_the_command_is_in_flags_and_keeps_text_as_text():
    template = "{path}: Pass keep_marks=False, compress=20, init='mean' or tokens={tokens}. See columns=."
    text = message(template, path="data/size=10/{a}.csv", tokens=["<a b>", "${x}"])
    assert text.startswith("data/size=10/{a}.csv: Pass keep_marks=False") and "tokens=['<a b>', '${x}']" in text
    assert for_command(VocabExtenderError(text)) == (
        "data/size=10/{a}.csv: Pass --no-keep-marks, --compress 20, --init mean or --token '<a b>' --token '${x}'. "
        "See --column."
    )
    assert quoted("a\x1b[0m") == r"$'a\x1b\x5b0m'"


def test_an_erased_letter_is_shown_as_itself():
    tokenizer = make_tokenizer("wordpiece")
    tokenizer.backend_tokenizer.normalizer.strip_accents = True
    assert "ư (U+01B0" in audit(["tư tư"], tokenizer).findings[0].message


def test_words_that_are_too_long_get_a_line_that_repairs_them():
    tokenizer, dataset = make_tokenizer("wordpiece"), ["dog" * 50, *CLEAN]
    line = str(audit(dataset, tokenizer)).splitlines()[-1].strip()
    assert eval(line, {"extend": extend, "dataset": dataset, "tokenizer": tokenizer, "model": None}).after.causes == {}


@pytest.mark.downloads
def test_the_line_keeps_white_space_where_the_default_would_not():
    tokenizer, dataset = load(T5), [f"def f(x):\n    return {number}\n" for number in range(20)]
    extend(["a{b}"], tokenizer)
    line = next(line for line in str(audit(dataset, tokenizer)).splitlines() if "extend(" in line).strip()
    exec(line, {"extend": extend, "dataset": dataset, "tokenizer": tokenizer, "model": None})
    assert round_trip(tokenizer, dataset[0]) == dataset[0] and "Extend." not in str(audit(dataset, tokenizer))


@pytest.mark.downloads
def test_the_line_for_another_model_runs_and_names_the_best(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tokenizer = make_tokenizer("bpe")
    for part in tokenizer, make_model(tokenizer):
        part.save_pretrained("model")
    Path("a.txt").write_text("καλημέρα κόσμε", encoding="utf-8")
    lines = printed(capsys, monkeypatch, "audit", "a.txt", "--model", "model").splitlines()
    line = next(line for line in lines if "vocab-extender audit" in line)
    assert f"Best: {XLMR}" in printed(capsys, monkeypatch, *shlex.split(line)[1:])


def test_ids_and_labels_are_not_worth_shortening():
    texts = in_examples("the quick brown fox jumps over the lazy dog", 40)
    table = {"text": texts, "label": ["किताबकिताब" * 9, "पढ़ोपढ़ो" * 9] * 20}
    report = audit(Dataset.from_dict(table), make_tokenizer("fallback"))
    assert "fragmented" in [finding.code for finding in report.columns["label"].findings]
    assert "fragmented" not in str(report) and "Shorten" not in str(report)


def test_the_line_for_shortening_names_the_columns_where_extend_would_ask():
    words = [f"किताब{letter}" for letter in "abcdefghijklmnopqrst"]
    dataset, tokenizer = Dataset.from_dict({"one": words, "other": words[::-1]}), make_tokenizer("fallback")
    with pytest.raises(VocabExtenderError, match="Several columns"):
        extend(dataset, tokenizer, compress=5)
    line = str(audit(dataset, tokenizer, None)).splitlines()[-1]
    assert eval(line, {"extend": extend}, {"dataset": dataset, "tokenizer": tokenizer, "model": None}).new_tokens


def test_a_column_of_the_same_words_does_not_raise_the_estimate():
    texts, tokenizer = (
        [f"किताब {chr(0x4E00 + 9 * n)}{chr(0x5E00 + 99 * n)} कल" for n in range(9)],
        make_tokenizer("fallback"),
    )
    alone, both = ({"text": texts} | more for more in ({}, {"sentence": [f"{text} " for text in texts]}))
    one, two = (audit(Dataset.from_dict(table), tokenizer).estimates["compress_saving"] for table in (alone, both))
    assert 0 < two <= one


def test_the_line_reads_no_column_that_the_audit_left_out_and_no_test_split():
    table = Dataset.from_dict({"body": LOSSY, "notes": ["a private þ of mine"] * len(LOSSY)})
    dataset, tokenizer = DatasetDict(test=table, train_sft=table), make_tokenizer("bpe")
    line = str(audit(dataset, tokenizer, columns="body")).splitlines()[-1].strip()
    assert line == "extend(dataset['train_sft'], tokenizer, model, columns=['body'])"


def test_each_printed_command_reads_what_the_audit_read(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_tokenizer("bpe").save_pretrained("tok")
    Path("a.csv").write_text("κείμενο\nκαλημέρα κόσμε\n", encoding="utf-8")
    flags = ["--column", "κείμενο", "--segmenter", "jieba"]
    text = printed(capsys, monkeypatch, "audit", "a.csv", *flags, "--tokenizer", "tok")
    other, repair = (line for line in text.splitlines() if line.strip().startswith("vocab-extender "))
    assert all("--segmenter jieba" in line and "--column 'κείμενο'" in line for line in (other, repair))
    printed(capsys, monkeypatch, *shlex.split(repair)[1:])
    assert Path("extended/tokenizer.json").exists()


def test_the_line_for_trimming_names_the_audited_columns():
    report = audit(Dataset.from_dict({"body": CLEAN, "notes": CLEAN}), make_tokenizer("bpe"), columns="body")._shown()
    report["estimates"] |= {"trim_tokens": 50, "trim_share": 0.5, "trim_growth": 0}
    assert steps_for(report)[-1].line == "trim(dataset, tokenizer, model, columns=['body'])"

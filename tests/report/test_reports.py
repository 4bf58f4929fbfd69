"""Users' text stays text, in the terminal and in the browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from datasets import Dataset
from helpers import LOSSY, make_model, make_tokenizer, make_trainer
from tokenizers import decoders

from vocab_extender import VocabExtender, audit, extend

HOSTILE = [
    "<script>document.title='run'</script> ž",
    "\"><img src=x onerror=\"document.title='run'\"> 'ž'",
    "{{ 7 * 7 }} {% raw %} ž",
    "\x1b[31m [bold]ž[/bold] \u202eabc \x9b0m :smile:",
]
COLUMN = "<b>\x1b[2J[red]"


def test_the_terminal_shows_escapes_and_markup_without_obeying_them():
    rows = [{COLUMN: text, "other": "a"} for text in HOSTILE[::-1]]
    output = str(audit(rows, make_tokenizer("bpe")))
    assert not re.search("[\x1b\x9b\u202e]", output)
    shown = re.sub("[⟦⟧]", "", output)
    assert all(text in shown for text in (r"\x1b[31m", "[bold]ž[/bold]", r"\u202eabc", ":smile:", r"\x1b[2J[red]"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.slow
def test_a_browser_shows_hostile_rows_as_text(tmp_path):
    page = tmp_path / "report.html"
    extend([{COLUMN: text} for text in HOSTILE], make_tokenizer("bpe"), min_word_count=1).save(page)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    assert "<title>vocab-extender report</title>" in dom and not re.search("<(script|img)", dom)
    shown = [html.unescape(re.sub("</?mark>", "", text)) for text in re.findall('<p dir="auto">(.*?)</p>', dom)]
    assert shown[:3] == HOSTILE[:3] and "\u202e" not in dom


@pytest.mark.heavy
def test_the_page_stays_small_and_needs_no_network(tmp_path):
    rows = [{f"column{index % 99}": chr(0x4E00 + index) + "&" * 150} for index in range(5000)]
    audit(rows, make_tokenizer("bpe")).save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_bytes()
    assert len(page) < 100_000 and not re.search(rb"https?:|src=|url\(|@import", page)


def test_a_notebook_gets_the_same_report_without_the_page_around_it():
    extension = extend(LOSSY, make_tokenizer("bpe"))
    for result in extension, extension.before:
        assert "<mark>ž</mark>" in result._repr_html_() and "<html" not in result._repr_html_()


def test_saved_json_has_a_version_and_the_fields_names(tmp_path):
    report = audit(LOSSY, make_tokenizer("bpe"))
    report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_bytes())
    assert saved == report.to_dict() and saved["format_version"] == 1
    assert saved["lost_words"] == {"žluť": 3, "喺": 1, "ñ": 1, "🦊": 1}


def test_the_page_names_its_subject_and_shows_each_loss_once_and_readably():
    tokenizer = make_tokenizer("bpe")
    tokenizer.name_or_path = "/home/me/my-tokenizer"
    page = audit(["a \u0e31", "喺", "žluť"], tokenizer)._repr_html_()
    assert "my-tokenizer on a list" in page and "/home" not in page and "<bdi>◌\u0e31</bdi>" in page
    assert page.count("<bdi>喺</bdi>") == page.count("<bdi>žluť</bdi>") == 1


def test_a_figure_is_coloured_by_whether_it_got_better():
    page = extend(["žžžž"], make_tokenizer("unigram"))._repr_html_()
    assert re.findall('<b class="(\\w+)">', page) == ["better", "better", "better", "worse"]
    assert set(re.findall('<b class="(\\w+)">', extend(["a"], make_tokenizer("bpe"))._repr_html_())) == {"same"}


def test_the_summary_leads_with_what_changed_and_what_to_do_and_leaves_out_what_needs_nothing():
    tokenizer, texts = make_tokenizer("wordpiece"), ["a fox 🦊 , the dog ."]
    tokenizer.backend_tokenizer.decoder = decoders.WordPiece(cleanup=True)
    alone = extend(texts, tokenizer)
    assert str(alone).splitlines()[0] == "vocab-extender: 2 new tokens"
    assert str(alone).splitlines()[1].startswith("  Next: extend the model")
    assert "decoding" in {finding.code for finding in alone.after.findings} and "decoding" not in str(alone)
    tokenizer = make_tokenizer("wordpiece")
    assert str(extend(texts, tokenizer, make_model(tokenizer))).splitlines()[1].startswith("  Next: fine-tune")


def test_the_summary_explains_a_model_that_only_got_room_and_an_eval_set_that_still_loses_text(tmp_path):
    tokenizer = make_tokenizer("bpe")
    model = make_model(tokenizer)
    extend(LOSSY, tokenizer)
    assert "Next: load your adapter" in str(extend(None, tokenizer, model))
    train, test = (Dataset.from_dict({"text": texts, **tokenizer(texts)}) for texts in (LOSSY, ["a ø"]))
    make_trainer(tmp_path, tokenizer, model, train, callback := VocabExtender(), eval_dataset=test)
    assert "Eval rows that still lose text: 1." in str(callback.extension)

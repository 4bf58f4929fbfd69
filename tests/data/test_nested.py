"""Every string is read, and what is not read is named."""

import pytest
from datasets import Dataset
from helpers import make_tokenizer

from vocab_extender import VocabExtenderError, audit, extend

KINDS = [list, Dataset.from_list, lambda examples: Dataset.from_list(examples).to_iterable_dataset()]
CALL = {"type": "function", "function": {"name": "go", "arguments": {"city": "plzeň", "days": 2}}}


@pytest.mark.parametrize(
    "cell",
    [
        [{"role": "assistant", "content": "", "tool_calls": [CALL]}],
        [{"start": 3, "name": "plzeň"}],
        {"text": "a", "title": "plzeň"},
        {"a": [{"b": [[{"c": "plzeň", "n": 1.5}]]}]},
        {"from": "plzeň", "to": "a"},
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_string_is_read_at_any_depth(kind, cell):
    report = audit(kind([{"cell": cell}, {"cell": None}]), make_tokenizer("bpe"))
    assert (report.num_rows_with_loss, report.lost_characters) == (1, {"ň": 1})
    assert "unread" not in [finding.code for finding in report.findings]


@pytest.mark.parametrize(
    ("other", "columns"),
    [
        ("ň", "text"),
        ("ň".encode(), None),
        ([{"note": "a", "raw": b"a"}], None),
        ([{"role": "ň", "content": "a"}], None),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_what_is_left_unread_is_named_and_nothing_is_promised(kind, other, columns):
    report = audit(kind([{"text": "a", "other": other}]), make_tokenizer("bpe"), columns=columns)
    assert "['other']" in next(finding.message for finding in report.findings if finding.code == "unread")
    assert "No text is lost" not in str(report) + report._repr_html_()


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_is_no_text(kind):
    data = kind([{"text": "ž", "image": {"bytes": b"PNG", "path": "ň.png"}}])
    extension = extend(data, make_tokenizer("bpe"))
    assert [token.text for token in extension.new_tokens] == ["ž"] and not extension.after.findings


@pytest.mark.parametrize("call", [audit, extend])
@pytest.mark.parametrize("wrap", [lambda cell: [cell], lambda cell: {"a": cell}], ids=["list", "dict"])
@pytest.mark.parametrize(("rows_above", "columns"), [(0, None), (0, "text"), (1000, None)])
def test_a_cell_that_is_nested_too_deep_gets_our_error(call, wrap, rows_above, columns):
    cell = "ž"
    for _ in range(2000):
        cell = wrap(cell)
    with pytest.raises(VocabExtenderError, match="nested more than 100 deep"):
        call([{"text": "a"}] * rows_above + [{"text": cell}], make_tokenizer("bpe"), columns=columns)

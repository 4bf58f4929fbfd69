"""Each kind of dataset and column, and the input that is refused."""

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict, Features, IterableDatasetDict, Value
from helpers import LOSSY, make_model, make_tokenizer, snapshot
from tokenizers import SentencePieceBPETokenizer, Tokenizer, models
from transformers import Wav2Vec2FeatureExtractor, Wav2Vec2Processor, WhisperFeatureExtractor

from vocab_extender import VocabExtenderError, audit, extend


@pytest.fixture
def tokenizer():
    return make_tokenizer("bpe")


@pytest.mark.parametrize(
    "cells",
    [
        ["až", None, "", "ñ ž"],
        [["a", "ž"], None, [], ["ñ", None, "ž"]],
        [
            [{"role": "üser", "content": "až"}],
            None,
            [],
            [{"role": "x", "content": "ñ"}, {"role": "x", "content": "ž"}],
        ],
        [[{"role": "ü", "content": [{"type": "ü", "text": text}]}] for text in ("až", "a", None, "ñž")],
        [{"en": "a", "cs": "ž"}, None, {"en": None, "cs": "a"}, {"en": "ñ", "cs": "ž"}],
    ],
)
@pytest.mark.parametrize("wrap", [list, Dataset.from_list, lambda rows: Dataset.from_list(rows).to_iterable_dataset()])
def test_each_kind_of_column_is_read(tokenizer, cells, wrap):
    report = audit(wrap([{"cell": cell, "label": 1} for cell in cells]), tokenizer)
    assert (report.num_rows, report.num_rows_with_loss, report.lost_characters) == (4, 2, {"ž": 2, "ñ": 1})
    assert list(report.columns) == ["cell"]
    assert [example.row for example in report.examples] == [0, 3]


def test_large_strings_are_read(tokenizer):
    dataset = Dataset.from_dict({"text": LOSSY}, Features({"text": Value("large_string")}))
    assert audit(dataset, tokenizer).to_dict() == audit(LOSSY, tokenizer).to_dict()


def test_a_row_counts_once_and_the_top_level_is_the_total(tokenizer):
    train = Dataset.from_dict({"a": ["ž", "ž", "a"], "b": ["ñ", "b", "b"]})
    report = audit(DatasetDict(train=train, test=train.select([0])), tokenizer)
    assert (report.num_rows, report.num_rows_with_loss, report.lost_characters) == (4, 3, {"ž": 3, "ñ": 2})
    assert {name: part.num_rows_with_loss for name, part in report.columns.items()} == {"a": 3, "b": 2}
    assert {name: part.num_rows_with_loss for name, part in report.splits.items()} == {"train": 2, "test": 1}
    assert report.metrics() == {
        "row_coverage": 1 / 4,
        "character_coverage": 3 / 8,
        "unk_rate": 5 / report.num_tokens,
        "tokens_per_character": report.num_tokens / 8,
    }


def test_a_key_that_appears_late_is_still_read(tokenizer):
    assert audit([{"a": "a"}] * 99 + [{"b": "ž"}], tokenizer).lost_characters == {"ž": 1}


@pytest.mark.parametrize("streaming", [False, True])
def test_extend_learns_from_train_alone(tokenizer, streaming):
    splits = {name: Dataset.from_dict({"text": [text]}) for name, text in (("train", "ž"), ("test", "ñ"))}
    data = (
        IterableDatasetDict({n: s.to_iterable_dataset() for n, s in splits.items()})
        if streaming
        else DatasetDict(splits)
    )
    assert [token.text for token in extend(data, tokenizer).new_tokens] == ["ž"]


@pytest.mark.parametrize(
    "row",
    [
        {"text": "ž", "label": 1},
        {"text": "ž", "label": "ñ"},
        {"prompt": "a", "completion": "ž", "id": "ñ"},
        {"tokens": ["ž"], "pos": ["ñ"], "id": "ñ"},
    ],
)
def test_ids_and_labels_never_become_tokens(tokenizer, row):
    assert [token.text for token in extend(Dataset.from_list([row]), tokenizer).new_tokens] == ["ž"]


@pytest.mark.parametrize(
    ("data", "options", "says"),
    [
        ("some text", {}, r"\[text\]"),
        ({"text": LOSSY}, {}, "Dataset.from_dict"),
        (pd.DataFrame({"text": LOSSY}), {}, "Dataset.from_pandas"),
        (7, {}, "not a dataset"),
        ([], {}, "empty"),
        (Dataset.from_dict({"text": []}), {}, "empty"),
        ([["a", "b"]], {}, "Row 0 is a list"),
        ([{"text": "ž"}, {"text": float("nan")}], {}, "nan in row 1"),
        (Dataset.from_dict({"n": [1]}), {}, "None of the columns"),
        (Dataset.from_dict({"text": LOSSY}), {"columns": "txt"}, r"no column 'txt'.*\['text'\]"),
        (LOSSY, {"columns": "txt"}, "no column 'txt'"),
        (Dataset.from_dict({"text": ["ž"], "n": [1]}), {"columns": "n"}, "'n' holds no text"),
        ([{"word": "ž", "kind": "ñ"}], {}, r"\['word', 'kind'\]"),
        (LOSSY, {"max_rows": 0}, "max_rows must be"),
        (LOSSY, {"min_word_count": 1.5}, "min_word_count must be"),
        (LOSSY, {"compress": True}, "compress must be"),
        (LOSSY, {"tokens": [1]}, "tokens must be"),
        (LOSSY, {"segmenter": "thai"}, "'jieba', 'cantonese'"),
        (LOSSY, {"max_word": 1}, "Did you mean 'max_words'"),
    ],
)
def test_bad_input_is_refused_with_nothing_changed(tokenizer, data, options, says):
    before = snapshot(tokenizer)
    with pytest.raises(VocabExtenderError, match=says):
        extend(data, tokenizer, **options)
    assert snapshot(tokenizer) == before


def test_an_iterator_is_refused_unread(tokenizer):
    rows = iter(LOSSY)
    with pytest.raises(VocabExtenderError, match="only once"):
        extend(rows, tokenizer)
    assert list(rows) == LOSSY


def test_no_loss_is_a_quiet_success(tokenizer, recwarn):
    model = make_model(tokenizer)
    before = snapshot(tokenizer, model)
    extension = extend(["the dog"], tokenizer, model)
    assert (extension.new_tokens, extension.skipped, list(recwarn)) == ((), (), [])
    assert snapshot(tokenizer, model) == before


@pytest.mark.parametrize(
    ("other", "says"),
    [
        (WhisperFeatureExtractor(), "a whole processor"),
        ("gpt2", "AutoTokenizer"),
        (Tokenizer(models.WordLevel()), "WordLevel"),
    ],
)
def test_an_unusable_tokenizer_is_refused(other, says):
    with pytest.raises(VocabExtenderError, match=says):
        extend(LOSSY, other)


def test_a_processors_tokenizer_is_extended(tokenizer):
    extend(["ž"], Wav2Vec2Processor(Wav2Vec2FeatureExtractor(), tokenizer))
    assert tokenizer.tokenize("ž") == ["▁", "ž"]


def test_a_bare_tokenizer_is_extended_but_cannot_keep_a_record(tokenizer):
    bare = SentencePieceBPETokenizer()
    bare.train_from_iterator(["the dog"], show_progress=False)
    for arguments in {"model": make_model(tokenizer)}, {"compress": 5}:
        with pytest.raises(VocabExtenderError, match="PreTrainedTokenizerFast"):
            extend(LOSSY, bare, **arguments)
    extend(LOSSY, bare)
    assert [bare.decode(bare.encode(text).ids) for text in LOSSY] == LOSSY


@pytest.mark.parametrize("options", [{}, {"compress": 5, "init": "fitted"}])
def test_a_script_that_only_evaluates_learns_nothing_and_goes_on(options):
    tokenizer, raw = make_tokenizer("bpe"), DatasetDict(validation=Dataset.from_dict({"text": LOSSY}))
    model = make_model(tokenizer)
    before = snapshot(tokenizer, model)
    with pytest.warns(UserWarning, match="no 'train' split"):
        assert not extend(raw, tokenizer, model, **options).new_tokens
    assert snapshot(tokenizer, model) == before

import pytest
import torch
from datasets import Dataset, DatasetDict, IterableDataset, load_from_disk
from helpers import CLEAN, LOSSY, make_model, make_tokenizer

from vocab_extender import VocabExtenderError, extend, extend_and_tokenize

DATA = Dataset.from_dict({"a": LOSSY, "b": CLEAN, "label": [0, 1, 0, 1]})


def test_it_returns_the_same_kind_with_its_columns_and_no_padding(tokenizer, caplog):
    model = make_model(tokenizer)
    result = extend_and_tokenize(DatasetDict(train=DATA, test=DATA.select([1])), tokenizer, model, columns="a")
    assert isinstance(result, DatasetDict)
    assert result["train"][:] == DATA[:] | dict(tokenizer(LOSSY))
    assert result["test"]["input_ids"] == [tokenizer(LOSSY[1]).input_ids]
    assert model.config.vocab_size == len(tokenizer)
    assert "new tokens" in caplog.text


def test_a_pair_is_truncated(tokenizer):
    result = extend_and_tokenize(DATA, tokenizer, columns=["b", "a"], max_length=9)
    assert result["input_ids"] == tokenizer(CLEAN, LOSSY, truncation=True, max_length=9).input_ids


def test_the_target_is_scanned_and_becomes_labels(tokenizer):
    result = extend_and_tokenize(DATA, tokenizer, target="a")
    assert (result["input_ids"], result["labels"]) == (tokenizer(CLEAN).input_ids, tokenizer(LOSSY).input_ids)
    assert tokenizer.decode(result[0]["labels"]) == LOSSY[0]


def test_a_stream_stays_a_stream(tokenizer):
    result = extend_and_tokenize(DATA.to_iterable_dataset(), tokenizer, columns="a")
    assert isinstance(result, IterableDataset)
    assert tokenizer.decode(next(iter(result))["input_ids"]) == LOSSY[0]


def test_the_format_is_kept_and_a_null_cell_is_empty(tokenizer):
    result = extend_and_tokenize(Dataset.from_dict({"text": ["ž", None]}).with_format("torch"), tokenizer)
    assert isinstance(result[0]["input_ids"], torch.Tensor) and len(result[1]["input_ids"]) == 0


@pytest.mark.parametrize(
    ("data", "options", "says"),
    [
        (LOSSY, {}, "Dataset.from_dict"),
        (DATA, {"target": "a"}, "decoder-only"),
        (DATA, {"preprocess": dict, "max_length": 4}, "move target="),
        (DATA, {"columns": "a", "preprocess": lambda batch: {"input_ids": [[1]]}}, "number of rows"),
        (DATA, {"columns": "a", "max_length": 0}, "max_length must be"),
        (Dataset.from_dict({"tokens": [["ž"]]}), {}, "preprocess="),
    ],
)
def test_what_it_cannot_encode_is_refused(data, options, says):
    tokenizer = make_tokenizer("bpe")
    with pytest.raises(VocabExtenderError, match=says):
        extend_and_tokenize(data, tokenizer, make_model(tokenizer), **options)
    assert "ž" not in tokenizer.get_vocab()


TOKENIZERS = []


def tokenize(batch):
    """`datasets` hashes a module's function by its name, so it cannot see the vocabulary change."""
    return TOKENIZERS[-1](batch["a"])


def test_a_cached_dataset_gets_the_new_ids(tmp_path):
    DatasetDict(train=DATA, test=DATA.select([1, 2])).save_to_disk(tmp_path)
    raw, tokenizer = load_from_disk(tmp_path), make_tokenizer("bpe")
    TOKENIZERS.append(tokenizer)
    stale = raw.map(tokenize, batched=True)["train"]["input_ids"]
    extension = extend(raw, tokenizer, columns="a")

    fresh = {
        name: split.map(tokenize, batched=True, new_fingerprint=f"{extension.fingerprint}-{name}")
        for name, split in raw.items()
    }
    assert fresh["train"]["input_ids"] == tokenizer(LOSSY).input_ids != stale
    assert fresh["test"]["input_ids"] == tokenizer(LOSSY[1:3]).input_ids
    assert extend_and_tokenize(raw, tokenizer, columns="a", preprocess=tokenize)["train"][:] == fresh["train"][:]

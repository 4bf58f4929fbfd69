"""Every column that a model is fed is learned from, and no id or label is."""

import pytest
from datasets import Dataset
from helpers import LOSSY, make_tokenizer

from vocab_extender import audit, extend

WORDS = [first + second for first in "abcdef" for second in "aeio"]
SENTENCES = [f"the {word} dog sat on the mat" for word in WORDS]
PAIR = {"prompt": SENTENCES, "completion": SENTENCES}


def each(pattern):
    return [pattern.format(word=word, number=number) for number, word in enumerate(WORDS)]


def new_characters(data):
    return set("".join(token.text for token in extend(data, make_tokenizer("bpe")).new_tokens))


@pytest.mark.parametrize(
    "columns",
    [
        {"source": each("ž {word}"), "target": SENTENCES},
        {"source": each("ž?"), "target": SENTENCES},
        {"system": each("be ž"), **PAIR},
        {"background": each("ž {word} and more words"), **PAIR},
        {"instruction": each("say ž"), "input": SENTENCES},
        {"input": SENTENCES, "output": each("ž")},
        {"text": SENTENCES, "labels": each("ž {word}")},
        {"natural_language": each("list ž {word}"), "command": SENTENCES},
        {"text": SENTENCES, "formula": each("ž=({number}+x)")},
        {"tokens": [["a", word] for word in WORDS], "tags": [[0, 1]] * 24, "question": each("is {word} ž")},
        {"tokens": [["a", word] for word in WORDS], "corrected": [["ž", word] for word in WORDS]},
    ],
    ids="+".join,
)
def test_a_column_that_the_model_is_fed_is_read(columns):
    dataset = Dataset.from_dict(columns)
    assert "ž" in new_characters(dataset) & new_characters(dataset.to_list())


@pytest.mark.parametrize("zero", ["०", "٠"])
def test_digits_of_other_scripts_are_not_ids(zero):
    digits = [chr(ord(zero) + value) for value in range(10)]
    amounts = [digits[number // 10] + digits[number % 10] for number in range(24)]
    assert new_characters(Dataset.from_dict({"text": SENTENCES, "amount": amounts})) >= set(digits)


def test_a_key_that_first_appears_far_down_a_list_is_read():
    assert "ž" in new_characters([{"text": "the dog"}] * 99 + [{"text": "a cat", "system": "be ž"}])


@pytest.mark.parametrize(
    "other",
    [
        {"source": each("ñews")},
        {"source": each("https://example.org/ñ?q={word}")},
        {"key": each("ñ-{number}")},
        {"audio_path": each("my ñ/{word}.wav")},
        {"label": each("ñ{word}")},
        {"mood": ["very ñ", "less ñ"] * 12},
    ],
    ids="+".join,
)
@pytest.mark.parametrize("texts", [PAIR, {"text": SENTENCES}, {"tokens": [text.split() for text in SENTENCES]}])
def test_ids_and_labels_beside_them_are_not(texts, other):
    assert "ñ" not in new_characters(Dataset.from_dict(texts | other))


def test_columns_may_be_named_by_numbers():
    assert audit([{0: "pos", 1: text} for text in LOSSY], make_tokenizer("bpe")).num_rows_with_loss == len(LOSSY)

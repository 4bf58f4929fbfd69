"""Batches, processes, streams, samples and limits."""

import itertools
import random
from importlib.metadata import version

import pytest
from datasets import Dataset, Features, IterableDataset, Value, load_dataset, load_from_disk
from helpers import CLEAN, LOSSY, VARIANTS, ids, make_tokenizer, python

from vocab_extender import VocabExtenderError, audit, extend, propose
from vocab_extender._utils.compat import reads_tables
from vocab_extender.auditing import counts, fragmentation, token_counts, words
from vocab_extender.data import batches
from vocab_extender.data.corpus import Corpus
from vocab_extender.data.split import Split
from vocab_extender.tokenizer.view import TokenizerView

TEXTS = [f"{text} {'ab' * (index % 7)}" for index, text in enumerate((CLEAN + LOSSY) * 150)]


def test_any_way_of_reading_gives_the_same_report(tokenizer, monkeypatch):
    expected = audit(TEXTS, tokenizer, sample_size=100).to_dict()
    monkeypatch.setattr(batches, "BATCH_BYTES", 5000)
    dataset = Dataset.from_dict({"text": TEXTS})
    untyped = IterableDataset.from_generator(lambda: ({"text": text} for text in TEXTS))
    for data in dataset, dataset.to_iterable_dataset(3), untyped, iter(TEXTS):
        assert audit(data, tokenizer, sample_size=100).to_dict() == expected
    assert audit(dataset, tokenizer, sample_size=100, num_proc=3).to_dict() == expected


def test_a_stream_of_files_is_read_as_tables_even_without_features(tmp_path):
    Dataset.from_dict({"text": TEXTS, "n": range(len(TEXTS))}).to_json(tmp_path / "a.jsonl")
    stream = load_dataset("json", data_files=str(tmp_path / "a.jsonl"), split="train", streaming=True)
    assert reads_tables(stream) and not reads_tables(IterableDataset.from_generator(lambda: iter([{"text": "a"}])))
    tokenizer = make_tokenizer("bpe")
    assert audit(stream, tokenizer, max_rows=999).to_dict() == audit(TEXTS[:999], tokenizer).to_dict()
    with pytest.raises(VocabExtenderError, match="'n' holds no text"):
        audit(stream, tokenizer, columns="n")


def test_selected_filtered_and_shuffled_rows_are_read_as_they_now_stand(tokenizer):
    dataset = Dataset.from_dict({"text": TEXTS})
    for view in (
        dataset.select(range(5, 50)),
        dataset.select([5, 5, 0]),
        dataset.shuffle(0).filter(lambda r: "x" in r["text"]),
    ):
        assert audit(view, tokenizer).to_dict() == audit(list(view["text"]), tokenizer).to_dict()


def test_only_the_token_count_is_estimated(tokenizer):
    sampled, exact = (audit(TEXTS, tokenizer, sample_size=size) for size in (300, None))
    assert exact.num_tokens == sum(len(ids(tokenizer, text)) for text in TEXTS)
    assert (sampled.num_sampled_rows, exact.num_sampled_rows) == (300, None)
    assert sampled.num_tokens == pytest.approx(exact.num_tokens, rel=0.1)
    assert (sampled.num_unk_tokens, sampled.lost_words) == (exact.num_unk_tokens, exact.lost_words)
    assert "sample of 300 rows" in str(sampled)


def test_the_after_report_equals_a_fresh_audit(tokenizer):
    dataset = Dataset.from_dict({"text": [*TEXTS, "a" * 101, "a\nb <unk> \ufffd"]})
    assert (
        extend(dataset, tokenizer, sample_size=99).after.to_dict()
        == audit(dataset, tokenizer, sample_size=99).to_dict()
    )


def test_no_cache_file_is_left(tmp_path):
    Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path)
    files = sorted(tmp_path.rglob("*"))
    assert extend(load_from_disk(tmp_path), make_tokenizer("bpe"), num_proc=2, max_rows=999).new_tokens
    assert sorted(tmp_path.rglob("*")) == files


def test_max_rows_ends_an_endless_stream():
    assert audit(itertools.cycle(["ž", "a"]), make_tokenizer("bpe"), max_rows=101).num_rows_with_loss == 51


def test_num_proc_on_a_stream_says_why_it_is_ignored():
    with pytest.warns(UserWarning, match="num_proc is ignored: a stream"):
        assert audit(iter(LOSSY), make_tokenizer("bpe"), num_proc=2).num_rows_with_loss == 4


def test_past_the_cap_rare_words_are_dropped_and_the_rest_stays_exact(monkeypatch):
    monkeypatch.setattr(counts, "MAX_LOST_WORDS", 20)
    texts = ["žž"] * 5 + ["ž" + "".join(letters) for letters in itertools.product("abcde", repeat=3)]
    report = audit(texts, make_tokenizer("bpe"))
    assert report.lost_words_truncated and len(report.lost_words) == 20
    assert next(iter(report.lost_words.items())) == ("žž", 5)
    assert (report.num_rows_with_loss, report.num_unk_tokens, report.lost_characters) == (
        130,
        135,
        {"ž": 135},
    )
    assert "lost_words_truncated" in [finding.code for finding in report.findings]


def test_words_that_are_summed_in_shares_have_the_same_counts(monkeypatch):
    monkeypatch.setattr(words, "MANY", 5)
    expected = {"ž" + "a" * length: 20 - length for length in range(20)}
    texts = [word for word, count in expected.items() for _ in range(count)]
    assert list(audit(texts, make_tokenizer("bpe")).lost_words.items()) == list(expected.items())


def test_batches_are_sized_by_bytes():
    texts = ["short"] * 100 + ["a book " * 100_000] * 12
    for data in texts, Dataset.from_dict({"text": texts}):
        sizes = [batch.columns["text"].texts.nbytes for batch in Corpus(Split(data), ["text"]).batches()]
        assert len(sizes) > 2 and max(sizes) < 2 * batches.BATCH_BYTES


@pytest.mark.heavy
def test_a_row_of_16_mib_without_a_space_works():
    report = audit(["a" * (16 << 20) + "ž"], make_tokenizer("unigram"))
    assert (report.num_unk_tokens, report.lost_characters) == (1, {"ž": 1})


@pytest.mark.parametrize("wrap", [list, lambda texts: Dataset.from_dict({"text": texts})])
def test_a_row_over_the_limit_is_refused_by_its_number(wrap):
    with pytest.raises(VocabExtenderError, match=r"Row 2 holds .* 32 MiB"):
        audit(wrap(["a", "b", "a" * ((32 << 20) + 1)]), make_tokenizer("bpe"))


def test_a_lone_surrogate_is_refused_by_its_row():
    texts = ["a"] * 50 + ["b\ud83d"]
    features = Features({"text": Value("string")})
    stream = IterableDataset.from_generator(lambda: ({"text": text} for text in texts), features)
    for data, row in (texts, "Row 50"), (stream, "A row" if version("datasets") < "4" else "Row 50"):
        with pytest.raises(VocabExtenderError, match=rf"{row} .* U\+D83D"):
            audit(data, make_tokenizer("bpe"))


@pytest.mark.slow
def test_heavy_libraries_load_only_when_needed():
    script = """
import sys, vocab_extender
print("torch" in sys.modules, "datasets" in sys.modules)
import vocab_extender.model.edit
print("datasets" in sys.modules)
"""
    assert python("-c", script).split() == ["False"] * 3


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("joint", [" ", ""])
def test_a_long_example_is_counted_in_windows_to_the_same_figures(variant, joint, monkeypatch):
    tokenizer = make_tokenizer(variant)
    texts = [joint.join(" ".join(TEXTS[:200]).split()), "the" * 1000, "a", "ž" * 999]
    expected = audit(texts, tokenizer, sample_size=None).to_dict()
    monkeypatch.setattr(fragmentation, "WINDOW", 701)
    monkeypatch.setattr(fragmentation, "CONTEXT", 150)
    assert audit(texts, tokenizer, sample_size=None).to_dict() == expected
    assert expected["num_tokens"] == sum(len(ids(tokenizer, text)) for text in texts)


def test_a_word_with_many_losses_is_walked_once():
    class Word(str):
        encodings = 0

        def encode(self):
            Word.encodings += 1
            return super().encode()

    loss = TokenizerView(make_tokenizer("unigram")).family.find_loss(Word("ařé" * 1000))
    assert list(loss.positions) == list(range(1, 3000, 3)) and Word.encodings == 1


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.heavy
def test_a_shuffled_filtered_or_repeated_dataset_gives_what_its_flat_copy_gives(on_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_BYTES", 5000)
    dataset = Dataset.from_dict({"text": TEXTS})
    if on_disk:
        dataset.save_to_disk(tmp_path, num_shards=3)
        dataset = load_from_disk(tmp_path)
    repeated = dataset.select([7] * 900 + [1100, 5, 5])
    for view in dataset.shuffle(0), dataset.train_test_split(0.1, seed=0)["test"], repeated:
        plans = [
            propose(data, make_tokenizer("bpe"), sample_size=50, compress=3, num_proc=num_proc)
            for data, num_proc in ((view[:]["text"], None), (view, None), (view, 2))
        ]
        assert plans[0].to_dict() == plans[1].to_dict() == plans[2].to_dict()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.heavy
def test_the_estimate_from_some_of_the_rare_words_is_close(variant, monkeypatch):
    monkeypatch.setattr(token_counts, "ESTIMATE_BYTES", 9000)
    generator, tokenizer = random.Random(0), make_tokenizer(variant)
    words = ["".join(generator.choices("abtheog", k=generator.randint(1, 9))) for _ in range(9000)]
    texts = [" ".join(generator.choices(words, range(9000, 0, -1), k=9)) for _ in range(2000)]
    estimate = token_counts.count_tokens(TokenizerView(tokenizer), texts, exact=False)
    assert estimate == pytest.approx(sum(len(ids(tokenizer, text)) for text in texts), rel=0.02)

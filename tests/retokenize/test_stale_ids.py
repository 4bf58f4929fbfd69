"""Datasets that were tokenized before the Trainer was built. The right ids are those of tokenizing afresh."""

import copy
import random
from contextlib import nullcontext

import pytest
import torch
from datasets import Dataset, Image, concatenate_datasets, load_from_disk
from helpers import BERT, CLEAN, LOSSY, T5, load, make_model, make_tokenizer, make_trainer, snapshot

from vocab_extender import VocabExtender, VocabExtenderError, extend

RAW = Dataset.from_dict({"id": ["ø"] * 8, "text": CLEAN + LOSSY, "other": CLEAN[::-1] + CLEAN, "label": [0, 1] * 4})
WORDS = Dataset.from_dict({"tokens": [text.split() for text in LOSSY + CLEAN]}).map(
    lambda r: {"tags": ["ø"] * len(r["tokens"])}
)


@pytest.fixture
def tokenizer():
    return make_tokenizer("wordpiece")


@pytest.fixture
def build(tokenizer, tmp_path):
    def build(train, evals=None, **options):
        callback = VocabExtender(**options)
        return make_trainer(tmp_path, tokenizer, make_model(tokenizer), train, callback, eval_dataset=evals)

    return build


def with_labels(encoded, masked=False):
    pairs = zip(encoded["input_ids"], encoded["attention_mask"], strict=True)
    labels = [[i if real or not masked else -100 for i, real in zip(*pair, strict=True)] for pair in pairs]
    return {**encoded, "labels": labels}


def tag(tokenizer, batch):
    encoded = tokenizer(batch["tokens"], is_split_into_words=True)
    tags = [[{"ø": 2}[name] for name in names] for names in batch["tags"]]
    labels = [[row[word] + word for word in encoded.word_ids(index)] for index, row in enumerate(tags)]
    return {**encoded, "labels": labels}


CALLS = {
    "plain": lambda t, b: t(b["text"]),
    "pair": lambda t, b: t(b["other"], b["text"], return_token_type_ids=True),
    "only second": lambda t, b: t(b["other"], b["text"], truncation="only_second", max_length=48),
    "truncated": lambda t, b: t(b["text"], truncation=True, max_length=9),
    "roomy": lambda t, b: t(b["text"], truncation=True, max_length=200),
    "fixed": lambda t, b: t(b["text"], truncation=True, max_length=12, padding="max_length"),
    "wide": lambda t, b: t(b["text"], truncation=True, max_length=99, padding="max_length"),
    "longest": lambda t, b: t(b["text"], padding=True),
    "extras": lambda t, b: t(
        b["text"], return_special_tokens_mask=True, return_offsets_mapping=True, return_length=True
    ),
    "labels": lambda t, b: with_labels(t(b["text"])),
    "masked labels": lambda t, b: with_labels(t(b["text"], padding="max_length", max_length=60), masked=True),
    "target": lambda t, b: t(b["other"], text_target=b["text"], truncation=True, max_length=10),
}


@pytest.mark.parametrize("options", [{}, {"compress": 6}])
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.filterwarnings("ignore:compress=")
def test_the_common_calls_are_repeated(tokenizer, build, call, explicit, options):
    def preprocess(batch):
        return CALLS[call](tokenizer, batch)

    train = RAW.map(preprocess, batched=True)
    trainer = build(train, train, **options, **({"preprocess": preprocess} if explicit else {}))
    fresh = RAW.map(preprocess, batched=True)
    assert trainer.train_dataset[:] == trainer.eval_dataset[:] == fresh[:] != train[:]
    assert trainer.train_dataset.features == train.features
    assert "ø" not in tokenizer.get_vocab()


def test_left_padding_is_repeated(tokenizer, build):
    tokenizer.padding_side = "left"
    train = RAW.map(lambda batch: CALLS["wide"](tokenizer, batch), batched=True)
    assert build(train).train_dataset["input_ids"] == CALLS["wide"](tokenizer, RAW[:]).input_ids


def test_order_format_and_the_users_cache_are_kept(tokenizer, build, tmp_path):
    RAW.save_to_disk(tmp_path / "raw")
    train = load_from_disk(tmp_path / "raw").map(lambda b: tokenizer(b["text"]), batched=True).shuffle(0)
    cached = {path: path.read_bytes() for path in (tmp_path / "raw").iterdir()}
    result = build(train.with_format("torch", ["input_ids", "label"])).train_dataset
    assert set(result[0]) == {"input_ids", "label"} and torch.is_tensor(result[0]["input_ids"])
    assert result.with_format(None)[:] == train[:] | dict(tokenizer(train[:]["text"]))
    assert all(path.read_bytes() == content for path, content in cached.items())


def test_only_the_rows_that_change_are_encoded_again(tokenizer, build):
    sizes = []

    def preprocess(batch):
        sizes.append(len(batch["text"]))
        return tokenizer(batch["text"])

    train = Dataset.from_dict({"text": CLEAN * 2500 + LOSSY}).map(preprocess, batched=True)
    sizes.clear()
    assert build(train, preprocess=preprocess).train_dataset[-4:]["input_ids"] == tokenizer(LOSSY).input_ids
    assert sum(sizes) < 2000  # Of 10,004. The proofs take a fixed number.


def test_text_comes_from_the_raw_dataset_when_it_is_gone(tokenizer, build):
    train = RAW.map(lambda batch: tokenizer(batch["text"]), batched=True, remove_columns=RAW.column_names)
    trainer = build(train, {"dev": train}, dataset=RAW, eval_dataset={"dev": RAW[:]["text"]})
    assert trainer.train_dataset[:] == trainer.eval_dataset["dev"][:] == dict(tokenizer(RAW[:]["text"]))


def test_rows_past_max_rows_are_renewed_too(tokenizer, build):
    train = Dataset.from_dict({"text": ["ž", "a", "až"]}).map(lambda row: tokenizer(row["text"]))
    assert tokenizer.decode(build(train, max_rows=1).train_dataset[2]["input_ids"]) == "až"


def test_word_tags_follow_their_words(tokenizer, build):
    train = WORDS.map(lambda batch: tag(tokenizer, batch), batched=True)
    result = build(train, preprocess=lambda batch: tag(tokenizer, batch)).train_dataset
    assert result["labels"] == tag(tokenizer, WORDS[:])["labels"] != train["labels"]
    assert "ø" not in tokenizer.get_vocab()


def test_a_list_of_rows_is_renewed(tokenizer, build):
    rows = [{"text": text, **tokenizer(text)} for text in LOSSY]
    assert build(rows).train_dataset == [{"text": text, **tokenizer(text)} for text in LOSSY] != rows


def test_tokenizing_on_the_fly_leaves_nothing_stale(tokenizer, build):
    train = RAW.with_transform(lambda batch: tokenizer(batch["text"]))
    assert build(train).train_dataset is train
    assert tokenizer.decode(train[4]["input_ids"]) == LOSSY[0] and "ø" not in tokenizer.get_vocab()


@pytest.mark.parametrize("beforehand", [False, True])
@pytest.mark.heavy
def test_a_stream_needs_max_rows_and_gets_the_new_ids(tokenizer, build, beforehand):
    def encode(dataset):
        return dataset.map(lambda batch: tokenizer(batch["text"]), batched=True)

    stream = encode(RAW).to_iterable_dataset() if beforehand else encode(RAW.to_iterable_dataset())
    with pytest.raises(VocabExtenderError, match="max_rows"):
        build(stream)
    trainer = build(stream.repeat(None), max_rows=20)
    assert [row["input_ids"] for row in trainer.train_dataset.take(8)] == tokenizer(RAW[:]["text"]).input_ids
    assert "ž" in tokenizer.get_vocab() and trainer.train().global_step == 3


class Rows(torch.utils.data.Dataset):
    def __init__(self, row):
        self.row = row

    def __len__(self):
        return len(LOSSY)

    def __getitem__(self, index):
        return self.row(index)


def test_a_torch_dataset_works_only_if_it_tokenizes_as_it_is_read(tokenizer, build):
    rows = [tokenizer(text) for text in LOSSY]
    with pytest.raises(VocabExtenderError, match=r"extend\(raw_dataset"):
        build(Rows(rows.__getitem__), dataset=LOSSY)
    trainer = build(Rows(lambda index: tokenizer(LOSSY[index])), dataset=LOSSY)
    assert tokenizer.decode(trainer.train_dataset[0]["input_ids"]) == LOSSY[0]


def test_no_text_and_no_unk_is_a_warning_unless_tokens_were_asked_for(tokenizer, build):
    train = Dataset.from_dict(dict(tokenizer(CLEAN)))
    with pytest.raises(VocabExtenderError, match="no text"):
        build(train, tokens="zorb")
    with pytest.warns(UserWarning, match="holds no text"):
        assert build(train).train().global_step == 3


@pytest.mark.parametrize("name", ["query_ids", "source_ids", "input_ids_b", "input_ids_chosen", "x"])
def test_a_column_of_any_name_is_renewed_or_named(tokenizer, build, name):
    def encode(dataset):
        return dataset.map(lambda row: {name: tokenizer(row["text"]).input_ids})

    raw = Dataset.from_dict({"text": ["a 🦊 ran", "the dog ran"]})
    stale = encode(raw)
    with pytest.raises(VocabExtenderError, match=f"column '{name}'"):
        build(stale.remove_columns("text"))
    assert build(stale).train_dataset[:] == encode(raw)[:] != stale[:]


@pytest.mark.downloads
@pytest.mark.parametrize(("name", "special"), [(T5, True), (BERT, True), (BERT, False)])
def test_a_column_that_is_nearly_all_unk_holds_ids(name, special, tmp_path):
    tokenizer, raw = load(name), Dataset.from_dict({"text": ["ሰላም", "ዓለም ሰላም", "ዓለም"] * 9})

    def encode():
        return raw.map(lambda row: {"query_ids": tokenizer(row["text"], add_special_tokens=special).input_ids})

    stale = encode()
    renewed = make_trainer(tmp_path, tokenizer, make_model(tokenizer), stale, VocabExtender()).train_dataset
    assert renewed[:] == encode()[:] != stale[:]


@pytest.mark.downloads
def test_lists_of_many_classes_are_not_taken_for_ids(tmp_path):
    tokenizer, generator = load(T5), random.Random(0)
    raw = Dataset.from_dict({"text": LOSSY * 30, "label_ids": [generator.sample(range(150), 3) for _ in range(120)]})
    train = make_trainer(
        tmp_path, tokenizer, make_model(tokenizer), encode(tokenizer, raw), VocabExtender()
    ).train_dataset
    assert train[:] == encode(tokenizer, raw)[:]


@pytest.mark.parametrize(
    "shape", [lambda e: {"query": e}, lambda e: {"x": torch.tensor([e.input_ids] * 2)}, lambda e: (e.input_ids,)]
)
def test_old_ids_in_a_torch_dataset_are_found_in_any_shape(tokenizer, build, shape):
    rows = [shape(tokenizer(text)) for text in LOSSY]
    with pytest.raises(VocabExtenderError, match="before"):
        build(Rows(rows.__getitem__), dataset=LOSSY)


def test_one_row_that_still_loses_text_excuses_no_others(tokenizer, tmp_path):
    raw, model = Dataset.from_dict({"text": [*LOSSY * 20, "a ø"]}), make_model(tokenizer)
    stale = encode(tokenizer, raw.select(range(40)), remove_columns="text")
    extend(raw, tokenizer, model, exclude="ø")
    fresh = encode(tokenizer, raw, remove_columns="text")
    make_trainer(tmp_path, tokenizer, model, fresh, VocabExtender())
    with pytest.raises(VocabExtenderError, match="holds UNK"):
        make_trainer(tmp_path, tokenizer, model, concatenate_datasets([stale, fresh]), VocabExtender())


def test_a_column_of_images_is_never_opened(tokenizer, build):
    paths = Dataset.from_dict({"image": ["missing.png"] * len(RAW)}).cast_column("image", Image())
    result = build(concatenate_datasets([encode(tokenizer), paths], axis=1)).train_dataset
    assert result.select_columns("input_ids")[:] == encode(tokenizer).select_columns("input_ids")[:]


def test_ids_inside_a_dict_are_named_or_renewed_by_the_users_function(tokenizer, build):
    def preprocess(batch):
        return {"query": [dict(tokenizer(text)) for text in batch["text"]]}

    stale = RAW.map(preprocess, batched=True)
    with pytest.raises(VocabExtenderError, match=r"column 'query\.input_ids'"):
        build(stale)
    assert build(stale, preprocess=preprocess).train_dataset["query"] == preprocess(RAW[:])["query"]


def test_one_fresh_example_clears_no_other(tokenizer, tmp_path):
    raw, model = Dataset.from_dict({"text": LOSSY * 50}), make_model(tokenizer)
    stale = encode(tokenizer, raw)
    extend(raw, tokenizer, model)
    joined = concatenate_datasets([stale, encode(tokenizer, raw.select([0]))])
    trainer = make_trainer(tmp_path, tokenizer, model, joined, VocabExtender())
    assert trainer.train_dataset["input_ids"] == tokenizer(joined[:]["text"]).input_ids
    with pytest.raises(VocabExtenderError, match="'input_ids' of train_dataset holds UNK"):
        make_trainer(tmp_path, tokenizer, model, joined.remove_columns("text"), VocabExtender())


def test_a_part_that_was_tokenized_in_another_way_is_never_overwritten(tokenizer, build):
    plain = encode(tokenizer, Dataset.from_dict({"text": LOSSY * 500}))
    other = Dataset.from_dict({"text": LOSSY[:1]}).map(lambda row: tokenizer("a " + row["text"][2:]))
    with pytest.raises(VocabExtenderError, match="could not be repeated"):
        build(concatenate_datasets([plain.select(range(777)), other, plain]))


def test_two_columns_that_differ_only_in_lost_text_are_not_guessed_between(tokenizer, build):
    raw = Dataset.from_dict({"other": ["the ø dog", "a ø"], "text": ["the ž dog", "a ž"]})
    with pytest.raises(VocabExtenderError, match="both 'other' and 'text'"):
        build(encode(tokenizer, raw), columns=["other", "text"])


def test_lists_of_other_numbers_are_not_taken_for_ids(tokenizer, build):
    more = {"starts": [0, 9, 41, 77], "tags": [2, 0, 1, 0], "scores": [900, 0, 5000], "one": [0]}
    result = build(encode(tokenizer).map(lambda row: more)).train_dataset
    assert result["input_ids"] == encode(tokenizer)["input_ids"] and more.items() <= result[0].items()


@pytest.mark.parametrize("audit_only", [False, True])
def test_the_summary_counts_what_the_model_is_fed(tokenizer, tmp_path, audit_only):
    train = Dataset.from_dict({"text": CLEAN}).map(lambda row: tokenizer("{ " + row["text"]))
    with pytest.warns(UserWarning, match="from a template"):
        make_trainer(
            tmp_path, tokenizer, make_model(tokenizer), train, callback := VocabExtender(audit_only=audit_only)
        )
    assert callback.extension.metrics()["row_coverage_before" if audit_only else "row_coverage_after"] == 0


@pytest.mark.parametrize("reload", [False, True])
def test_the_callback_reads_past_the_max_rows_of_extend_after_a_reload_or_not(tokenizer, tmp_path, reload):
    raw, model = Dataset.from_dict({"text": ["ž"] * 10 + ["ø"]}), make_model(tokenizer)
    extend(raw, tokenizer, model, max_rows=10)
    tokenizer.save_pretrained(tmp_path / "saved")
    tokenizer = type(tokenizer).from_pretrained(tmp_path / "saved") if reload else tokenizer
    with pytest.warns(UserWarning, match="past max_rows") if not reload else nullcontext():
        make_trainer(tmp_path, tokenizer, model, encode(tokenizer, raw, remove_columns="text"), VocabExtender())
    make_trainer(tmp_path, tokenizer, model, encode(tokenizer, raw), VocabExtender())
    assert "ø" in tokenizer.get_vocab()


def test_inputs_are_not_cut_to_the_limit_of_the_labels(tmp_path):
    tokenizer = make_tokenizer("unigram")

    def preprocess(row):
        encoded = tokenizer(row["text"], truncation=True, max_length=99)
        return {**encoded, "labels": tokenizer(text_target=row["answer"], truncation=True, max_length=6).input_ids}

    raw = Dataset.from_dict({"text": ["the " + "ž" * 20], "answer": [CLEAN[0]]})
    trainer = make_trainer(tmp_path, tokenizer, make_model(tokenizer), raw.map(preprocess), VocabExtender())
    assert trainer.train_dataset[:] == raw.map(preprocess)[:]


def test_rows_that_were_all_full_keep_their_width(tokenizer, build):
    def preprocess(batch):
        return tokenizer(batch["text"], truncation=True, max_length=8, padding="max_length")

    raw = Dataset.from_dict({"text": ["the liquor jugs", CLEAN[0]]})
    result = build(raw.map(preprocess, batched=True), tokens="liquor").train_dataset
    assert result[:] == raw.map(preprocess, batched=True)[:] and 0 in result[0]["attention_mask"]


def test_unk_from_a_template_and_stale_counts_get_warnings(tokenizer, build):
    def preprocess(batch):
        encoded = tokenizer([f"{{ {text}" for text in batch["text"]])
        return {**encoded, "weights": [[0.1] * len(row) for row in encoded.input_ids]}

    train = RAW.map(preprocess, batched=True).map(lambda row: {"prompt_len": 2, "job_position": "a"})
    with pytest.warns(UserWarning, match="from a template"), pytest.warns(UserWarning, match="'prompt_len'"):
        result = build(train, preprocess=preprocess).train_dataset
    assert result["weights"] == preprocess(RAW[:])["weights"]


def test_a_list_of_class_numbers_is_kept(tokenizer, build):
    result = build(encode(tokenizer).map(lambda row: {"labels": [0, 2]})).train_dataset
    assert result["input_ids"] == encode(tokenizer)["input_ids"] and result[0]["labels"] == [0, 2]


def encode(tokenizer, dataset=RAW, **settings):
    return dataset.map(lambda batch: tokenizer(batch["text"]), batched=True, **settings)


REFUSED = {
    "no text": (lambda t: (encode(t, remove_columns=RAW.column_names), {}), "holds UNK ids.*has no text"),
    "only an id": (
        lambda t: (encode(t, RAW.map(lambda r: {"id": "x"}), remove_columns=["text", "other"]), {}),
        "has no text",
    ),
    "filtered": (
        lambda t: (encode(t).select(range(5)), {"dataset": RAW}),
        r"extend\(raw_dataset, tokenizer, model\)",
    ),
    "reordered": (
        lambda t: (encode(t).select(range(7, -1, -1)), {"dataset": RAW}),
        "row 0 has other 'input_ids'",
    ),
    "prefix": (lambda t: (RAW.map(lambda row: t("the " + row["text"])), {}), "preprocess="),
    "tags": (lambda t: (WORDS.map(lambda batch: tag(t, batch), batched=True), {}), "'labels'.*preprocess="),
    "spans": (lambda t: (encode(t).map(lambda row: {"start_positions": 1}), {}), "start_positions"),
    "aligned": (
        lambda t: (encode(t).map(lambda row: {"weights": [0.5] * len(row["input_ids"])}), {}),
        "weights",
    ),
    "wrong function": (
        lambda t: (encode(t), {"preprocess": lambda batch: t(batch["other"])}),
        "row 0 has other",
    ),
    "other tokenizer": (
        lambda t: (encode(t), {"preprocess": lambda batch, other=copy.deepcopy(t): other(batch["text"])}),  # noqa: B008
        "same tokenizer object",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_proven_is_refused_with_nothing_changed(tokenizer, tmp_path, case):
    make, says = REFUSED[case]
    (train, options), model = make(tokenizer), make_model(tokenizer)
    trainer = make_trainer(tmp_path, tokenizer, model, train, None)
    before = snapshot(tokenizer, model)
    with pytest.raises(VocabExtenderError, match=says):
        VocabExtender(**options).attach(trainer)
    assert snapshot(tokenizer, model) == before and trainer.train_dataset is train

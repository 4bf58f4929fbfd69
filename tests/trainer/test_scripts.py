"""A script of each shape that people copy, with `extend(raw, tokenizer, model)` added before its first `map`."""

import json
from itertools import chain
from pathlib import Path

import pytest
import transformers as hf
from datasets import Dataset, DatasetDict
from helpers import CLEAN, LOSSY, make_args, make_model, make_tokenizer

from vocab_extender import VocabExtender, VocabExtenderError, extend

TEXTS, OTHERS = (LOSSY + CLEAN) * 3, CLEAN[:3] * 8
IDS = [f"ø{index}" for index in range(24)]  # No script feeds these, so `ø` must get no token.
WORDS = [text.split() for text in TEXTS]


def bert(kind, tokenizer):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return getattr(hf, kind)(hf.BertConfig(vocab_size=len(tokenizer), pad_token_id=1, **sizes))


def t5(_, tokenizer):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=len(tokenizer), **sizes))


def blocks(tokenizer, batch):
    ids = list(chain(*tokenizer(batch["text"]).input_ids))
    return {"input_ids": [ids[start : start + 8] for start in range(0, len(ids) - 7, 8)]}


def tags(tokenizer, batch):
    encoded = tokenizer(batch["tokens"], is_split_into_words=True)
    return {**encoded, "labels": [[row[w] for w in encoded.word_ids(i)] for i, row in enumerate(batch["ner_tags"])]}


def windows(tokenizer, batch):
    settings = {"truncation": "only_second", "max_length": 16, "stride": 2, "return_overflowing_tokens": True}
    encoded = tokenizer(batch["question"], batch["context"], **settings)
    owners = encoded.pop("overflow_to_sample_mapping")
    spans = dict.fromkeys(("start_positions", "end_positions"), [0] * len(owners))
    return {**encoded, **spans, "example_id": [batch["id"][owner] for owner in owners]}


def choices(tokenizer, batch):
    rows = zip(batch["sent1"], batch["sent2"], *(batch[f"ending{index}"] for index in range(4)), strict=True)
    each = [tokenizer([first] * 4, [f"{second} {end}" for end in ends]) for first, second, *ends in rows]
    return {key: [encoded[key] for encoded in each] for key in each[0]} | {"label": batch["label"]}


def summaries(tokenizer, batch):
    return tokenizer(["summarize " + text for text in batch["article"]], text_target=batch["highlights"])


def translations(tokenizer, batch):
    pairs = batch["translation"]
    return tokenizer(["translate " + pair["en"] for pair in pairs], text_target=[pair["cs"] for pair in pairs])


def sentences(tokenizer, batch):
    return batch | tokenizer(batch["sentence1"], batch["sentence2"]).data


TAGS = {"pos_tags": [["Ø"] * len(words) for words in WORDS], "ner_tags": [[0] * len(words) for words in WORDS]}
ANSWERS = [{"text": [words[0]], "answer_start": [0]} for words in WORDS]
ENDINGS = {f"ending{index}": TEXTS[index:] + TEXTS[:index] for index in range(4)}
SHAPES = {
    "causal": (
        {"text": TEXTS},
        blocks,
        lambda _, t: make_model(t),
        lambda t: hf.DataCollatorForLanguageModeling(t, False),
    ),
    "BertForMaskedLM": ({"text": TEXTS}, blocks, bert, hf.DataCollatorForLanguageModeling),
    "BertForTokenClassification": (
        {"id": IDS, "tokens": WORDS, **TAGS},
        tags,
        bert,
        hf.DataCollatorForTokenClassification,
    ),
    "BertForQuestionAnswering": (
        {
            "id": IDS,
            "title": ["Ø_a"] * 24,
            "context": TEXTS,
            "question": ["the dog"] * 12 + ["the ñ"] * 12,
            "answers": ANSWERS,
        },
        windows,
        bert,
        hf.DataCollatorWithPadding,
    ),
    "BertForMultipleChoice": (
        {"video-id": IDS, "fold-ind": IDS, "sent1": TEXTS, "sent2": OTHERS, "gold-source": ["gøld"] * 24, **ENDINGS}
        | {"label": [0, 1] * 12},
        choices,
        bert,
        hf.DataCollatorForMultipleChoice,
    ),
    "summaries": ({"id": IDS, "article": OTHERS, "highlights": TEXTS}, summaries, t5, hf.DataCollatorForSeq2Seq),
    "translation": (
        {"id": IDS, "translation": [{"en": a, "cs": b} for a, b in zip(OTHERS, TEXTS, strict=True)]},
        translations,
        t5,
        hf.DataCollatorForSeq2Seq,
    ),
    "BertForSequenceClassification": (
        {"sentence1": OTHERS, "sentence2": TEXTS, "label": [0, 1] * 12, "idx": list(range(24))},
        sentences,
        bert,
        hf.DataCollatorWithPadding,
    ),
}


def script(shape, folder, family="wordpiece", line="before", unseen=None, keeps_text=False):
    columns, function, make, collator = SHAPES[shape]
    tokenizer, train = make_tokenizer(family), Dataset.from_dict(columns)
    raw = DatasetDict(train=train, validation=Dataset.from_dict(unseen) if unseen else train)
    model = make(shape, tokenizer)
    if line == "before":
        extend(raw, tokenizer, model)
    data = raw.map(
        lambda batch: function(tokenizer, dict(batch)), batched=True, remove_columns=[] if keeps_text else list(columns)
    )
    if line == "after":
        extend(raw, tokenizer, model)
    args, callbacks = make_args(folder, max_steps=-1, num_train_epochs=1), [VocabExtender()]
    sets = {"train_dataset": data["train"], "eval_dataset": data["validation"]}
    return hf.Trainer(model, args, collator(tokenizer), processing_class=tokenizer, callbacks=callbacks, **sets)


@pytest.mark.filterwarnings("error::vocab_extender.VocabExtenderWarning")
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.heavy
def test_one_line_trains_the_new_rows_on_batches_without_unk(shape, tmp_path, caplog):
    trainer = script(shape, tmp_path)
    tokenizer, embeddings, seen = trainer.processing_class, trainer.model.get_input_embeddings(), set()
    assert "Read from the column" in caplog.text and not {"ø", "Ø"} & set("".join(tokenizer.get_vocab()))
    for batch in trainer.get_train_dataloader():
        seen.update(batch["input_ids"].flatten().tolist())
    for example in trainer.train_dataset if shape in ("summaries", "translation") else ():
        seen.update(example["labels"])
    index, start = tokenizer.convert_tokens_to_ids("🦊"), embeddings.weight.clone()
    assert tokenizer.unk_token_id not in seen and index != tokenizer.unk_token_id
    trainer.train()
    assert (embeddings.weight[index] != start[index]).any() and "eval_loss" in trainer.evaluate()
    metrics = json.loads((tmp_path / "vocab_report.json").read_bytes())["metrics"]
    assert metrics["row_coverage_before"] == trainer.state.log_history[0]["vocab/row_coverage_before"] < 1


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if "SequenceClassification" not in shape])
def test_a_bare_callback_gives_the_line_to_paste(shape, tmp_path):
    with pytest.raises(VocabExtenderError, match=r"(?s)before your first dataset.map.*extend\(raw_dataset, tok"):
        script(shape, tmp_path, line=None)


@pytest.mark.parametrize("family", ["wordpiece", "dropping"])
def test_the_line_in_the_wrong_place_is_refused(family, tmp_path):
    with pytest.raises(VocabExtenderError, match="tokenized before the extension"):
        script("causal", tmp_path, family, line="after")


@pytest.mark.parametrize("family", ["wordpiece", "dropping"])
def test_an_eval_set_with_other_lost_text_is_not_taken_for_stale(family, tmp_path):
    assert "eval_loss" in script("causal", tmp_path, family, unseen={"text": ["the å dog"] * 9}).evaluate()


@pytest.mark.parametrize("shape", ["BertForTokenClassification", "BertForMultipleChoice"])
def test_the_quick_starts_line_for_a_script_with_a_function_of_its_own_works_though_it_keeps_the_text(shape, tmp_path):
    """As transformers' run_ner.py and run_swag.py do."""
    rows = (Path(__file__).parents[2] / "docs/quick-start.md").read_text("utf-8").splitlines()
    assert "extend(raw_datasets, tokenizer, model)" in next(row for row in rows if "run_ner.py" in row)
    trainer = script(shape, tmp_path, keeps_text=True)
    assert "🦊" in trainer.processing_class.get_vocab() and trainer.train().global_step

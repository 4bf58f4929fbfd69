"""Sets that are given to `evaluate` and `predict`, and Trainers that have nothing else."""

import json

import numpy as np
import pytest
import torch
from datasets import Dataset, DatasetDict
from helpers import CLEAN, LOSSY, VARIANTS, make_model, make_tokenizer, make_trainer, snapshot

from vocab_extender import VocabExtender, VocabExtenderError, VocabExtenderWarning, extend

RAW = Dataset.from_dict({"text": (LOSSY + CLEAN) * 2})


def encode(tokenizer, raw=RAW, prefix="", **settings):
    return raw.map(lambda batch: tokenizer([prefix + text for text in batch["text"]]), batched=True, **settings)


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant != "fallback"])
@pytest.mark.parametrize("options", [{}, {"compress": 3}])
@pytest.mark.filterwarnings("ignore:compress=")
def test_a_stale_set_with_text_scores_as_a_fresh_one(variant, options, tmp_path):
    tokenizer, test = make_tokenizer(variant), Dataset.from_dict({"text": [*LOSSY[::-1], "ø the dog"]})
    stale = encode(tokenizer, test)
    trainer = make_trainer(tmp_path, tokenizer, make_model(tokenizer), encode(tokenizer), VocabExtender(**options))
    fresh = encode(tokenizer, test)
    assert stale[:] != fresh[:]
    np.testing.assert_array_equal(trainer.predict(stale).predictions, trainer.predict(fresh).predictions)
    assert trainer.evaluate(eval_dataset={"a": stale.to_list()})["eval_a_loss"] == trainer.evaluate(fresh)["eval_loss"]


@pytest.mark.parametrize(
    ("variant", "texts", "options"),
    [("bpe", LOSSY, {}), ("dropping", LOSSY, {}), ("fallback", ["the zorb"], {"tokens": "zorb"})],
)
def test_a_stale_set_without_text_is_refused_and_a_fresh_one_is_scored(variant, texts, options, tmp_path):
    tokenizer, test = make_tokenizer(variant), Dataset.from_dict({"text": texts})
    stale = encode(tokenizer, test, remove_columns="text")
    trainer = make_trainer(tmp_path, tokenizer, make_model(tokenizer), encode(tokenizer), VocabExtender(**options))
    with pytest.raises(VocabExtenderError, match="tokenized before the extension"):
        trainer.predict(stale)
    assert len(trainer.predict(encode(tokenizer, test, remove_columns="text")).predictions) == len(texts)


def test_sets_that_have_no_use_for_the_new_tokens_are_scored(tmp_path):
    tokenizer = make_tokenizer("bpe")
    clean = encode(tokenizer, Dataset.from_dict({"text": CLEAN}), remove_columns="text")
    unseen = encode(tokenizer, Dataset.from_dict({"text": ["a ø"]}))
    trainer = make_trainer(tmp_path, tokenizer, make_model(tokenizer), encode(tokenizer), VocabExtender())
    assert [len(trainer.predict(dataset).predictions) for dataset in (clean, unseen)] == [4, 1]


def test_a_later_set_is_rebuilt_with_the_users_function(tmp_path):
    tokenizer = make_tokenizer("bpe")
    train, stale = (encode(tokenizer, raw, "the ") for raw in (RAW, RAW.select([0, 1])))
    callback = VocabExtender(preprocess=lambda batch: tokenizer(["the " + text for text in batch["text"]]))
    trainer = make_trainer(tmp_path, tokenizer, make_model(tokenizer), train, callback)
    fresh = encode(tokenizer, RAW.select([0, 1]), "the ")
    assert trainer.evaluate(stale)["eval_loss"] == trainer.evaluate(fresh)["eval_loss"]


def test_a_trainer_without_a_train_set_is_audited_and_learns_nothing(tokenizer, tmp_path):
    before, callback = snapshot(tokenizer), VocabExtender(compress=5)
    with pytest.warns(VocabExtenderWarning, match="no train_dataset, so no tokens were learned"):
        model = make_model(tokenizer)
        trainer = make_trainer(tmp_path, tokenizer, model, None, callback, eval_dataset=encode(tokenizer))
    assert np.isfinite(trainer.evaluate()["eval_loss"]) and snapshot(tokenizer) == before
    assert trainer.state.log_history[-1]["vocab/eval_row_coverage_before"] == 0.5
    saved = json.loads((tmp_path / "vocab_report.json").read_bytes())
    assert "row_coverage_after" not in saved["metrics"] and saved["after"]["metrics"] == {}
    assert "100%" not in (tmp_path / "vocab_report.html").read_text("utf-8").rpartition("</style>")[2]


def test_a_trainer_with_no_sets_renews_what_it_predicts_on(tokenizer, tmp_path):
    model, stale = make_model(tokenizer), encode(tokenizer)
    extend(RAW, tokenizer, model)
    trainer = make_trainer(tmp_path, tokenizer, model, None, VocabExtender())
    np.testing.assert_array_equal(trainer.predict(stale).predictions, trainer.predict(encode(tokenizer)).predictions)


def stripping():
    tokenizer = make_tokenizer("wordpiece")
    tokenizer.backend_tokenizer.normalizer.strip_accents = True
    return tokenizer


class Encoded(torch.utils.data.Dataset):
    def __init__(self, tokenizer, texts):
        self.ids = tokenizer(texts).input_ids

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return {"input_ids": self.ids[index]}


MARKED = ["dog dóg dòg"] * 1000


@pytest.mark.heavy
def test_a_long_torch_dataset_from_before_marks_were_kept_is_refused(tmp_path):
    tokenizer = stripping()
    model, stale = make_model(tokenizer), Encoded(tokenizer, MARKED)
    with pytest.raises(VocabExtenderError, match="made beforehand"):
        make_trainer(tmp_path, tokenizer, model, stale, VocabExtender(MARKED))
    extend(MARKED, tokenizer, model)
    with pytest.raises(VocabExtenderError, match="tokenized before the extension"):
        make_trainer(tmp_path, tokenizer, model, stale, VocabExtender())
    make_trainer(tmp_path, tokenizer, model, Encoded(tokenizer, MARKED), VocabExtender()).train()


def test_one_fresh_example_does_not_clear_a_set_from_before_marks_were_kept(tmp_path):
    tokenizer = stripping()
    model, stale = make_model(tokenizer), tokenizer(MARKED[:200]).input_ids
    extend(MARKED, tokenizer, model)
    joined = Dataset.from_dict({"input_ids": stale + tokenizer(MARKED[:1]).input_ids})
    with pytest.raises(VocabExtenderError, match="tokenized before the extension"):
        make_trainer(tmp_path, tokenizer, model, joined, VocabExtender())


def test_an_unseen_character_does_not_excuse_a_set_that_is_as_old_as_the_train_set(tmp_path):
    tokenizer = make_tokenizer("bpe")
    raw = DatasetDict(train=RAW, test=Dataset.from_dict({"text": ["a fox 🦊", "a ø"]}))
    model, train = make_model(tokenizer), encode(tokenizer)
    stale = encode(tokenizer, raw["test"], remove_columns="text")
    extend(raw, tokenizer, model)
    with pytest.raises(VocabExtenderError, match="eval_dataset holds none of the new ids"):
        make_trainer(tmp_path, tokenizer, model, train, VocabExtender(), eval_dataset=stale)


@pytest.mark.filterwarnings("error::vocab_extender.VocabExtenderWarning")
def test_prompts_in_prose_are_scored_by_a_model_that_keeps_white_space(tmp_path):
    tokenizer, code = make_tokenizer("unigram"), Dataset.from_dict({"text": ["the\n  dog\n  fox"] * 2})
    model = make_model(tokenizer)
    extend(code, tokenizer, model, keep_whitespace=True)
    trainer = make_trainer(tmp_path, tokenizer, model, encode(tokenizer, code), VocabExtender())
    prompts = encode(tokenizer, Dataset.from_dict({"text": ["the lazy dog"]}), "pack my ")
    assert len(trainer.predict(prompts).predictions) == 1


def test_a_fresh_set_in_another_language_is_doubted_and_not_refused(tmp_path):
    tokenizer, other = stripping(), ["pack my box with five jugs"] * 1000
    extend(MARKED, tokenizer, model := make_model(tokenizer))
    trainer = make_trainer(tmp_path, tokenizer, model, Encoded(tokenizer, other + MARKED), VocabExtender())
    with pytest.warns(VocabExtenderWarning, match="test_dataset do not show"):
        assert len(trainer.predict(Encoded(tokenizer, other[:3])).predictions) == 3

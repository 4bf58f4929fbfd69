"""WordPiece makes one UNK of a word over 100 characters, which in a script without spaces is a whole phrase."""

import json
from pathlib import Path

import pytest
from datasets import Dataset
from helpers import (
    BERT,
    CLEAN,
    MBERT,
    ids,
    in_examples,
    load,
    make_model,
    make_tokenizer,
    make_trainer,
    round_trip,
    snapshot,
)
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from vocab_extender import Plan, VocabExtender, VocabExtenderError, audit, extend, propose
from vocab_extender.planning import planner

PHRASE = "กขค" * 50
pytestmark = pytest.mark.filterwarnings("error::vocab_extender.VocabExtenderWarning")


def knowing_thai():
    """A tokenizer for which the cut is the whole repair."""
    tokenizer = make_tokenizer("wordpiece")
    extend(["กขค"], tokenizer)
    del tokenizer.init_kwargs["vocab_extender"], tokenizer.vocab_extender_note
    return tokenizer


def tokenized(tokenizer):
    return Dataset.from_dict({"text": [PHRASE, *CLEAN]}).map(lambda row: tokenizer(row["text"]))


@pytest.mark.parametrize("make", [knowing_thai, lambda: make_tokenizer("wordpiece")], ids=["no tokens", "tokens"])
def test_a_long_phrase_comes_back_after_loading_and_other_text_keeps_its_ids(tmp_path, make):
    tokenizer, clean = make(), [*CLEAN, "a" * 100]
    before = [ids(tokenizer, text) for text in clean]
    extension = extend([PHRASE, *clean], tokenizer, make_model(tokenizer))
    assert (extension.before.causes, extension.after.causes, extension.skipped) == ({"too_long": 1}, {}, ())
    assert "cut into parts" in str(extension) and "no tokens to add" not in str(extension)

    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert round_trip(loaded, PHRASE) == f"{PHRASE[:100]} {PHRASE[100:]}"
    assert Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(PHRASE).ids == ids(loaded, PHRASE)
    assert [ids(loaded, text) for text in clean] == before
    state = snapshot(loaded)
    extend([PHRASE], loaded)
    assert snapshot(loaded) == state


def test_the_verdict_needs_no_option():
    report = str(audit([PHRASE, *CLEAN], knowing_thai()))
    assert report.splitlines()[-1].strip() == "extend(dataset, tokenizer, model)" and "byte_fallback" not in report


def test_an_audit_is_exact_after_the_cut():
    tokenizer = knowing_thai()
    extend([PHRASE], tokenizer)
    texts = [PHRASE + "ง", "ง" + PHRASE + "ง," + PHRASE, "a" * 250, f"我{PHRASE}喺 a", *CLEAN]
    unks = [ids(tokenizer, text).count(tokenizer.unk_token_id) for text in texts]
    report = audit(texts, tokenizer, sample_size=None)
    assert (report.num_unk_tokens, report.num_rows_with_loss) == (sum(unks), 3) and sum(unks) == 4
    assert report.num_tokens == sum(len(ids(tokenizer, text)) for text in texts)


def test_a_plan_holds_the_cut_and_none_of_the_phrase(tmp_path):
    tokenizer = knowing_thai()
    propose([PHRASE], tokenizer).save(tmp_path / "plan.json")
    assert PHRASE[:6] not in (tmp_path / "plan.json").read_text()
    for _ in range(2):
        Plan.load(tmp_path / "plan.json").apply(tokenizer)
    assert len(ids(tokenizer, PHRASE)) == 150 and len(tokenizer.init_kwargs["vocab_extender"]["rounds"]) == 1


def test_a_tokenizer_that_was_extended_before_keeps_its_steps():
    tokenizer = make_tokenizer("wordpiece")
    extend(["กขค"], tokenizer)
    assert "byte_fallback=True" in str(audit([PHRASE], tokenizer)).splitlines()[-1]
    assert extend([PHRASE], tokenizer).after.causes == {"too_long": 1}


def test_each_trainer_renews_ids_from_before_the_cut(tmp_path):
    tokenizer = knowing_thai()
    model, stale = make_model(tokenizer), tokenized(tokenizer)
    assert stale[0]["input_ids"] == [tokenizer.unk_token_id]
    for _ in range(2):
        trainer = make_trainer(tmp_path, tokenizer, model, stale, VocabExtender())
        assert len(trainer.train_dataset[0]["input_ids"]) == 150
    make_trainer(tmp_path, tokenizer, model, tokenized(tokenizer), VocabExtender()).train()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.heavy
def test_a_checkpoint_of_a_release_without_the_cut_resumes_with_its_own_tokens(tmp_path, monkeypatch):
    def build():
        tokenizer, saving = make_tokenizer("wordpiece"), {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
        train = Dataset.from_dict({"text": [PHRASE, "ø", *CLEAN]}).map(lambda row: tokenizer(row["text"]))
        return make_trainer(tmp_path, tokenizer, make_model(tokenizer), train, VocabExtender(), saving)

    with monkeypatch.context() as patch:
        patch.setattr(planner, "should_cut_long_words", lambda *_: False)
        build().train()
    saved, trainer = AutoTokenizer.from_pretrained(tmp_path / "checkpoint-2"), build()
    assert trainer.train(str(tmp_path / "checkpoint-2")).global_step == 4
    assert trainer.processing_class.get_vocab() == saved.get_vocab()
    assert trainer.train_dataset[0]["input_ids"] == [saved.unk_token_id]


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "phrase"),
    [(MBERT, "ภาษาไทย" * 20), (BERT, "ที่นี่มีน้ำ" * 12)],
    ids=["too long as it is", "too long once its marks are kept"],
)
def test_published_tokenizers_keep_the_cut_when_they_are_loaded(tmp_path, name, phrase):
    tokenizer = load(name)
    assert extend([phrase], tokenizer, keep_marks=True).after.num_rows_with_loss == 0
    tokenizer.save_pretrained(tmp_path)
    assert round_trip(AutoTokenizer.from_pretrained(tmp_path), phrase).replace(" ", "") == phrase
    assert json.loads(Path(tmp_path, "tokenizer.json").read_bytes())["model"]["max_input_chars_per_word"] == 100


def test_a_later_set_from_before_the_cut_is_renewed_or_refused(tmp_path):
    tokenizer = knowing_thai()
    model, stale = make_model(tokenizer), tokenized(tokenizer)
    trainer, later = make_trainer(tmp_path, tokenizer, model, stale, VocabExtender()), stale.select([0])
    assert trainer.predict(later).predictions.shape[1] == 150
    with pytest.raises(VocabExtenderError, match="tokenized before the extension"):
        trainer.predict(later.remove_columns("text"))


@pytest.mark.parametrize(("options", "most_tokens"), [({"compress": 1}, 110), ({"byte_fallback": True}, 150)])
def test_letters_that_only_long_phrases_hold_get_their_tokens_first(options, most_tokens):
    tokenizer = make_tokenizer("wordpiece")
    extend(in_examples(PHRASE), tokenizer, **options)
    assert len(ids(tokenizer, PHRASE)) <= most_tokens and round_trip(tokenizer, PHRASE).replace(" ", "") == PHRASE

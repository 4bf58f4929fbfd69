"""The tokens of `compress=` that leave a causal model worse are taken back."""

import copy
import math
import random
from functools import cache
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from helpers import ids, launch, make_model, make_tokenizer, make_trainer, snapshot
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from vocab_extender import VocabExtender, extend, propose
from vocab_extender.model.fitting import run

pytestmark = pytest.mark.filterwarnings("ignore:compress=")
WORDS = ["zorb", "blick", "quux", "flib", "wug", "snark", "plugh", "xyzzy"]


def sentences(count, seed):
    """Each word is said twice. A model that knows the spellings predicts that well, and new rows alone cannot."""
    generator = random.Random(seed)
    return [" ".join(f"{word} {word}" for word in generator.choices(WORDS, k=4)) for _ in range(count)]


TEXTS, UNSEEN = sentences(200, 1), sentences(60, 2)


@cache
def _trained(family):
    tokenizer = make_tokenizer(family)
    model = make_model(tokenizer, tied=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for step in range(150):
        batch = tokenizer([f"</s>{text}" for text in sentences(16, 10 + step)], padding=True, return_tensors="pt")
        optimizer.zero_grad()
        model(batch.input_ids, labels=batch.input_ids.where(batch.attention_mask == 1, -100)).loss.backward()
        optimizer.step()
    model.zero_grad()
    return model


def fluent(family="bpe"):
    return make_tokenizer(family), copy.deepcopy(_trained(family))


@torch.no_grad()
def bits(tokenizer, model, texts=UNSEEN):
    batches = (torch.tensor([[tokenizer.eos_token_id, *ids(tokenizer, text)]]) for text in texts)
    return sum(float(model(batch, labels=batch).loss) * (batch.shape[1] - 1) for batch in batches) / math.log(2)


def saving_each_step(folder, tokenizer, model, callback):
    train = Dataset.from_dict({"text": TEXTS}).map(lambda example: tokenizer(example["text"]))
    return make_trainer(folder, tokenizer, model, train, callback, {"save_strategy": "steps", "save_steps": 1})


@pytest.fixture
def taking_back(monkeypatch):
    """Sets what the next fits take back, as one on other hardware might: the last so many tokens."""

    monkeypatch.setattr(run, "MOST_TOKENS", 2000)  # What the fit would find does not matter then.

    def choose(count):
        def last(trial, *_):
            tokens = trial.plan.optional.tokens
            return tokens[max(len(tokens) - count, 0) :]

        monkeypatch.setattr(run, "tokens_to_take_back", last)

    return choose


@pytest.mark.heavy
def test_unseen_text_costs_what_it_did_where_all_the_tokens_would_cost_more(family, tmp_path):
    stock, (tokenizer, model), whole = fluent(family), fluent(family), fluent(family)
    plan = propose(TEXTS, tokenizer, compress=24)
    kept = plan.apply(*whole, dataset=TEXTS)
    extension = extend(TEXTS, tokenizer, model, compress=24)
    assert bits(tokenizer, model) < min(1.02 * bits(*stock), bits(*whole))
    assert kept.new_tokens == plan.new_tokens and extension.num_taken_back
    assert {token.text for token in extension.new_tokens} < {token.text for token in plan.new_tokens}
    assert extension.after.num_tokens == sum(len(ids(tokenizer, text)) for text in TEXTS)
    assert model.config.vocab_size == len(tokenizer) == len(stock[0]) + len(extension.new_tokens)
    tokenizer.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)(UNSEEN).input_ids == tokenizer(UNSEEN).input_ids
    assert str(extension).count("taken back") == 1 and "Suggested" not in str(extension)
    assert "% worse on" in str(kept).splitlines()[0] and "Try" not in str(kept)
    assert str(plan).startswith("vocab-extender: up to ")


@pytest.mark.heavy
def test_the_rows_that_stay_are_the_fitted_ones_and_the_figure_is_theirs(taking_back):
    texts, (tokenizer, model) = [f"zorb blick quux {end}" for end in "abc"] * 20, fluent()
    taking_back(2)
    extension = extend(texts, tokenizer, model, compress=6, min_word_count=2, tokens="<mark>")
    assert [token.text for token in extension.new_tokens[:1]] == ["<mark>"] and len(extension.new_tokens) == 5
    each = [bits(tokenizer, model, [text]) / len(text) for text in texts[:3]]
    assert min(abs(value / extension.bits_per_byte_after - 1) for value in each) < 0.02


def test_where_no_token_pays_nothing_changes_and_the_first_line_says_so(family, taking_back):
    tokenizer, model = fluent(family)
    tokenizer.clean_up_tokenization_spaces = family == "unigram"
    before = snapshot(tokenizer, model)
    taking_back(99)
    extension = extend(TEXTS, tokenizer, model, compress=24)
    assert "no token for compress= pays" in str(extension).splitlines()[0]
    after = snapshot(tokenizer, model)
    assert (after[0], after[2:]) == (before[0], before[2:]) and not extension.new_tokens
    assert tokenizer.clean_up_tokenization_spaces == (family == "unigram")


def test_tokens_for_lost_text_and_named_ones_stay(taking_back):
    tokenizer, model = fluent()
    taking_back(99)
    extension = extend([*TEXTS, "a 🦊"], tokenizer, model, compress=24, tokens="xyzzy")
    assert "No token for compress= pays" in " ".join(str(extension).split("Next:")[0].split())
    assert "🦊" in tokenizer.get_vocab() and len(ids(tokenizer, "xyzzy")) == 1


def test_a_second_run_adds_nothing_and_a_larger_budget_does_not_try_the_same_tokens(taking_back, tmp_path):
    tokenizer, model = fluent()
    planned = {token.text for token in propose(TEXTS, tokenizer, compress=8).new_tokens}
    taking_back(3)
    gone = planned - {token.text for token in extend(TEXTS, tokenizer, model, compress=8).new_tokens}
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert len(gone) == 3 and not extend(TEXTS, loaded, model, compress=8).new_tokens
    more = {token.text for token in propose(TEXTS, loaded, compress=12).new_tokens}
    assert len(more) == 4 and more.isdisjoint(gone)


def test_with_too_little_text_the_first_line_says_that_nothing_was_measured():
    extension = extend(TEXTS[:2], *fluent(), compress=4, min_word_count=2)
    assert "not measured" in str(extension).splitlines()[0] and "fitted on" in extension.start
    assert len(extension.new_tokens) == 4 and extension.bits_per_byte_after is None


@pytest.mark.parametrize("init", [None, "fitted"])
@pytest.mark.parametrize(("first", "second"), [(2, 5), (5, 2), (99, 2), (2, 99), (2, 2)])
@pytest.mark.heavy
def test_a_run_resumes_with_the_checkpoints_tokens_whatever_its_own_fit_takes_back(
    first, second, init, taking_back, tmp_path
):
    def trainer(count):
        tokenizer, model = fluent()
        taking_back(count)
        return saving_each_step(tmp_path, tokenizer, model, VocabExtender(compress=8, init=init))

    whole, resumed = trainer(first), trainer(second)
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert resumed.processing_class.get_vocab() == whole.processing_class.get_vocab()
    assert list(resumed.train_dataset["input_ids"]) == whole.processing_class(TEXTS).input_ids
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize(("first", "second"), [(6, 1), (1, 6), (99, 1), (1, 99)])
@pytest.mark.parametrize("multiple", [None, 4, 64])
@pytest.mark.heavy
def test_an_adapter_resumes_after_extend_with_no_trace_of_the_other_fits_tokens(
    multiple, first, second, taking_back, tmp_path
):
    def trainer(count):
        tokenizer, model = fluent()
        taking_back(count)
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
        extend(TEXTS, tokenizer, model, compress=8, pad_to_multiple_of=multiple)
        return saving_each_step(tmp_path, tokenizer, model, VocabExtender(pad_to_multiple_of=multiple))

    whole, resumed = trainer(first), trainer(second)
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    batch = torch.tensor([ids(whole.processing_class, UNSEEN[0])])
    torch.testing.assert_close(*(each.model.eval()(batch).logits for each in (resumed, whole)), atol=0.2, rtol=0)
    assert resumed.model.generation_config.suppress_tokens == whole.model.generation_config.suppress_tokens


def test_processes_that_cannot_talk_yet_take_nothing_back(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    extension = extend(TEXTS, *fluent(), compress=24)
    assert not extension.num_taken_back and "Create the Accelerator" in extension.start


@pytest.mark.slow
def test_processes_that_each_call_extend_end_with_the_same_tokens(tmp_path):
    launch(Path(__file__).with_name("take_back_script.py"), tmp_path)
    assert (tmp_path / "0").read_text() == (tmp_path / "1").read_text()

"""`init="fitted"`, `rows_only_steps` and help with the budget."""

import copy
import random

import pytest
import torch
import transformers
from datasets import Dataset
from helpers import LOSSY, ids, in_examples, make_model, make_tokenizer, make_trainer, snapshot
from peft import LoraConfig, get_peft_model

from vocab_extender import VocabExtender, VocabExtenderError, VocabExtenderWarning, audit, extend, propose

_random = random.Random(0)
PHRASES = ["zorb blick", "the quux", "flib zorb quux", "dog"]
TEXTS = [" ".join(_random.choices(PHRASES, [9, 3, 1, 1], k=4)) for _ in range(150)]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def pair(tied=False):
    tokenizer = make_tokenizer("bpe")
    return tokenizer, make_model(tokenizer, tied)


@torch.no_grad()
def loss(tokenizer, model):
    batch = torch.tensor([[tokenizer.eos_token_id, *ids(tokenizer, TEXTS[0] + " " + TEXTS[1])]])
    return float(model(batch, labels=batch).loss)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_fitted_rows_predict_the_text_better_and_nothing_else_changes(tied, lora):
    results = []
    for init in "mean", "fitted", "fitted":
        tokenizer, model = pair(tied)
        old = copy.deepcopy(model.state_dict())
        whole = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")) if lora else model
        state, trains = torch.get_rng_state(), {n for n, p in model.named_parameters() if p.requires_grad}
        extend(TEXTS, tokenizer, whole, compress=12, init=init)
        assert torch.equal(torch.get_rng_state(), state) and model.training
        assert trains <= {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        results.append(loss(tokenizer, whole))
        now = (whole.merge_and_unload() if lora else model).state_dict()
        assert all(torch.equal(now[name][: len(value)], value) for name, value in old.items())
    assert results[1] == results[2] < results[0] - 1


def test_a_plan_with_its_text_gives_the_rows_of_extend_and_a_second_run_keeps_them():
    first, second = pair(), pair()
    extend(TEXTS, *first, compress=12, init="fitted")
    propose(TEXTS, second[0], compress=12).apply(*second, dataset=TEXTS, init="fitted")
    extend(TEXTS, *first, compress=12, init="fitted")
    assert snapshot(*first) == snapshot(*second)


def test_the_default_fits_when_there_is_enough_text_and_says_what_it_did():
    assert "too little text" in extend(TEXTS, *pair(), compress=12).start
    assert "were fitted" in extend(TEXTS * 6, *pair(), compress=12).start
    assert "means of their pieces" in str(extend(LOSSY, *pair()))


@pytest.mark.parametrize("kind", ["masked", "spans"])
def test_tokens_for_lost_text_are_fitted_on_bert_and_t5(kind):
    scores = []
    for init in "mean", "fitted":
        tokenizer = make_tokenizer("wordpiece")
        torch.manual_seed(0)
        if kind == "masked":
            model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(tokenizer), **SIZES))
        else:
            sizes = {"d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1}
            model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=len(tokenizer), **sizes))
        token, *_ = extend(["🦊 🦊 🦊 🦊 a"] * 200, tokenizer, model, init=init).new_tokens
        more = {"decoder_input_ids": torch.tensor([[1, tokenizer.mask_token_id]])} if kind == "spans" else {}
        logits = model.eval()(torch.tensor([ids(tokenizer, "🦊 [MASK] 🦊 🦊 a")]), **more).logits
        scores.append(logits[0, 1].softmax(0)[token.id])
    assert scores[1] > 0.3 > scores[0]


@pytest.mark.parametrize(
    ("error", "says"), [(torch.OutOfMemoryError(), "out of memory"), (ValueError("pixels"), "cannot run on text alone")]
)
def test_a_failure_while_fitting_changes_nothing_and_the_default_falls_back(error, says):
    tokenizer, model = pair()
    before = snapshot(tokenizer, model)

    def fail(*_):
        if torch.is_grad_enabled():
            raise error

    model.model.norm.register_forward_hook(fail)
    with pytest.raises(VocabExtenderError, match=says):
        extend(TEXTS, tokenizer, model, compress=12, init="fitted")
    assert snapshot(tokenizer, model) == before and all(parameter.requires_grad for parameter in model.parameters())
    assert says in extend(TEXTS * 6, tokenizer, model, compress=12).start


def test_fitting_without_text_or_without_a_head_is_refused():
    tokenizer, model = pair()
    with pytest.raises(VocabExtenderError, match="no text to fit"):
        extend(None, tokenizer, model, tokens="zorb", init="fitted")
    with pytest.raises(VocabExtenderError, match="does not predict text"):
        extend(LOSSY, tokenizer, model.model, init="fitted")


def trainer_for(folder, lora, tied, steps, **options):
    tokenizer, model = pair(tied)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)) if lora else model
    train = Dataset.from_dict({"text": LOSSY}).map(lambda example: tokenizer(example["text"]))
    args = {"max_steps": steps, "weight_decay": 0.5, "save_strategy": "steps", "save_steps": 1}
    return make_trainer(folder, tokenizer, model, train, VocabExtender(**options), args)


@pytest.mark.parametrize(("lora", "tied"), [(False, False), (False, True), (True, False)])
def test_the_first_steps_train_only_the_new_rows_and_a_resumed_run_ends_the_same(lora, tied, tmp_path):
    trainer, states = trainer_for(tmp_path, lora, tied, 4, rows_only_steps=2), []

    class Spy(transformers.TrainerCallback):
        def on_step_begin(self, *args, model, **kwargs):
            states.append(copy.deepcopy(model.state_dict()))

    trainer.add_callback(Spy())
    trainer.train()
    size = len(make_tokenizer("bpe"))
    for name, start in states[0].items():
        old = 0 if "tokens_delta" in name else size if len(start) > size else len(start)
        assert torch.equal(states[2][name][:old], start[:old])
        assert old == len(start) or lora != ("tokens_delta" in name) or not torch.equal(states[2][name], start)
    assert all(
        not torch.equal(states[3][name], start)
        for name, start in states[0].items()
        if "q_proj.lora" in name or name.endswith("q_proj.weight")
    )
    resumed = trainer_for(tmp_path, lora, tied, 4, rows_only_steps=2)
    resumed.train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


def test_the_curve_gives_what_each_smaller_budget_saves(tmp_path):
    extension = extend(TEXTS, make_tokenizer("bpe"), compress=10)
    for budget, share in extension.compression_curve:
        after = extend(TEXTS, make_tokenizer("bpe"), compress=budget).after
        assert share == pytest.approx(1 - after.num_tokens / extension.before.num_tokens, abs=1e-4)
    assert len(extension.compression_curve) == 10 and "compress=7," in str(extension)
    assert "Tokens saved against the budget" in extension._repr_html_()


def test_words_are_those_between_spaces_and_the_finding_gives_a_gain_that_is_reached():
    tokenizer = make_tokenizer("fallback")
    texts = in_examples("किताब पढ़ो")
    assert audit(["किताब पढ़ो"], tokenizer).fragmentation.tokens_per_word == len(ids(tokenizer, "किताब पढ़ो")) / 2
    promised = int(audit(texts, tokenizer).findings[0].message.split("save about ")[1].split("%")[0])
    with pytest.warns(VocabExtenderWarning, match="yields only"):
        assert 50 < promised <= 100 * extend(texts, tokenizer, compress=2000).compression_curve[-1][1]


@pytest.mark.parametrize("init", ["mean", "fitted"])
def test_a_run_that_is_too_short_for_rows_that_were_not_fitted_gets_a_warning(init, tmp_path, recwarn):
    tokenizer, model = pair()
    train = Dataset.from_dict({"text": TEXTS}).map(lambda example: tokenizer(example["text"]))
    make_trainer(tmp_path, tokenizer, model, train, VocabExtender(compress=12, init=init)).train()
    assert any("too short" in str(item.message) for item in recwarn) == (init == "mean")


def test_steps_for_new_rows_warn_when_there_are_none(tmp_path):
    tokenizer, model = pair()
    train = Dataset.from_dict({"text": ["the dog"] * 4}).map(lambda example: tokenizer(example["text"]))
    with pytest.warns(UserWarning, match="no new rows"):
        make_trainer(tmp_path, tokenizer, model, train, VocabExtender(rows_only_steps=1)).train()

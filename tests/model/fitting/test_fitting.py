"""`init="fitted"`, `rows_only_steps` and help with the budget."""

import copy
import math
import random
import re

import pytest
import torch
import transformers
from datasets import Dataset
from helpers import LOSSY, ids, in_examples, make_model, make_tokenizer, make_trainer, snapshot
from peft import LoraConfig, get_peft_model
from torch.optim.optimizer import register_optimizer_step_pre_hook

from vocab_extender import VocabExtender, VocabExtenderError, VocabExtenderWarning, audit, extend, propose
from vocab_extender._utils.ranks import Ranks
from vocab_extender.extending.prepare import prepare
from vocab_extender.model.fitting.measure import hold_out
from vocab_extender.options import resolve_options
from vocab_extender.planning.context import Context
from vocab_extender.planning.train_text import train_text
from vocab_extender.tokenizer.view import TokenizerView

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
@pytest.mark.heavy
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


@pytest.mark.heavy
def test_a_plan_with_its_text_gives_the_rows_of_extend_and_a_second_run_keeps_them():
    first, second = pair(), pair()
    extend(TEXTS, *first, compress=12, init="fitted")
    propose(TEXTS, second[0], compress=12).apply(*second, dataset=TEXTS, init="fitted")
    extend(TEXTS, *first, compress=12, init="fitted")
    assert snapshot(*first) == snapshot(*second)


def bits_per_byte(tokenizer, model, text):
    batch = torch.tensor([[tokenizer.eos_token_id, *ids(tokenizer, text)]])
    with torch.no_grad():
        return float(model(batch, labels=batch).loss) * (batch.shape[1] - 1) / math.log(2) / len(text.encode())


@pytest.mark.heavy
def test_the_default_fits_and_reports_what_it_measured_on_a_text_that_it_did_not_see(tmp_path, caplog):
    texts, (tokenizer, model) = [f"zorb blick zorb {end}" for end in "abc"] * 20, pair()
    train = Dataset.from_dict({"text": texts}).map(lambda example: tokenizer(example["text"]))
    before, callback = (
        {text: bits_per_byte(tokenizer, model, text) for text in texts},
        VocabExtender(compress=4, min_word_count=2),
    )
    trainer = make_trainer(tmp_path, tokenizer, model, train, callback)
    extension = callback.extension
    held_out = min(before, key=lambda text: abs(before[text] - extension.bits_per_byte_before))
    assert extension.bits_per_byte_before == pytest.approx(before[held_out], abs=1e-3)
    assert extension.bits_per_byte_after == pytest.approx(bits_per_byte(tokenizer, model, held_out), rel=1e-2)
    assert (
        f"{extension.bits_per_byte_after:.3f} on your text" in extension._repr_html_()
        and "up to about 0:" in caplog.text
    )
    trainer.train()
    logged = trainer.state.log_history[0]
    assert logged["vocab/bits_per_byte_after"] < logged["vocab/bits_per_byte_before"]
    assert logged["vocab/known_bits_per_byte_after"] == pytest.approx(
        logged["vocab/known_bits_per_byte_before"], rel=0.2
    )
    assert extend(LOSSY, *pair()).bits_per_byte_after is None


@pytest.mark.heavy
def test_the_default_is_the_fit_that_fitted_asks_for():
    default, fitted = pair(), pair()
    extend(TEXTS, *default, compress=12)
    extend(TEXTS, *fitted, compress=12, init="fitted")
    assert snapshot(*default) == snapshot(*fitted)


def test_a_causal_model_gets_mean_rows_for_compress_only_on_request():
    tokenizer, model = pair()
    plan, before = propose(TEXTS, tokenizer, compress=12), snapshot(tokenizer, model)
    with pytest.raises(VocabExtenderError, match=r"no text to fit.*init='mean'"):
        plan.apply(tokenizer, model)
    assert snapshot(tokenizer, model) == before
    assert "starts as the mean" in plan.apply(tokenizer, model, init="mean").start


@pytest.mark.heavy
def test_the_ranks_that_wait_for_a_fit_are_spoken_to_at_each_step():
    class Counting(Ranks):
        def gather(self, value):
            heard.append(value)
            return [value]

    heard, (tokenizer, model) = [], pair()
    view, options = TokenizerView(tokenizer), resolve_options({})
    plan = propose(TEXTS * 30, tokenizer, compress=12)
    staged = prepare(Context(view, model, train_text(TEXTS * 30, options), options, Counting(0, 2)), plan)
    steps = int(staged.rows.description.split()[6].replace(",", "")) // 256
    assert heard.count([]) > steps > 30 and heard[-1] == [staged.rows]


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
    ("error", "says"),
    [(torch.OutOfMemoryError(), "out of memory"), (ValueError("pixels"), "running the model on text")],
)
def test_a_failure_while_fitting_changes_nothing(error, says):
    tokenizer, model = pair()
    before = snapshot(tokenizer, model)

    def fail(*_):
        if torch.is_grad_enabled():
            raise error

    model.model.norm.register_forward_hook(fail)
    with pytest.raises(VocabExtenderError, match=says):
        extend(TEXTS, tokenizer, model, compress=12)
    assert snapshot(tokenizer, model) == before and all(parameter.requires_grad for parameter in model.parameters())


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
@pytest.mark.heavy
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


@pytest.mark.parametrize(("lora", "tied"), [(False, False), (False, True), (True, False)])
@pytest.mark.heavy
def test_the_rows_move_as_at_their_own_rate_and_the_rest_as_at_the_models(lora, tied, tmp_path):
    def after_a_step(rate, **options):
        trainer = trainer_for(tmp_path / "step", lora, tied, 1, **options)
        trainer.args.learning_rate = rate
        trainer.train()
        return trainer.model.state_dict()

    slow, fast, both = after_a_step(1e-3), after_a_step(1e-1), after_a_step(1e-3, rows_learning_rate=1e-1)
    size = len(make_tokenizer("bpe"))
    for name, value in both.items():
        old = 0 if "tokens_delta" in name else min(size, len(value))
        torch.testing.assert_close((value[:old], value[old:]), (slow[name][:old], fast[name][old:]))
    whole, resumed = (trainer_for(tmp_path, lora, tied, 3, rows_learning_rate=1e-1) for _ in range(2))
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_the_rows_rate_counts_in_half_precision_where_the_models_is_rounded_away(tmp_path):
    trainer = trainer_for(tmp_path, False, True, 1, rows_learning_rate=1e-2)
    trainer.args.learning_rate, matrix = 1e-7, trainer.model.bfloat16().lm_head.weight
    start = matrix[-1].float()
    trainer.train()
    assert (matrix[-1].float() - start).abs().median().item() == pytest.approx(1e-2, rel=0.1)


def test_a_step_that_is_cut_short_leaves_the_rows_as_they_were(tmp_path):
    trainer = trainer_for(tmp_path, False, True, 1, rows_learning_rate=1e-2)
    start = trainer.model.bfloat16().lm_head.weight.clone()

    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    with register_optimizer_step_pre_hook(press_ctrl_c), pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert torch.equal(trainer.model.lm_head.weight, start)


def lengths_of_steps(folder, callback, **args):
    """For each step, how far it moved the head's old rows and its last new one."""
    (tokenizer, model), heads = pair(), []
    size, train = len(tokenizer), Dataset.from_dict({"text": LOSSY}).map(lambda example: tokenizer(example["text"]))

    class Spy(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            heads.append(model.lm_head.weight.detach().clone())

    trainer = make_trainer(folder, tokenizer, model, train, callback, args, eval_dataset=train)
    trainer.add_callback(Spy())
    trainer.train()
    return [(float(step[:size].mean()), float(step[-1].mean())) for step in torch.stack(heads).diff(dim=0).abs()]


def test_the_rows_rate_falls_with_the_models_on_a_plateau(tmp_path):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}}
    args = {"max_steps": 4, "learning_rate": 1e-3, "eval_strategy": "steps", "eval_steps": 1, **plateau}
    old, new = lengths_of_steps(tmp_path, VocabExtender(rows_learning_rate=1e-2), **args)[-1]
    assert old < 2e-5 and new == pytest.approx(10 * old, rel=0.3)


@pytest.mark.heavy
def test_old_rows_begin_at_the_usual_pace_after_the_first_steps(tmp_path):
    args = {"max_steps": 110, "learning_rate": 1e-4, "lr_scheduler_type": "constant"}
    assert lengths_of_steps(tmp_path, VocabExtender(rows_only_steps=100), **args)[-1][0] == pytest.approx(1e-4, rel=0.2)


def test_the_fit_is_measured_on_what_follows_a_shared_prompt():
    prompt = "the quick brown fox jumps over the lazy dog " * 8
    texts = [f"{prompt}zorb {number}" for number in range(600)]
    fitted, held_out = hold_out(texts, TokenizerView(make_tokenizer("bpe")))
    passages = held_out.validation + held_out.test
    assert len(set(passages)) == len(passages) == len(texts) - len(fitted) > 10


@pytest.mark.parametrize("extended_first", [False, True])
@pytest.mark.heavy
def test_a_teacher_is_fitted_as_the_student_is(extended_first, tmp_path):
    (tokenizer, student), teacher = pair(), pair()[1]
    if extended_first:
        extend(TEXTS, tokenizer, student, compress=6, pad_to_multiple_of=64)
    train = Dataset.from_dict({"text": TEXTS}).map(lambda example: tokenizer(example["text"]))
    trainer = make_trainer(tmp_path, tokenizer, student, train, transformers.TrainerCallback())
    trainer.teacher = teacher
    VocabExtender(compress=0 if extended_first else 6).attach(trainer)
    assert teacher.config.vocab_size == student.config.vocab_size
    assert loss(tokenizer, teacher) == pytest.approx(loss(tokenizer, student), abs=0.05)


@pytest.mark.parametrize(("init", "texts"), [("mean", None), (None, ["1 2 3"] * 4), (None, None)])
def test_a_teacher_gets_means_where_it_needs_no_fit_and_is_named_where_it_cannot_have_one(init, texts, tmp_path):
    (tokenizer, student), teacher = pair(), pair()[1]
    extend(TEXTS, tokenizer, student, compress=6, init=init)
    train = Dataset.from_dict({"text": texts or TEXTS}).map(lambda example: tokenizer(example["text"]))
    train = train if texts else train.remove_columns("text")
    trainer = make_trainer(tmp_path, tokenizer, student, train, transformers.TrainerCallback())
    trainer.teacher = teacher
    if not (init or texts):
        with pytest.raises(VocabExtenderError, match=r"The teacher needs rows.*Pass the dataset"):
            VocabExtender().attach(trainer)
    VocabExtender(None if init or texts else Dataset.from_dict({"text": TEXTS}), init=init).attach(trainer)
    assert teacher.config.vocab_size == student.config.vocab_size


def test_the_first_steps_hold_the_old_rows_in_an_optimizers_own_copy_too(tmp_path):
    trainer = trainer_for(tmp_path, False, False, 3, rows_only_steps=3)
    head, size = trainer.model.lm_head.weight, len(make_tokenizer("bpe"))
    trainer.optimizer = optimizer = torch.optim.ASGD(trainer.model.parameters(), lambd=0, t0=0)
    trainer.train()
    assert torch.equal(optimizer.state[head]["ax"][:size], head[:size])


def test_the_curve_gives_what_each_smaller_budget_saves(tmp_path):
    extension = extend(TEXTS, make_tokenizer("bpe"), compress=10)
    for budget, share in extension.compression_curve:
        after = extend(TEXTS, make_tokenizer("bpe"), compress=budget).after
        assert share == pytest.approx(1 - after.num_tokens / extension.before.num_tokens, abs=1e-4)
    assert len(extension.compression_curve) == 10 and "None is rare" in " ".join(str(extension).split())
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


def test_the_suggested_budget_is_that_of_the_common_tokens_whatever_was_asked_for():
    texts = [*TEXTS, *in_examples("jazzwax kvetch", 12)]

    def advice(budget):
        return re.findall(r"corpus:\s+compress=(\d+)", str(extend(texts, make_tokenizer("bpe"), compress=budget)))

    (best,) = advice(22)
    assert advice(19) == [best] and advice(int(best)) == []

"""Files that earlier releases saved keep opening. Commit 4eec415 wrote format-1, ac6df14 plan-1, and c980827 trim-1."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset
from helpers import CLEAN, LOSSY, in_examples, make_model, make_tokenizer, make_trainer, round_trip, snapshot
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tokenizers import normalizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from vocab_extender import Plan, VocabExtender, VocabExtenderError, extend, trim
from vocab_extender.report.html import page
from vocab_extender.report.terminal import plain_text

FILES = Path(__file__).parent / "released/format-1"
PLANS = FILES.with_name("plan-1")


def test_a_tokenizers_record_still_gives_a_model_its_rows_and_stops_a_second_run(family):
    saved, model = PreTrainedTokenizerFast.from_pretrained(FILES / family), make_model(make_tokenizer(family))
    record = json.loads((FILES / family / "tokenizer_config.json").read_bytes())["vocab_extender"]
    before, old = snapshot(saved), model.get_input_embeddings().weight.detach().clone()
    assert not extend(
        (LOSSY + CLEAN) * 3, saved, model, tokens=["zorb", "lazy dog"], compress=3, init="mean"
    ).new_tokens
    assert snapshot(saved) == before and round_trip(saved, "ø žluť") == "ø žluť"
    rows = model.get_input_embeddings().weight
    phrase = next(token for token in record["rounds"][0]["tokens"] if token["text"] == "lazy dog")
    assert len(rows) == len(saved)
    torch.testing.assert_close(rows[phrase["id"]], old[list(map(int, phrase["pieces"].split()))].mean(0))
    extend(["å"], saved)
    assert saved.init_kwargs["vocab_extender"]["rounds"][:2] == record["rounds"]


def test_a_models_record_still_protects_its_trained_rows():
    model = AutoModelForCausalLM.from_pretrained(FILES / "checkpoint-2")
    trained = model.lm_head.weight.clone()
    with pytest.raises(VocabExtenderError, match="would mean other tokens"):
        extend(["ø"], make_tokenizer("bpe"), model)
    extend(["ø"], PreTrainedTokenizerFast.from_pretrained(FILES / "checkpoint-2"), model)
    assert torch.equal(model.lm_head.weight[:-1], trained)


def build(folder, texts):
    tokenizer, callback = make_tokenizer("bpe"), VocabExtender()
    train = Dataset.from_dict({"text": texts}).map(lambda example: tokenizer(example["text"]))
    return make_trainer(folder, tokenizer, make_model(tokenizer, tied=True), train, callback), callback


def test_a_checkpoint_still_resumes_with_its_own_tokens_only(tmp_path):
    assert build(tmp_path, LOSSY + CLEAN)[0].train(str(FILES / "checkpoint-2")).global_step == 3
    with pytest.raises(VocabExtenderError, match="would mean other tokens"):
        build(tmp_path, ["ø"])[0].train(str(FILES / "checkpoint-2"))


def within(old, new, but=()):
    if isinstance(old, dict):
        return all(within(value, new[key], but) for key, value in old.items() if key not in but)
    if isinstance(old, list):
        return len(old) == len(new) and all(within(*pair, but) for pair in zip(old, new, strict=True))
    return old == new


def test_a_report_keeps_every_key_and_value(tmp_path):
    corrected = {"tokens_per_word", "findings"}  # They once counted pre-tokens as words.
    saved = json.loads((FILES / "vocab_report.json").read_bytes())
    del saved["fingerprint"]  # A cache key, which follows the version of `tokenizers`.
    assert within(saved, build(tmp_path, LOSSY + CLEAN)[1].extension.to_dict(), but=corrected)


TEXTS = (LOSSY + CLEAN) * 6
PLANNED_IDS = {  # As that commit gave them.
    "wordpiece": "81 98 82 26 48 61 9 104 0 17 61 9 102 40 77 95 76 78 98 22 93 103 98 99 101 100",
    "unigram": "43 55 44 3 27 10 23 3 10 61 3 0 3 18 23 3 10 60 3 41 39 53 38 40 55 3 23 52 62 13 55 56 3 59 3 58",
    "bpe": "45 160 62 170 66 105 36 0 142 22 66 101 61 39 154 94 160 144 153 113 160 163 36 167 36 166",
}
PLANNED_TEXT = " ".join([*LOSSY, "zorb <tag> lazy dog"])


@pytest.mark.parametrize("family", PLANNED_IDS)
def test_a_plan_opens_whole_and_gives_the_ids_that_it_gave(family, tmp_path):
    saved, plan = json.loads((PLANS / f"{family}.json").read_bytes())["plan"], Plan.load(PLANS / f"{family}.json")
    assert within(saved, json.loads(json.dumps(plan.to_dict())))
    tokenizer = make_tokenizer(family)
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence([normalizers.NFD(), normalizers.StripAccents()])
    plan.apply(tokenizer, make_model(tokenizer), init="mean")
    assert tokenizer(PLANNED_TEXT).input_ids == list(map(int, PLANNED_IDS[family].split()))
    assert not extend(["🦊"], tokenizer).new_tokens, "its exclusions hold"
    plan.save(tmp_path / "again.json")
    assert Plan.load(tmp_path / "again.json") == plan and "liquor" not in (tmp_path / "again.json").read_text("utf-8")


@pytest.mark.skipif(transformers.__version__ < "5", reason="that release saved it in words that only 5 reads")
def test_a_tokenizer_that_keeps_marks_keeps_its_ids_through_another_round():
    tokenizer = PreTrainedTokenizerFast.from_pretrained(PLANS / "marks")
    assert extend(["mà žluť"], tokenizer, keep_marks=True).new_tokens
    assert tokenizer(PLANNED_TEXT).input_ids == list(map(int, PLANNED_IDS["bpe"].split()))


def resumable(folder, kind, texts=TEXTS, **options):
    tokenizer, callback = make_tokenizer("bpe"), VocabExtender(compress=3, **options)
    train = Dataset.from_dict({"text": texts}).map(lambda example: tokenizer(example["text"]))
    model = make_model(tokenizer, tied=True)
    if kind == "adapter":
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"]))
    more = {"model_init": lambda: make_model(make_tokenizer("bpe"), tied=True)} if kind == "model_init" else {}
    trainer = make_trainer(folder, tokenizer, None if more else model, train, callback, {"learning_rate": 0}, **more)
    return trainer, callback


@pytest.mark.filterwarnings("ignore:compress=", "ignore:This run is too short")
@pytest.mark.parametrize("min_word_count", [10, 1], ids=["fewer tokens", "more tokens"])
@pytest.mark.parametrize("kind", ["whole", "adapter", "model_init"])
@pytest.mark.heavy
def test_a_checkpoint_resumes_with_its_own_tokens_though_the_rule_now_chooses_others(kind, min_word_count, tmp_path):
    checkpoint = PLANS / f"checkpoint-{'adapter' if kind == 'adapter' else 'whole'}"
    trainer, callback = resumable(tmp_path, kind, min_word_count=min_word_count)
    theirs, ours = PreTrainedTokenizerFast.from_pretrained(checkpoint), trainer.processing_class
    assert (len(ours) > len(theirs)) == (min_word_count == 1) and len(ours) != len(theirs)
    assert trainer.train(str(checkpoint)).global_step == 3

    assert ours.get_vocab() == theirs.get_vocab() and len(callback.extension.new_tokens) == 12
    assert trainer.train_dataset[:]["input_ids"] == theirs(TEXTS).input_ids
    saved = load_file(next(checkpoint.glob("*.safetensors")))
    rows = next(value for name, value in saved.items() if "embed_tokens" in name)
    assert torch.equal(trainer.model.get_input_embeddings().weight[-len(rows) :], rows)
    assert trainer.model.config.vocab_extender["tokens"] == 12
    assert ours.init_kwargs["vocab_extender"] == theirs.init_kwargs["vocab_extender"]


@pytest.mark.filterwarnings("ignore:compress=")
def test_a_checkpoint_of_other_data_is_still_refused(tmp_path):
    trainer, _ = resumable(tmp_path, "whole", [*TEXTS, "the ø"])
    before = snapshot(trainer.processing_class, trainer.model)
    with pytest.raises(VocabExtenderError, match="would mean other tokens"):
        trainer.train(str(PLANS / "checkpoint-whole"))
    assert snapshot(trainer.processing_class, trainer.model) == before


LATER = FILES.with_name("trim-1")
GIVEN = json.loads((LATER / "ids.json").read_bytes())
"""A text, and the ids that each tokenizer gave it when it was saved."""
needs_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="only transformers 5 reads what it saved")


def gives_its_ids(name, tokenizer):
    return tokenizer(GIVEN["text"]).input_ids == list(map(int, GIVEN["ids"][name].split()))


def opened(name):
    if name != "plan.json":
        return PreTrainedTokenizerFast.from_pretrained(LATER / name)
    tokenizer = make_tokenizer("bpe")
    Plan.load(LATER / name).apply(tokenizer)
    return tokenizer


@needs_5
@pytest.mark.parametrize("name", GIVEN["ids"])
def test_a_tokenizer_gives_the_ids_that_it_gave_also_after_another_round(name, tmp_path):
    tokenizer = opened(name)
    rounds = tokenizer.init_kwargs["vocab_extender"]["rounds"]
    assert gives_its_ids(name, tokenizer)
    assert extend(["þ"], tokenizer, special_tokens="<tag>").after.num_rows_with_loss == 0
    tokenizer.save_pretrained(tmp_path)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert gives_its_ids(name, tokenizer) and tokenizer.init_kwargs["vocab_extender"]["rounds"][:-1] == rounds


@needs_5
@pytest.mark.filterwarnings("ignore:There is too little text")
def test_a_trimmed_model_extends_and_trims_again_but_only_with_its_own_tokenizer():
    tokenizer, model = opened("trimmed"), AutoModelForCausalLM.from_pretrained(LATER / "trimmed")
    rows, record = model.lm_head.weight.clone(), model.config.vocab_extender["trim"]
    with pytest.raises(VocabExtenderError, match="not trimmed together"):
        extend(["þ"], make_tokenizer("bpe"), model)
    extend(["þ"], tokenizer, model)
    assert torch.equal(model.lm_head.weight[:-1], rows) and model.config.vocab_extender["trim"] == record
    assert trim(["the fox"] * 2, tokenizer, model).num_tokens_after < len(rows)
    assert model.config.vocab_extender["trim"]["original_size"] == record["original_size"]


@needs_5
def test_a_checkpoint_with_untrained_rows_resumes_and_they_do_not_start_again(tmp_path):
    tokenizer, model = opened("untrained"), AutoModelForCausalLM.from_pretrained(LATER / "untrained")
    rows, texts = model.lm_head.weight.clone(), [f"<|start|>{text}<|end|>" for text in CLEAN] + LOSSY
    train = Dataset.from_dict({"text": texts}).map(lambda example: tokenizer(example["text"]))
    trainer = make_trainer(tmp_path, tokenizer, model, train, VocabExtender(), {"learning_rate": 0})
    assert trainer.train(str(LATER / "untrained")).global_step == 3
    assert not extend(["<|end|>þ"], tokenizer, model).restarted and torch.equal(model.lm_head.weight[:-1], rows)
    assert model.config.vocab_extender["untrained"] == tokenizer.convert_tokens_to_ids(["<|start|>", "<|end|>"])


@pytest.mark.parametrize(("name", "says"), [("vocab_report.json", "5 new tokens"), ("trimming.json", "tokens kept")])
def test_a_saved_report_still_shows(name, says):
    saved = json.loads((LATER / name).read_bytes())
    assert says in plain_text(saved) and says in page({"": saved})


@needs_5
@pytest.mark.parametrize("name", ["excluded", "plan.json"])
def test_stored_hashes_still_keep_their_text_out_and_are_not_written_again(name, tmp_path):
    tokenizer, texts = opened(name), in_examples("ñandu 🦊 ø")  # It excluded the first two.
    assert [token.surface for token in extend(texts, tokenizer).new_tokens] == ["ø"]
    with pytest.raises(VocabExtenderError, match="Pass exclude= again"):
        extend(texts, tokenizer, compress=5)
    tokenizer.save_pretrained(tmp_path)
    Plan.load(LATER / "plan.json").save(tmp_path / "plan.json")
    hashes = json.loads((LATER / "plan.json").read_bytes())["plan"]["excluded"]
    assert len(hashes) == 2 and not any(h[2:] in path.read_text("utf-8") for h in hashes for path in tmp_path.iterdir())


def test_a_plan_with_exclusions_opens_whole():
    saved = json.loads((LATER / "plan.json").read_bytes())["plan"]
    assert within(saved, json.loads(json.dumps(Plan.load(LATER / "plan.json").to_dict())), but={"excluded"})


def test_results_that_a_release_pickled_still_open():
    """Commit c980827 pickled them."""
    report, plan, extension, trimming = pickle.loads((FILES.with_name("pickles-1") / "results.pickle").read_bytes())
    assert str(report).startswith("4 of 4 rows lose text") and "tokens kept" in str(trimming)
    tokenizer = make_tokenizer("bpe")
    assert plan.apply(tokenizer).new_tokens == extension.new_tokens and "new tokens" in str(extension)
    assert round_trip(tokenizer, LOSSY[0]) == LOSSY[0] and "would be added" in str(plan)

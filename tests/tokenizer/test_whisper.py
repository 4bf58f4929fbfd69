"""Whisper, whose new tokens go before its special tokens."""

import copy
import json
import shutil
import subprocess
import sys
import tempfile
import wave
from functools import cache, partial
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from datasets import Dataset
from helpers import in_examples, load, make_args, python, snapshot
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForSpeechSeq2Seq, WhisperForConditionalGeneration, WhisperProcessor
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from vocab_extender import Plan, VocabExtender, VocabExtenderError, audit, extend, propose, trim
from vocab_extender.cli.check import check_folder
from vocab_extender.cli.export import export_merged
from vocab_extender.cli.readers.flags import Reading

pytestmark = pytest.mark.filterwarnings("ignore:compress=")
WHISPER, OLD_SIZE = "openai/whisper-tiny", 256 + 20 + 107 + 1501
HINDI = in_examples("यह किताब बहुत अच्छी है", 12)
FEATURES = torch.randn(1, 80, 20, generator=torch.Generator().manual_seed(0))


@cache
def _processor():
    """Laid out as Whisper's is, with its empty token and without Cantonese, but with few tokens for text."""
    merges = [(first, second) for first in "abcde" for second in "fghi"][:-1]
    texts = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), ""]
    backend = Tokenizer(models.BPE({text: index for index, text in enumerate(texts)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tasks = "translate transcribe startoflm startofprev nocaptions notimestamps"
    special = [f"<|{name}|>" for name in ("endoftext", "startoftranscript", *list(LANGUAGES)[:99], *tasks.split())]
    backend.add_special_tokens(special)
    backend.add_tokens([f"<|{step / 50:.2f}|>" for step in range(1501)])
    settings = {"tokenizer_class": "WhisperTokenizer", "additional_special_tokens": special, "pad_token": special[0]}
    with tempfile.TemporaryDirectory() as folder:
        backend.save(f"{folder}/tokenizer.json")
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        return WhisperProcessor(transformers.WhisperFeatureExtractor(), load(folder))


def small():
    processor = copy.deepcopy(_processor())
    of = {text.strip("<|>"): index for text, index in processor.tokenizer.get_added_vocab().items()}
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), of["endoftext"])
    ids |= {"decoder_start_token_id": of["startoftranscript"], "begin_suppress_tokens": [220, of["endoftext"]]}
    sizes = {f"{s}coder_{name}": 1 for s in ("en", "de") for name in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.WhisperConfig(vocab_size=OLD_SIZE, d_model=16, max_source_positions=10, **sizes, **ids)
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        **ids,
        suppress_tokens=[1, of["startofprev"], of["nocaptions"]],
        lang_to_id={f"<|{code}|>": of[code] for code in list(LANGUAGES)[:99]},
        task_to_id={task: of[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=of["notimestamps"],
        prev_sot_token_id=of["startofprev"],
        is_multilingual=True,
    )
    return processor, model


def spoken(text, folder, voice="en"):
    subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", folder / "speech.wav", text], check=True)
    with wave.open(str(folder / "speech.wav")) as file:
        samples, rate = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15, file.getframerate()
    return np.interp(np.arange(0, len(samples), rate / 16_000), np.arange(len(samples)), samples).astype(np.float32)


def collate(examples):
    labels = [torch.tensor(example["labels"][1:]) for example in examples]
    padded = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
    return {"input_features": FEATURES.expand(len(labels), -1, -1), "labels": padded}


def trainer_for(folder, processor, model, train, callback, **args):
    args = make_args(folder, transformers.Seq2SeqTrainingArguments, remove_unused_columns=False, **args)
    return transformers.Seq2SeqTrainer(model, args, collate, train, processing_class=processor, callbacks=[callback])


def labelled(tokenizer, texts=HINDI, **more):
    return Dataset.from_dict({"labels": tokenizer(texts).input_ids, **more})


@torch.no_grad()
def logits_of(model, tokenizer, text="hello there"):
    return model.eval()(FEATURES, decoder_input_ids=torch.tensor([tokenizer(text).input_ids])).logits


@pytest.mark.heavy
def test_every_id_follows_through_two_extensions_and_a_stock_load(tmp_path):
    (processor, model), (stock, old_model) = small(), small()
    first = extend(HINDI, processor, model, compress=8, special_tokens=["<|gsw|>", "<laugh>"])
    second = extend(None, processor, model, tokens=["zorb"], special_tokens={"<|yue|>": "<|zh|>"})
    old_ids = [None if index is None else first.old_ids[index] for index in second.old_ids]
    assert [index for index in old_ids if index is not None] == list(range(OLD_SIZE)) and old_ids[276] is None
    for part in processor, model:
        part.save_pretrained(tmp_path)
    tokenizer, model, old = load(tmp_path), AutoModelForSpeechSeq2Seq.from_pretrained(tmp_path), stock.tokenizer
    kept = [new for new, index in enumerate(old_ids) if index is not None]
    assert tokenizer.convert_ids_to_tokens(kept) == old.convert_ids_to_tokens(range(OLD_SIZE))
    torch.testing.assert_close(logits_of(model, tokenizer)[..., kept], logits_of(old_model, old))

    ours, theirs = model.generation_config, old_model.generation_config
    for name in "suppress_tokens", "begin_suppress_tokens":
        assert [old_ids[index] for index in getattr(ours, name)] == getattr(theirs, name)
    for name in "no_timestamps_token_id", "prev_sot_token_id", "eos_token_id", "decoder_start_token_id":
        assert old_ids[getattr(ours, name)] == getattr(theirs, name)
    names = [*theirs.lang_to_id, "<|yue|>", "<|gsw|>"]
    assert [ours.lang_to_id[name] for name in names] == tokenizer.convert_tokens_to_ids(names)
    for each in tokenizer, processor.tokenizer:
        timed = each("<|0.00|> यह किताब<|1.50|>", add_special_tokens=False).input_ids
        assert each.decode(timed, decode_with_timestamps=True) == "<|0.00|> यह किताब<|1.50|>"
    rows = model.get_input_embeddings().weight
    assert rows[ours.lang_to_id["<|yue|>"]].equal(rows[ours.lang_to_id["<|zh|>"]])
    before = snapshot(tokenizer, model)
    assert not extend(HINDI, tokenizer, model, compress=8, tokens="zorb").new_tokens
    assert snapshot(tokenizer, model) == before


@pytest.mark.parametrize("code", ["yue", "gsw"])
def test_a_new_language_works_in_the_labels_and_in_generate(code, tmp_path):
    processor, model = small()
    (token,) = extend(None, processor, model, special_tokens=[f"<|{code}|>"]).new_tokens
    for part in processor, model:
        part.save_pretrained(tmp_path)
    loaded, model = load(tmp_path), AutoModelForSpeechSeq2Seq.from_pretrained(tmp_path)
    if code == "gsw":  # transformers does not list it.
        extend(None, loaded)
    for tokenizer in processor.tokenizer, loaded:
        tokenizer.set_prefix_tokens(language=code)
        tokenizer.set_prefix_tokens(task="transcribe")
        expected = f"<|startoftranscript|><|{code}|><|transcribe|><|notimestamps|>a<|endoftext|>"
        assert tokenizer.decode(tokenizer("a").input_ids) == expected
        tokenizer.set_prefix_tokens(language="hi")
        assert tokenizer.decode(tokenizer("a").input_ids) == expected.replace(code, "hi")
    written = model.generate(FEATURES, language=code, max_new_tokens=1, return_dict_in_generate=True)
    assert written["sequences"][0, 1] == token.id


def test_the_default_moves_nothing_and_the_audit_counts_long_transcripts():
    (processor, model), texts = small(), [*HINDI, "यह किताब बहुत अच्छी है " * 10, "a " * 200]
    too_long = sum(len(ids) + 2 > 448 for ids in processor.tokenizer(texts).input_ids)
    report = audit(texts, processor, model=model)
    assert report.estimates["too_long_for_decoder"] == too_long == 1 and "compress" not in report.refusals
    assert extend(texts, processor, model).old_ids == tuple(range(OLD_SIZE))
    extension = extend(texts, processor, model, compress=40)
    assert "decoder's limit of 448 tokens: 1 -> 0." in " ".join(extension.decisions)


@pytest.mark.heavy
def test_a_plan_and_a_model_that_is_caught_up_give_the_same(tmp_path):
    (processor, model), (other, late) = small(), small()
    propose(HINDI, processor, compress=8, special_tokens="<|yue|>").save(tmp_path / "plan.json")
    for _ in range(2):
        Plan.load(tmp_path / "plan.json").apply(processor, model)
    Plan.load(tmp_path / "plan.json").apply(other)
    resized = copy.deepcopy(late)
    extend(None, other, late)
    assert snapshot(other.tokenizer, late)[2:] == snapshot(processor.tokenizer, model)[2:]
    resized.resize_token_embeddings(len(other.tokenizer), mean_resizing=False)
    with pytest.raises(VocabExtenderError, match="resized by other code"):
        extend(None, other, resized)


@pytest.mark.parametrize("extends_first", [False, True])
@pytest.mark.parametrize("times", [False, True])
@pytest.mark.parametrize("options", [{"compress": 8}, {"tokens": "<x>"}, {"special_tokens": "<|yue|>"}], ids=str)
def test_labels_from_before_are_renewed_even_without_their_text(options, times, extends_first, tmp_path):
    processor, model = small()
    tokenizer, texts = processor.tokenizer, [f"<|0.50|>{text}<|2.00|>" for text in HINDI] if times else HINDI
    language = "cantonese" if "special_tokens" in options else "hindi"
    tokenizer.set_prefix_tokens(language=language, task="transcribe", predict_timestamps=times)
    old = labelled(tokenizer, texts)
    if extends_first:
        extend(HINDI, processor, model, **options)
    callback = VocabExtender() if extends_first else VocabExtender(Dataset.from_dict({"text": HINDI}), **options)
    renewed = trainer_for(tmp_path, processor, model, old, callback).train_dataset
    fresh = labelled(tokenizer, texts)
    assert renewed["labels"][:] == fresh["labels"][:] != old["labels"][:]
    assert trainer_for(tmp_path, processor, model, fresh, VocabExtender()).train_dataset is fresh


CUTS = {"no start": slice(1, None), "no end": slice(None, 9), "only text": slice(4, -1)}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_labels_without_a_whole_frame_are_renewed_and_fresh_ones_kept(cut, tmp_path):
    processor, model = small()
    tokenizer, texts = processor.tokenizer, ["<a0> x <a1> y", "<a1><a5> x", "x <a0>", "x <a102> y", "plain", "text"]
    tokenizer.set_prefix_tokens(language="hi", task="transcribe")
    old = Dataset.from_dict({"labels": [ids[cut] for ids in tokenizer(texts).input_ids]})
    extend(None, processor, model, tokens=[f"<a{number}>" for number in range(200)])
    fresh = Dataset.from_dict({"labels": [ids[cut] for ids in tokenizer(texts).input_ids]})
    assert trainer_for(tmp_path, processor, model, fresh, VocabExtender()).train_dataset is fresh
    renewed = trainer_for(tmp_path, processor, model, old, VocabExtender()).train_dataset
    stock = _processor().tokenizer
    assert tokenizer.batch_decode(renewed["labels"][:]) == stock.batch_decode(old["labels"][:])


@pytest.mark.parametrize("extends_first", [False, True])
@pytest.mark.heavy
def test_the_collator_and_the_trainers_own_generation_config_follow(extends_first, tmp_path):
    processor, model = small()
    collator = partial(collate)
    collator.decoder_start_token_id = model.config.decoder_start_token_id
    settings = {"generation_config": copy.deepcopy(model.generation_config)}
    args, options = make_args(tmp_path, transformers.Seq2SeqTrainingArguments, **settings), {"tokens": "zorb"}
    if extends_first:
        extend(None, processor, model, **options)
    callbacks = [VocabExtender(special_tokens="<|yue|>", **options)]
    train = labelled(processor.tokenizer)
    transformers.Seq2SeqTrainer(model, args, collator, train, processing_class=processor, callbacks=callbacks)
    processor.tokenizer.set_prefix_tokens(language="yue", task="transcribe")
    written = model.generate(FEATURES, language="yue", max_new_tokens=1, return_dict_in_generate=True)["sequences"]
    assert written[0, :4].tolist() == processor.tokenizer("").input_ids[:4]
    assert collator.decoder_start_token_id == written[0, 0]


def test_an_adapter_with_rows_from_before_is_refused_on_an_extended_model():
    processor, model = small()
    extend(None, processor, model, tokens=["<a>", "<b>"])
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[278, 279]))
    with pytest.raises(VocabExtenderError, match="rows by ids that new tokens move"):
        extend(None, processor, model)


def test_only_a_language_code_becomes_a_language():
    processor, model = small()
    with pytest.raises(VocabExtenderError, match="special_tokens="):
        extend(None, processor, model, tokens="<|yue|>")
    old = set(model.generation_config.lang_to_id)
    extension = extend(
        None, processor, model, special_tokens=["<|pad|>", "<|spk_1|>", "<|gsw|>"], pad_to_multiple_of=64
    )
    assert set(model.generation_config.lang_to_id) - old == {"<|gsw|>", "gsw"} and "<|gsw|>" in extension.decisions[-1]
    prompt = processor.get_decoder_prompt_ids(language="gsw", task="transcribe")
    assert processor.decode([index for _, index in prompt]) == "<|gsw|><|transcribe|><|notimestamps|>"
    extend(None, processor, tokens="<late>")
    extend(None, processor, model)
    assert model.config.eos_token_id == processor.tokenizer.eos_token_id
    assert min(model.generation_config.suppress_tokens[3:]) == len(processor.tokenizer)


def test_old_labels_with_a_mask_are_refused(tmp_path):
    processor, model = small()
    train = labelled(processor.tokenizer, decoder_attention_mask=processor.tokenizer(HINDI).attention_mask)
    with pytest.raises(VocabExtenderError, match="moves the ids of the special tokens"):
        trainer_for(tmp_path, processor, model, train, VocabExtender(tokens="किताब"))
    assert len(processor.tokenizer) == OLD_SIZE


@pytest.mark.slow
def test_an_adapter_trains_resumes_and_never_loads_onto_the_stock_model(tmp_path):
    small()[1].save_pretrained(tmp_path / "base")

    def base():
        return WhisperForConditionalGeneration.from_pretrained(tmp_path / "base")

    def trained(resume=None, compress=8):
        processor = small()[0]
        model = peft.get_peft_model(base(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
        train, callback = labelled(processor.tokenizer, text=HINDI), VocabExtender(compress=compress)
        trainer = trainer_for(tmp_path, processor, model, train, callback, save_strategy="steps", save_steps=2)
        trainer.train(resume)
        trainer.save_model(tmp_path / "adapter")
        return model, processor.tokenizer

    model, tokenizer = trained()
    logits = logits_of(model, tokenizer, HINDI[0])
    torch.testing.assert_close(logits_of(*trained(str(tmp_path / "checkpoint-2")), HINDI[0]), logits)
    assert (tmp_path / "adapter/adapter_model.safetensors").stat().st_size < 100_000
    assert "FAILED" not in {
        result.verdict for result in check_folder(tmp_path / "adapter", [], Reading(tmp_path, None, None))
    }
    grown = base()
    extend(None, load(tmp_path / "adapter"), grown)
    loaded = peft.PeftModel.from_pretrained(grown, tmp_path / "adapter")
    torch.testing.assert_close(logits_of(loaded, tokenizer, HINDI[0]), logits)
    export_merged(tmp_path / "adapter", tmp_path / "merged", None, None, None, False)
    merged = WhisperForConditionalGeneration.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits_of(merged, tokenizer, HINDI[0]), logits)
    assert merged.generation_config.no_timestamps_token_id == tokenizer.convert_tokens_to_ids("<|notimestamps|>")

    with pytest.raises(IndexError):
        peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
    with pytest.raises((ImportError, ValueError), match="HOW_TO_LOAD"):
        peft.AutoPeftModel.from_pretrained(tmp_path / "adapter")
    with pytest.raises(VocabExtenderError, match="rows by ids that new tokens move"):
        extend(None, tokenizer, model, tokens="zorb")
    with pytest.raises(VocabExtenderError, match="other new tokens"):
        trained(str(tmp_path / "checkpoint-2"), compress=0)


@pytest.mark.filterwarnings("ignore:There is too little text")
@pytest.mark.heavy
def test_a_trim_before_and_after_an_extension(tmp_path):
    processor, model = small()
    tokenizer = processor.tokenizer
    trim([*HINDI, "hello there"], processor, model, size=OLD_SIZE - 5)
    extend(HINDI, processor, model, compress=8)
    pieces, logits = tokenizer.tokenize(HINDI[0]), logits_of(model, tokenizer, HINDI[0])
    trimming = trim(HINDI, processor, model, size=len(tokenizer) - 5)
    assert tokenizer.tokenize(HINDI[0]) == pieces
    torch.testing.assert_close(logits_of(model, tokenizer, HINDI[0]), logits[..., list(trimming.old_ids)])
    tokenizer.set_prefix_tokens(language="hi", task="transcribe")
    written = model.generate(FEATURES, language="hi", max_new_tokens=1, return_dict_in_generate=True)
    assert written["sequences"][0, :4].tolist() == tokenizer("").input_ids[:4]
    fresh = labelled(tokenizer)
    assert trainer_for(tmp_path, processor, model, fresh, VocabExtender()).train_dataset is fresh


@pytest.mark.downloads
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not on the path")
def test_the_commands_folder_transcribes_english_as_before(tmp_path):
    (tmp_path / "hi.txt").write_text("\n".join(HINDI), encoding="utf-8")
    command = ["extend", "hi.txt", "--model", WHISPER, "--compress", "20", "--special-token", "<|yue|>"]
    python(Path(sys.executable).with_name("vocab-extender"), *command, "--output", "new", cwd=tmp_path)
    python(Path(sys.executable).with_name("vocab-extender"), "check", "new", cwd=tmp_path)
    speech = spoken("The weather is very good today. We will go to the park.", tmp_path)
    pipelines = (
        transformers.pipeline("automatic-speech-recognition", name) for name in (WHISPER, str(tmp_path / "new"))
    )
    stock, ours = ([run(speech, return_timestamps=times) for times in (True, "word")] for run in pipelines)
    assert ours == stock and "today" in ours[0]["text"]
    assert json.loads((tmp_path / "new/vocab.json").read_bytes())["<|endoftext|>"] > 50257

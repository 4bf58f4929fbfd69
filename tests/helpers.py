"""Small real tokenizers and models, made without a download, and the names of the published ones."""

import json
import os
import socket
import string
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import (
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

BERT = "google-bert/bert-base-uncased"
MBERT = "google-bert/bert-base-multilingual-cased"
T5 = "google-t5/t5-small"
XLMR = "FacebookAI/xlm-roberta-base"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

FAMILIES = ["wordpiece", "unigram", "bpe", "bytes"]
VARIANTS = [*FAMILIES, "dropping", "affixes", "fallback"]
CLEAN = [
    "the quick brown fox jumps over the lazy dog",
    "pack my box with five dozen liquor jugs",
    "the cat sat on the mat and the dog sat on the log",
    "我去你好 的人 我好 café 1 2 3, yes. no!",
]
LOSSY = ["the žluť dog ran", "a fox 🦊 in a box", "我去喺你好", "žluť ñ and žluť"]
SPECIAL = ["<unk>", "<pad>", "</s>"]


@cache
def _serialised(family):
    corpus = [*CLEAN * 5, " ".join(string.ascii_lowercase), string.ascii_lowercase]
    settings = {"vocab_size": 150, "special_tokens": SPECIAL, "show_progress": False}
    if family in ("wordpiece", "unigram"):
        # Their trainers break ties at random, so these two vocabularies are counted out.
        words = Counter(" ".join(corpus).split())
        letters = sorted(set("".join(words)))
        common = [word for word, count in words.items() if count > 5 and len(word) > 1]
    if family == "wordpiece":
        pieces = [*SPECIAL, *letters, *(f"##{c}" for c in letters), *common, "##ing", "##aßb"]
        backend = Tokenizer(models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token="<unk>"))
        backend.normalizer = normalizers.BertNormalizer(lowercase=False)
        backend.pre_tokenizer, backend.decoder = (
            pre_tokenizers.BertPreTokenizer(),
            decoders.WordPiece(cleanup=False),
        )
    elif family == "unigram":
        pieces = [(p, 0.0) for p in SPECIAL] + [(c, -6.0 - i / 50) for i, c in enumerate(["▁", *letters])]
        pieces += [(f"▁{word}", -4.0) for word in common] + [("ing", -5.0), ("aßb", -7.0)]
        backend = Tokenizer(models.Unigram(pieces, 0, False))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    elif family == "bytes":  # It has only the bytes that it was trained on, so it can drop text.
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
        backend.train_from_iterator(corpus, trainers.BpeTrainer(**settings))
    elif family == "affixes":
        backend = Tokenizer(models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.WhitespaceSplit(), decoders.BPEDecoder()
        backend.train_from_iterator(corpus, trainers.BpeTrainer(end_of_word_suffix="</w>", **settings))
    else:
        backend = Tokenizer(models.BPE(unk_token=None if family == "dropping" else "<unk>"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        backend.train_from_iterator(corpus, trainers.BpeTrainer(**settings))
    if family == "fallback":  # Built as Llama 2's is.
        spec = json.loads(backend.to_str())["model"]
        vocab = spec["vocab"] | {f"<0x{byte:02X}>": len(spec["vocab"]) + byte for byte in range(256)}
        backend.model = models.BPE(vocab, list(map(tuple, spec["merges"])), unk_token="<unk>", byte_fallback=True)
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
    return backend.to_str()


def make_tokenizer(family):
    backend = Tokenizer.from_str(_serialised(family))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>", eos_token="</s>"
    )
    tokenizer.add_special_tokens({"mask_token": "[MASK]"})  # It sits above the model's own vocabulary.
    return tokenizer


def make_model(tokenizer, tied=False, seed=0, spare=0):
    config = LlamaConfig(
        vocab_size=len(tokenizer) + spare,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=tied,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return LlamaForCausalLM(config)


def make_args(folder, kind=TrainingArguments, **settings):
    defaults = {
        "max_steps": 3,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 4,
        "save_strategy": "no",
    }
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    return kind(output_dir=str(folder), **defaults | quiet | settings)


def make_trainer(folder, tokenizer, model, train, callback, args=(), **more):
    from transformers import DataCollatorForLanguageModeling

    more.setdefault("data_collator", DataCollatorForLanguageModeling(tokenizer, mlm=False))
    callbacks = [callback] if callback else None
    return Trainer(
        model,
        make_args(folder, **dict(args)),
        train_dataset=train,
        processing_class=tokenizer,
        callbacks=callbacks,
        **more,
    )


def load(name):
    return AutoTokenizer.from_pretrained(name)


shared = cache(load)
"""For tests that do not change the tokenizer."""


def ids(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def round_trip(tokenizer, text):
    return tokenizer.decode(ids(tokenizer, text), clean_up_tokenization_spaces=False)


def snapshot(tokenizer, model=None):
    weights = {} if model is None else {name: value.tolist() for name, value in model.state_dict().items()}
    configs = [getattr(model, name, None) for name in ("config", "generation_config")]
    config = [item and item.to_dict() for item in configs]
    return tokenizer.backend_tokenizer.to_str(), repr(tokenizer.init_kwargs), weights, config


def python(*arguments, **settings):
    """Run a new Python process, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=900, **settings
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-12000:]
    return done.stdout


WITHOUT_US = "import sys; sys.modules['vocab_extender'] = None\n"
"""A first line after which the package cannot be imported."""


def launch(*arguments, ranks=2, config=(), path=()):
    """`accelerate launch` on CPU ranks of this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    where = ["--num_processes", ranks, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    environment |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(map(str, [Path(__file__).parent, *path])),
        "CUDA_VISIBLE_DEVICES": "",
    }
    script = [Path(__file__).with_name("rank_main.py"), *arguments]
    return python("-m", "accelerate.commands.launch", *(config or ["--multi_gpu"]), *where, *script, env=environment)


def in_examples(text, count=10):
    """`count` distinct examples that hold the text. What tells them apart is in every tiny vocabulary."""
    return [" ".join([text, *("abcdefghij"[int(digit)] for digit in str(index))]) for index in range(count)]

"""The tagging and commands tasks of quality.py, and what all its tasks share."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from datasets import load_dataset
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from vocab_extender import audit, extend
from vocab_extender._utils.compat import has_fast_bfloat16
from vocab_extender.trainer.row_steps import ScaledStep

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLOCK = time.perf_counter if DEVICE == "cuda" else time.process_time  # On a CPU, seconds of one core.
OPTIONS = {
    "ours": {},
    "characters": {"max_words": 0},
    "mean": {"init": "mean"},
    "fitted": {"init": "fitted"},
}
Rows = list[dict[str, Any]]


def prepare(method: str, name: str, model: Any, rows: Rows, **options: Any) -> Any:
    """Load the tokenizer, and extend it and the model by `method`."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    if method in OPTIONS:
        extend(rows, tokenizer, model, **OPTIONS[method] | options)
    elif method == "resize":
        extend(rows, tokenizer, **options)
    elif method == "add_tokens" and "compress" in options:
        learned = AutoTokenizer.from_pretrained(name)
        texts = [learned.decode([token.id]) for token in extend(rows, learned, **options).new_tokens]
        tokenizer.add_tokens([text for text in texts if "\ufffd" not in text])
    elif method == "add_tokens":
        tokenizer.add_tokens(list(audit(rows, tokenizer, **options).lost_characters))
    if method in ("add_tokens", "resize"):
        model.resize_token_embeddings(len(tokenizer))
    return tokenizer


def batches(rows: Rows, seed: int, size: int) -> Iterator[Rows]:
    """Plain random batches, the same for every method."""
    generator = random.Random(seed)
    while True:
        yield from chunks(generator.sample(rows, len(rows) // size * size), size)


def train(
    model: Any,
    data: Iterator[Rows],
    encode: Callable[[Rows], Any],
    rate: float,
    steps: int,
    new_ids: Sequence[int] = (),
    rows_rate: float | None = None,
) -> Iterator[Any]:
    """Yields the step, its rows and its seconds after each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    for step, rows in zip(range(1, steps + 1), data, strict=False):
        start = CLOCK()
        # Where a few rows are much longer, two passes give the same gradient with less padding.
        ordered = sorted(rows, key=lambda row: len(str(row)))
        parts = [encode(part) for part in chunks(ordered, 12)]
        labels = [int((part["labels"] != -100).sum()) for part in parts]
        for part, count in zip(parts, labels, strict=True):
            with mixed_precision():
                loss = model.train()(**part.to(DEVICE)).loss
            (loss * count / sum(labels)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaled = rows_rate and ScaledStep(model, optimizer, list(new_ids), rows_rate)
        optimizer.step()
        if scaled:
            scaled.release()
        optimizer.zero_grad()
        model.eval()
        yield step, rows, CLOCK() - start


def mixed_precision() -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=has_fast_bfloat16(torch.device(DEVICE)))


def chunks(rows: Rows, size: int) -> Iterator[Rows]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def tagging(method: str, rate: float, seed: int, rows: Rows, test: Rows, args: argparse.Namespace) -> dict[str, float]:
    name, column = args.model, "pos" if "pos" in rows[0] else "upos"
    tags = {tag: index for index, tag in enumerate(sorted({tag for row in rows for tag in row[column]}))}
    model = AutoModelForTokenClassification.from_pretrained(name, num_labels=len(tags)).to(DEVICE)
    if method == "fitted":  # That needs the head that the model was pretrained with.
        whole = AutoModelForMaskedLM.from_pretrained(name).to(DEVICE)
        tokenizer = prepare(method, name, whole, [{"text": " ".join(row["tokens"])} for row in rows])
        model.set_input_embeddings(whole.get_input_embeddings())
    else:
        tokenizer = prepare(method, name, model, rows, columns="tokens")
    test = sorted(test[:1000], key=lambda row: len(row["tokens"]))

    def encode(batch: Rows) -> Any:
        words = [row["tokens"] for row in batch]
        encoded = tokenizer(words, is_split_into_words=True, padding=True, truncation=True, return_tensors="pt")
        encoded["labels"] = torch.full_like(encoded["input_ids"], -100)
        for index, row in enumerate(batch):
            for word, tag in enumerate(row[column]):
                if span := encoded.word_to_tokens(index, word):
                    encoded["labels"][index, span.start] = tags.get(tag, -100)
        return encoded

    @torch.no_grad()
    def accuracy() -> float:
        encoded = (encode(batch).to(DEVICE) for batch in chunks(test, 50))
        right = sum(int((model(**batch).logits.argmax(-1) == batch["labels"]).sum()) for batch in encoded)
        return 100 * right / sum(len(row[column]) for row in test)

    torch.manual_seed(seed)
    steps = args.steps or 200
    run = train(model, batches(rows, seed, 16), encode, rate, steps)
    return {"accuracy" if step == steps else "accuracy_50": accuracy() for step, _, _ in run if step in (50, steps)}


def commands(method: str, rate: float, seed: int, rows: Rows, test: Rows, args: argparse.Namespace) -> dict[str, float]:
    from sacrebleu import corpus_chrf

    name = args.model
    model = AutoModelForSeq2SeqLM.from_pretrained(name).to(DEVICE)
    tokenizer = prepare(method, name, model, rows, columns=["request", "command"])
    test = sorted(test[:1000], key=lambda row: len(row["command"]))

    def encode(batch: Rows) -> Any:
        requests, targets = ([row[column] for row in batch] for column in ("request", "command"))
        encoded = tokenizer(
            requests, text_target=targets, padding=True, truncation=True, max_length=96, return_tensors="pt"
        )
        encoded["labels"][encoded["labels"] == tokenizer.pad_token_id] = -100
        return encoded

    torch.manual_seed(seed)
    for _ in train(model, batches(rows, seed, 16), encode, rate, args.steps or 300):
        pass
    written = []
    for batch in chunks(test, 50):
        inputs = tokenizer([row["request"] for row in batch], padding=True, return_tensors="pt").to(DEVICE)
        ids = model.generate(**inputs, max_new_tokens=64)
        written += tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    wanted = [" ".join(row["command"].split()) for row in test]
    exact = [" ".join(ours.split()) == theirs for ours, theirs in zip(written, wanted, strict=True)]
    stock = AutoTokenizer.from_pretrained(name)
    hard = [match for match, text in zip(exact, wanted, strict=True) if stock.unk_token_id in stock(text).input_ids]
    return {
        "chrf": corpus_chrf(written, [wanted]).score,
        "exact": 100 * statistics.mean(exact),
        "exact_with_lost_character": 100 * statistics.mean(hard),
        "rows_with_lost_character": len(hard),
    }


def read(path: str) -> Rows:
    return load_dataset("json", data_files=path, split="train").to_list()

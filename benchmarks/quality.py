"""Does extending make a better model in the same number of steps?

Compares no extension, `add_tokens` with the default resize, and this package, at equal steps, data and seeds.
Each run appends a line to the results file as it ends. docs/quality.md names the corpora.

    python benchmarks/quality.py tagging train.jsonl test.jsonl --seeds 0 1 2
    python benchmarks/quality.py commands train.jsonl test.jsonl
    python benchmarks/quality.py language train.jsonl test.jsonl --english english.jsonl
"""

import argparse
import json
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import load_dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from vocab_extender import audit, extend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLOCK = time.perf_counter if DEVICE == "cuda" else time.process_time  # On a CPU, seconds of one core.
HELD_OUT = 1000  # The last rows of the train file are never trained on. Tune on those, with --validation.
METHODS = ["none", "add_tokens", "ours"]
Rows = list[dict[str, Any]]


def prepare(method: str, name: str, model: Any, rows: Rows, **options: Any) -> Any:
    """Load the tokenizer, and extend it and the model by `method`."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    if method in ("ours", "characters"):
        extend(rows, tokenizer, model, max_words=1000 if method == "ours" else 0, **options)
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


def batches(rows: Rows, seed: int, size: int, length: Callable[[Any], int] = lambda row: 0) -> Iterator[Rows]:
    """Shuffled batches, the same for every method. Rows of a similar `length` go together."""
    generator = random.Random(seed)
    while True:
        pool = sorted(generator.sample(rows, 16 * size), key=length)
        yield from generator.sample(list(chunks(pool, size)), 16)


def train(model: Any, data: Iterator[Rows], encode: Callable[[Rows], Any], rate: float, steps: int) -> Iterator[Any]:
    """Yields the step, its rows and its seconds after each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    for step, rows in zip(range(1, steps + 1), data, strict=False):
        start = CLOCK()
        # Where a few rows are much longer, two passes give the same gradient with less padding.
        ordered = sorted(rows, key=lambda row: len(row.get("tokens", ())))
        parts = [encode(part) for part in (chunks(ordered, 12) if "tokens" in rows[0] else [rows])]
        labels = [int((part["labels"] != -100).sum()) for part in parts]
        for part, count in zip(parts, labels, strict=True):
            (model.train()(**part.to(DEVICE)).loss * count / sum(labels)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        model.eval()
        yield step, rows, CLOCK() - start


def chunks(rows: Rows, size: int) -> Iterator[Rows]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def tagging(method: str, seed: int, rows: Rows, test: Rows, args: argparse.Namespace) -> dict[str, float]:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tags = {tag: index for index, tag in enumerate(sorted({tag for row in rows for tag in row["pos"]}))}
    model = AutoModelForTokenClassification.from_pretrained(name, num_labels=len(tags)).to(DEVICE)
    tokenizer = prepare(method, name, model, rows, columns="tokens")
    test = sorted(test[:1000], key=lambda row: len(row["tokens"]))

    def encode(batch: Rows) -> Any:
        words = [row["tokens"] for row in batch]
        encoded = tokenizer(words, is_split_into_words=True, padding=True, truncation=True, return_tensors="pt")
        encoded["labels"] = torch.full_like(encoded["input_ids"], -100)
        for index, row in enumerate(batch):
            for word, tag in enumerate(row["pos"]):
                if span := encoded.word_to_tokens(index, word):
                    encoded["labels"][index, span.start] = tags.get(tag, -100)
        return encoded

    @torch.no_grad()
    def accuracy() -> float:
        encoded = (encode(batch).to(DEVICE) for batch in chunks(test, 50))
        right = sum(int((model(**batch).logits.argmax(-1) == batch["labels"]).sum()) for batch in encoded)
        return 100 * right / sum(len(row["pos"]) for row in test)

    torch.manual_seed(seed)
    steps = args.steps or 200
    run = train(model, batches(rows, seed, 16), encode, 2e-4, steps)
    return {f"accuracy_{step}": accuracy() for step, _, _ in run if step in (50, steps)}


def commands(method: str, seed: int, rows: Rows, test: Rows, args: argparse.Namespace) -> dict[str, float]:
    from sacrebleu import corpus_chrf

    name = "google-t5/t5-small"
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
    data = batches(rows, seed, 16, lambda row: len(row["request"]) + 2 * len(row["command"]))
    for _ in train(model, data, encode, 1e-3, args.steps or 300):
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


def language(method: str, seed: int, rows: Rows, test: Rows, args: argparse.Namespace) -> dict[str, float]:
    name = "HuggingFaceTB/SmolLM2-135M"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    tokenizer = prepare(method, name, model, rows, columns="text", compress=2000)
    tokenizer.pad_token = tokenizer.eos_token
    english = read(args.english)
    held_out = {"cantonese": test[:250], "english": english[-50:] if args.validation else english[:50]}

    def encode(batch: Rows) -> Any:
        encoded = tokenizer([tokenizer.eos_token + row["text"] for row in batch], padding=True, return_tensors="pt")
        encoded["labels"] = encoded["input_ids"].masked_fill(encoded["attention_mask"] == 0, -100)
        return encoded

    @torch.no_grad()
    def bits_per_byte(step: int) -> dict[str, float]:
        """Loss per token does not compare across tokenizers."""
        scores = {}
        for label, texts in held_out.items():
            encoded = (encode(b).to(DEVICE) for b in chunks(sorted(texts, key=lambda row: len(row["text"])), 20))
            nats = sum(float(model(**b).loss * (b["labels"][:, 1:] != -100).sum()) for b in encoded)
            scores[f"{label}_{step}"] = nats / math.log(2) / sum(len(row["text"].encode()) for row in texts)
        return scores

    torch.manual_seed(seed)
    scores, speeds, steps = bits_per_byte(0), [], args.steps or 100
    for step, batch, seconds in train(model, batches(rows, seed, 8, lambda row: len(row["text"])), encode, 3e-4, steps):
        speeds.append(sum(len(row["text"]) for row in batch) / seconds)
        if step in (50, steps):
            scores |= bits_per_byte(step)
    return scores | {"characters_per_second": statistics.median(speeds)}


TASKS = {task.__name__: task for task in (tagging, commands, language)}


def read(path: str) -> Rows:
    return load_dataset("json", data_files=path, split="train").to_list()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--english", help="English rows, on which the language task shows forgetting")
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=[*METHODS, "resize", "characters"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--validation", action="store_true", help="score the held-out train rows, for tuning")
    parser.add_argument("--results", type=Path, default=Path("outputs/quality.jsonl"))
    args = parser.parse_args()
    if args.task == "language" and not args.english:
        parser.error("the language task needs --english")
    transformers.logging.set_verbosity_error()
    torch.set_flush_denormal(True)  # Tiny gradients are very slow on some CPUs.
    rows = read(args.train)
    test = rows[-HELD_OUT:] if args.validation else read(args.test)
    args.results.parent.mkdir(parents=True, exist_ok=True)
    for seed in args.seeds:
        for method in args.methods:
            torch.manual_seed(seed)
            scores = TASKS[args.task](method, seed, rows[:-HELD_OUT], test, args)
            line = json.dumps(
                {"task": args.task, "method": method, "seed": seed, "validation": args.validation} | scores
            )
            print(line, flush=True)
            with args.results.open("a") as results:
                print(line, file=results)


if __name__ == "__main__":
    main()

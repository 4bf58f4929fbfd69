"""Times `audit` beside other ways to find UNKs, in one run and on the same cores, and checks its counts.

    python benchmarks/scan.py speed corpus.txt google-t5/t5-small [more tokenizers]
    python benchmarks/scan.py growth corpus.txt google-t5/t5-small
    python benchmarks/scan.py stream corpus.txt google-t5/t5-small --rows 80_000_000

The third-party column needs `pip install tokie gigatoken`. docs/reference/performance.md names the corpora.
"""

import argparse
import math
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import transformers
from datasets import Dataset, concatenate_datasets, load_dataset

from vocab_extender import VocabExtender, audit


def timed(function: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The median time, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return float(np.median(times)), result


def map_and_search(dataset: Dataset, tokenizer: Any, unk_id: int) -> tuple[int, int]:
    """(a) Rows with UNK, and UNK tokens."""
    mapped = dataset.map(
        lambda batch: tokenizer(batch["text"], add_special_tokens=False),
        batched=True,
        keep_in_memory=True,
        load_from_cache_file=False,
        new_fingerprint="benchmark",
    )
    ids = mapped.data["input_ids"]
    rows = pc.list_parent_indices(ids).filter(pc.equal(pc.list_flatten(ids), unk_id))
    return len(pc.unique(rows)), len(rows)


def word_set(dataset: Dataset, tokenizer: Any, unk_id: int) -> list[str]:
    """(b) Normalize, pre-tokenize into a set, and tokenize the set."""
    backend, words = tokenizer.backend_tokenizer, set()
    normalize = backend.normalizer.normalize_str if backend.normalizer else str
    for batch in dataset.iter(1000):
        for text in batch["text"]:
            words.update(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(normalize(text)))
    return [word for word in words if any(token.id == unk_id for token in backend.model.tokenize(word))]


def third_party(dataset: Dataset, tokenizer: Any, unk_id: int) -> dict[str, tuple[float, int]]:
    """(c) Seconds and UNK tokens for each one that installs and takes this tokenizer. Loading is not timed."""

    def with_tokie(path: str) -> Callable[[list[str]], int]:
        import tokie

        fast = tokie.Tokenizer.from_json(path)
        return lambda texts: sum(e.ids.count(unk_id) for e in fast.encode_batch(texts, add_special_tokens=False))

    def with_gigatoken(path: str) -> Callable[[list[str]], int]:
        import awkward
        import gigatoken

        fast = gigatoken.Tokenizer.from_json(Path(path).read_bytes())
        return lambda texts: int((awkward.to_numpy(awkward.flatten(fast.encode_batch(texts))) == unk_id).sum())

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for name, load in ("tokie", with_tokie), ("gigatoken", with_gigatoken):
            try:
                count = load(f"{folder}/tokenizer.json")
                results[name] = timed(lambda count=count: sum(count(b["text"]) for b in dataset.iter(50_000)))
            except Exception as error:
                print(f"  {name} is left out: {error!r:.90}")
    return results


def floor(dataset: Dataset) -> None:
    """(d) One NumPy pass over the same bytes: a histogram."""
    for chunk in dataset.data["text"].chunks:
        np.bincount(np.frombuffer(chunk.buffers()[2], np.uint8))


def speed(dataset: Dataset, tokenizer: Any, args: argparse.Namespace) -> None:
    unk_token = getattr(tokenizer.backend_tokenizer.model, "unk_token", tokenizer.unk_token)
    unk_id = tokenizer.convert_tokens_to_ids(unk_token) if unk_token else len(tokenizer)
    ours, report = timed(lambda: audit(dataset, tokenizer), repeats=5)
    usual, (rows, unks) = timed(lambda: map_and_search(dataset, tokenizer, unk_id))
    # The marker's own spelling in the text gives the UNK id, and is no loss.
    holds_marker = dataset.filter(
        lambda texts: [(unk_token or "\0") in t for t in texts],
        input_columns="text",
        batched=True,
        keep_in_memory=True,
    )
    if len(holds_marker):
        marker_rows, marker_unks = map_and_search(holds_marker, tokenizer, unk_id)
        real = audit(holds_marker, tokenizer)
        rows, unks = rows - marker_rows + real.num_rows_with_loss, unks - marker_unks + real.num_unk_tokens
    if "dropped" in report.causes:  # (a) cannot see those rows.
        rows = report.num_rows_with_loss
    if (report.num_rows_with_loss, report.num_unk_tokens) != (rows, unks):
        raise SystemExit(f"The counts differ: {report.num_rows_with_loss}, {report.num_unk_tokens} and {rows}, {unks}")
    print(f"  audit: {ours:.3f} s, {rows / len(dataset):.1%} of rows with loss, {unks:,} UNK tokens, equal to (a)")
    others = {
        "(a) map and search": usual,
        "(b) word set, ten times a tenth": 10 * timed(lambda: word_set(dataset.shard(10, 5), tokenizer, unk_id))[0],
    }
    for name, (seconds, count) in third_party(dataset, tokenizer, unk_id).items():
        others[f"(c) {name}, {count:,} UNK tokens"] = seconds
    others["(d) floor"] = timed(lambda: floor(dataset), repeats=3)[0]
    for name, seconds in others.items():
        print(f"  {name}: {seconds:.2f} s, {seconds / ours:.1f} times ours", flush=True)


def with_memory(function: Callable[[], Any]) -> tuple[float, Any, float]:
    """Also the peak of the process's own memory, in MB above the start. Mapped files do not count."""

    def own() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    readings, done = [own()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            readings.append(own())

    threading.Thread(target=watch, daemon=True).start()
    seconds, result = timed(function)
    done.set()
    return seconds, result, (max(readings) - readings[0]) / 1e6


def growth(dataset: Dataset, tokenizer: Any, args: argparse.Namespace) -> None:
    larger = concatenate_datasets([dataset] * 10)
    ten, _, memory = with_memory(lambda: audit(larger, tokenizer))
    one, _ = timed(lambda: audit(dataset, tokenizer), repeats=3)
    print(f"  once: {one:.2f} s. Ten times over: {ten:.2f} s, {ten / one:.1f} times as long, {memory:.0f} MB")


def stream(dataset: Dataset, tokenizer: Any, args: argparse.Namespace) -> None:
    files = [args.corpus] * math.ceil(args.rows / len(dataset))
    rows = load_dataset("text", data_files=files, split="train", streaming=True)
    seconds, report, memory = with_memory(lambda: audit(rows, tokenizer, max_rows=args.rows))
    print(f"  {report!r}, from the file {len(files)} times over: {seconds:.0f} s, {memory:.0f} MB")


def shuffled(dataset: Dataset, tokenizer: Any, args: argparse.Namespace) -> None:
    views = {
        "shuffled": dataset.shuffle(0, keep_in_memory=True),
        "filtered": dataset.filter(lambda texts: [len(t) % 5 > 0 for t in texts], input_columns="text", batched=True),
        "split": dataset.train_test_split(0.1, seed=0)["train"],
    }
    flat = timed(lambda: audit(dataset, tokenizer), repeats=5)[0]
    for name, view in views.items():
        print(f"  {name}: {timed(partial(audit, view, tokenizer), repeats=5)[0] / flat:.2f} times the flat one")


def callback(dataset: Dataset, tokenizer: Any, args: argparse.Namespace) -> None:
    """From building the Trainer to the end of its first step, with a tiny model."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(tokenizer), **sizes))
    encode = partial(dataset.map, batched=True, keep_in_memory=True, load_from_cache_file=False)
    usual, tokenized = timed(lambda: encode(lambda batch: tokenizer(batch["text"], truncation=True)))
    collator, extender = transformers.DataCollatorForLanguageModeling(tokenizer), VocabExtender()
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(folder, max_steps=1, save_strategy="no", report_to="none")
        build = partial(transformers.Trainer, model, settings, collator, tokenized, processing_class=tokenizer)
        ours = timed(lambda: build(callbacks=[extender]).train())[0]
    print(f"  {extender.extension.before!r}: {ours:.1f} s, {ours / usual:.2f} of tokenizing ({usual:.1f} s)")


def cap(dataset: Dataset, tokenizer: Any, args: argparse.Namespace) -> None:
    seconds, report, memory = with_memory(lambda: audit(dataset, tokenizer))
    print(f"  {len(report.lost_words):,} lost words: {seconds:.1f} s, {memory:.0f} MB")


def cluster(dataset: Dataset, tokenizer: Any, args: argparse.Namespace) -> None:
    import dask.dataframe as dd
    from distributed import Client

    expected = audit(concatenate_datasets([dataset] * 16), tokenizer).to_dict()
    only_here = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    only_here["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with tempfile.TemporaryDirectory() as folder:
        twice = pa.concat_tables([dataset.data.table] * 2)
        for index in range(8):
            pq.write_table(twice, f"{folder}/{index}.parquet")
        for workers in 1, 2:
            with Client(n_workers=workers, **only_here) as client:
                client.run(exec, "import vocab_extender.api, transformers")
                seconds, report = timed(lambda: audit(dd.read_parquet(folder), tokenizer))
            print(f"  {workers} workers: {seconds:.1f} s for 16 copies, same counts: {report.to_dict() == expected}")


def main() -> None:
    modes = {mode.__name__: mode for mode in (speed, shuffled, callback, growth, cap, stream, cluster)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("corpus", help="a text file with one row a line")
    parser.add_argument("tokenizers", nargs="+")
    parser.add_argument("--rows", type=int, default=80_000_000)
    args = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    dataset = load_dataset("text", data_files=args.corpus, split="train")
    for name in args.tokenizers:
        print(f"{name} on {Path(args.corpus).name}", flush=True)
        modes[args.mode](dataset, transformers.AutoTokenizer.from_pretrained(name), args)


if __name__ == "__main__":
    main()

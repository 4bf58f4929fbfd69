"""What `trim` saves, and what it costs. The files are JSON Lines with a `text`, apart from `count`'s plain text.

`step` also runs skeletoken, if that is installed, and gives it our list of tokens.
"""

import argparse
import json
import statistics
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import torch
from datasets import Dataset, disable_caching
from memory import peak_of
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

from vocab_extender import trim
from vocab_extender.auditing.scan import scan_splits
from vocab_extender.options import resolve_options
from vocab_extender.tokenizer.view import TokenizerView


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def read(path):
    return [json.loads(line)["text"] for line in Path(path).read_text("utf-8").splitlines()]


def costs(tokenizer, model, texts):
    """The megabytes on disk, those in memory during a masked-LM step with AdamW, and the step's seconds."""
    with tempfile.TemporaryDirectory() as folder:
        for part in tokenizer, model:
            part.save_pretrained(folder)
        on_disk = sum(path.stat().st_size for path in Path(folder).iterdir())
    torch.manual_seed(0)
    batch = DataCollatorForLanguageModeling(tokenizer)([tokenizer(text) for text in texts[:8]])
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0, fused=True)

    def train():
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    train()
    in_memory = 3 * model.get_memory_footprint() + peak_of(train)  # AdamW holds two more copies.
    return on_disk / 1e6, in_memory / 1e6, statistics.median(timed(train)[1] for _ in range(3))


def step(args):
    def load():
        return AutoTokenizer.from_pretrained(args.model), AutoModelForMaskedLM.from_pretrained(args.model)

    texts, pair = read(args.train), load()
    before = costs(*pair, texts)
    trimming, seconds = timed(lambda: trim(texts, *pair))
    for name, was, now in zip(("File MB", "Memory MB", "Step s"), before, costs(*pair, texts), strict=True):
        print(f"{name}: {was:,.1f} -> {now:,.1f}, a ratio of {now / was:.2f}")
    print(f"trim: {seconds:.1f} s")
    if find_spec("skeletoken"):
        stock = load()
        print(f"skeletoken: {timed(lambda: with_skeletoken(*stock, trimming.old_ids))[1]:.1f} s")


def with_skeletoken(tokenizer, model, old_ids):
    from skeletoken import TokenizerModel
    from skeletoken.external.transformers import reshape_embeddings

    kept, edited = set(old_ids), TokenizerModel.from_transformers_tokenizer(tokenizer)
    edited = edited.remove_tokens_from_vocabulary(
        [token for token, i in tokenizer.get_vocab().items() if i not in kept]
    )
    return edited.to_transformers(), reshape_embeddings(model, edited)


def search(args):
    """Each held-out sentence is looked up by its first three words."""
    from sentence_transformers import SentenceTransformer

    model, answers = SentenceTransformer(args.model), read(args.test)
    queries = [" ".join(text.split()[:3]) for text in answers]

    def top_1():
        best = model.similarity(model.encode(queries), model.encode(answers)).argmax(dim=1)
        return float((best == torch.arange(len(best))).float().mean())

    before = top_1()
    trim(read(args.train), model.tokenizer, model)
    print(f"Top-1 of {len(queries)}: {before:.3f} -> {top_1():.3f}")


def count(args):
    disable_caching()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    data = Dataset.from_dict({"text": Path(args.train).read_text("utf-8").splitlines()})
    _, ours = timed(lambda: scan_splits(data, TokenizerView(tokenizer), resolve_options({}), count_ids=True))
    _, theirs = timed(lambda: data.map(lambda batch: tokenizer(batch["text"]), batched=True))
    print(f"Counting took {ours:.1f} s, and map {theirs:.1f} s: {theirs / ours:.1f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["step", "search", "count"])
    parser.add_argument("model")
    parser.add_argument("train")
    parser.add_argument("test", nargs="?")
    args = parser.parse_args()
    {"step": step, "search": search, "count": count}[args.task](args)

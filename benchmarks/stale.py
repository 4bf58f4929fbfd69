"""How long it takes to find that a tokenized dataset is not stale, as a share of the time that tokenizing it took."""

import argparse
import time
import warnings
from itertools import cycle, islice
from pathlib import Path

from datasets import Dataset, disable_progress_bars
from transformers import AutoConfig, AutoModel, AutoTokenizer

from vocab_extender import extend, trim
from vocab_extender.options import resolve_options
from vocab_extender.retokenize.history import History
from vocab_extender.retokenize.tokenized_set import SharedSettings, TokenizedSet
from vocab_extender.retokenize.without_text import KnownFacts
from vocab_extender.tokenizer.view import TokenizerView


def measure(name: str, change: str, lines: list[str], size: int) -> str:
    tokenizer = AutoTokenizer.from_pretrained(name)
    if change == "trim":
        trim(lines, tokenizer, AutoModel.from_config(AutoConfig.from_pretrained(name)))
    else:
        extend(lines, tokenizer, compress=2000 if change == "compress" else 0)
    raw = Dataset.from_dict({"text": list(islice(cycle(lines), size))})
    start = time.perf_counter()
    tokenized = raw.map(lambda batch: tokenizer(batch["text"]), batched=True)
    tokenizing, shares = time.perf_counter() - start, []
    for dataset in tokenized, tokenized.remove_columns("text"):
        start = time.perf_counter()
        setting = SharedSettings(History(TokenizerView(tokenizer)), resolve_options({}), None, audit_only=False)
        found = TokenizedSet("train_dataset", dataset, None, setting)
        found.prove(None, KnownFacts("train_dataset", loses_text=True, train_was_stale=False))
        shares.append((time.perf_counter() - start) / tokenizing)
        assert not found.is_stale
    return f"| {name} | {change} | {tokenizing:.0f} s | {shares[0]:.2f} | {shares[1]:.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="A text file with one example on each line.")
    parser.add_argument("model")
    parser.add_argument("changes", nargs="+", choices=["repair", "compress", "trim"])
    parser.add_argument("--examples", type=int, default=1_000_000, help="The corpus is repeated up to this many.")
    args = parser.parse_args()
    disable_progress_bars()
    warnings.simplefilter("ignore")
    for kind in args.changes:
        print(measure(args.model, kind, args.corpus.read_text("utf-8").splitlines(), args.examples), flush=True)

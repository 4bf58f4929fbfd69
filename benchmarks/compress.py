"""Held-out tokens and learning time for `compress=`, beside two other ways to add as many tokens.

    python benchmarks/compress.py train.jsonl test.jsonl HuggingFaceTB/SmolLM2-135M [more tokenizers]

One of them needs `pip install bpe-continue`. docs/reference/quality.md names the corpora.
"""

import argparse
import gc
import time
import warnings
from typing import Any

import datasets
import transformers
from tokenizers import Tokenizer, models

from vocab_extender import audit, extend


def unchanged(tokenizer: Any, texts: list[str], size: int) -> Tokenizer:
    return tokenizer.backend_tokenizer


def ours(tokenizer: Any, texts: list[str], size: int) -> Tokenizer:
    """The time includes both audits and the repair."""
    extend(datasets.Dataset.from_dict({"text": texts}), tokenizer, compress=size)
    return tokenizer.backend_tokenizer


def bpe_continue(tokenizer: Any, texts: list[str], size: int) -> Tokenizer:
    """From the published tokenizer.json. For SmolLM2 that splits digits, which `AutoTokenizer`'s rebuild does not."""
    from bpe_continue import continue_training

    base = Tokenizer.from_file(transformers.utils.cached_file(tokenizer.name_or_path, "tokenizer.json"))
    return continue_training(base, texts=texts, vocab_size=len(tokenizer) + size, show_progress=False)


def train_new_and_add_tokens(tokenizer: Any, texts: list[str], size: int) -> Tokenizer:
    trained = tokenizer.train_new_from_iterator(texts, vocab_size=3 * size, show_progress=False)
    known = tokenizer.get_vocab()
    new = [
        trained.decode([index]) for index in range(len(trained)) if trained.convert_ids_to_tokens(index) not in known
    ]
    tokenizer.add_tokens([text for text in new if text.strip() and "\ufffd" not in text][:size])
    return tokenizer.backend_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("tokenizers", nargs="+")
    parser.add_argument("--column", default="text")
    parser.add_argument("--skip", nargs="+", default=[], help="methods to leave out, by name")
    parser.add_argument("--size", type=int, default=4000)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "compress=")  # The count of new ids says as much.
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    train, test = (
        datasets.load_dataset("json", data_files=f, split="train")[:][args.column] for f in (args.train, args.test)
    )
    dataset = datasets.Dataset.from_dict({"text": train})
    for name in args.tokenizers:
        print(name)
        old = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
        before = [encoding.ids for encoding in old.encode_batch(test, add_special_tokens=False)]
        for method in unchanged, ours, bpe_continue, train_new_and_add_tokens:
            if method.__name__ in args.skip or (method is bpe_continue and not isinstance(old.model, models.BPE)):
                continue
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            gc.collect()
            start = time.perf_counter()
            new = method(tokenizer, train, args.size)
            seconds = time.perf_counter() - start
            if method is ours:
                start = time.perf_counter()
                audit(dataset, old), audit(dataset, new)
                print(
                    f"  (its audits before and after take {time.perf_counter() - start:.1f} s of the next line's time)"
                )
            after = [encoding.ids for encoding in new.encode_batch(test, add_special_tokens=False)]
            tokens = sum(map(len, after))
            clean = [(a, b) for a, b in zip(before, after, strict=True) if tokenizer.unk_token_id not in a]
            print(
                f"  {method.__name__}: {new.get_vocab_size() - old.get_vocab_size():,} new ids, {tokens:,} tokens "
                f"({tokens / sum(map(len, before)) - 1:+.1%}), {seconds:.1f} s, "
                f"{sum(old.decode(a) != new.decode(b) for a, b in clean):,} rows without UNK decode differently",
                flush=True,
            )


if __name__ == "__main__":
    main()

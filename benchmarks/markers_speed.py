"""The time to add many markers, against stock `add_tokens` and `resize_token_embeddings`. The best of three."""

import argparse
import time

from transformers import AutoModel, AutoTokenizer

from vocab_extender import extend


def stock(tokenizer, model, markers, option):
    tokenizer.add_tokens(markers, special_tokens=option == "special_tokens")
    model.resize_token_embeddings(len(tokenizer))


def ours(tokenizer, model, markers, option):
    extend(None, tokenizer, model, **{option: markers})


def seconds(add, name, *arguments):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    start = time.perf_counter()
    add(tokenizer, model, *arguments)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--count", type=int, default=100_000)
    args = parser.parse_args()
    codes = [f"<code_{number}>" for number in range(args.count)]
    for option in "tokens", "special_tokens":
        runs = [[seconds(add, args.model, codes, option) for add in (ours, stock)] for _ in range(3)]
        our_time, stock_time = map(min, zip(*runs, strict=True))
        print(f"{option}: {our_time:.1f} s against {stock_time:.1f} s, a ratio of {our_time / stock_time:.2f}")

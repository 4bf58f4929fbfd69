"""What `compress=` does to a causal model before any training, against the stock model. The files are JSON Lines."""

import argparse
import json
import math
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocab_extender import extend

LONGEST = 256  # Characters, so that both tokenizers read the same text.
PROMPT, WRITTEN = 6, 12  # Characters.


def read(path):
    return [json.loads(line)["text"] for line in Path(path).read_text("utf-8").splitlines()]


@torch.no_grad()
def nats(tokenizer, model, prompts, texts):
    """Of the texts, each after its prompt. The two are tokenized apart."""
    pairs = [
        tokenizer([tokenizer.eos_token + prompt, text]).input_ids for prompt, text in zip(prompts, texts, strict=True)
    ]
    pairs.sort(key=lambda pair: sum(map(len, pair)))
    total = 0.0
    for part in (pairs[start : start + 8] for start in range(0, len(pairs), 8)):
        labels = [torch.tensor([-100] * len(prompt) + text) for prompt, text in part]
        inputs = torch.nn.utils.rnn.pad_sequence([torch.tensor(a + b) for a, b in part], batch_first=True)
        labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
        total += float(model(inputs, labels=labels).loss * (labels != -100).sum())
    return total


def bits_per_byte(tokenizer, model, texts):
    texts = [text[:LONGEST] for text in texts]
    return nats(tokenizer, model, [""] * len(texts), texts) / math.log(2) / len("".join(texts).encode())


def broken(tokenizer, model, texts, tokens):
    """How many sampled continuations hold U+FFFD within their first characters."""
    torch.manual_seed(0)
    prompts = [tokenizer.eos_token + text[:PROMPT] for text in texts]
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "top_k": 50, "pad_token_id": tokenizer.eos_token_id}
    ids = model.generate(**inputs, do_sample=True, **settings)[:, inputs.input_ids.shape[1] :]
    return sum("\ufffd" in text[:-1][:WRITTEN] for text in tokenizer.batch_decode(ids))


def cuts_inside_tokens(tokenizer, first_new, texts):
    """Prompts that stop before the last character of a new token, and that character."""
    for text in texts:
        encoding = tokenizer(text[:40], return_offsets_mapping=True)
        spans = (
            span for index, span in zip(encoding.input_ids, encoding.offset_mapping, strict=True) if index >= first_new
        )
        if end := next((end for start, end in spans if len(text[start:end].strip()) > 1), None):
            yield text[: end - 1], text[end - 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "model", "train", "test", "english":
        parser.add_argument(name)
    parser.add_argument("--compress", type=int, default=2000)
    parser.add_argument("--init", choices=["mean", "fitted"])
    parser.add_argument("--examples", type=int, default=250)
    parser.add_argument("--save", help="A folder for the extended model.")
    args = parser.parse_args()
    test, english = read(args.test), read(args.english)[:50]
    stock, new = (
        (
            AutoTokenizer.from_pretrained(args.model),
            AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        )
        for _ in range(2)
    )
    start = time.perf_counter()
    extend(read(args.train), *new, compress=args.compress, init=args.init)
    print(f"Extending took {time.perf_counter() - start:.0f} s on {torch.get_num_threads()} threads.", flush=True)
    for part in new if args.save else ():
        part.save_pretrained(args.save)
    prompts, endings = zip(*cuts_inside_tokens(new[0], len(stock[0]), test[:50]), strict=True)
    for name, pair in ("Stock", stock), ("Extended", new):
        pair[0].pad_token = pair[0].eos_token
        figures = {
            "bits per byte": round(bits_per_byte(*pair, test[: args.examples]), 3),
            "English": round(bits_per_byte(*pair, english), 3),
            "of 100 with U+FFFD": broken(*pair, test[:100], 3 * WRITTEN if pair is stock else 2 * WRITTEN),
            "chance of going on inside a token": round(math.exp(-nats(*pair, prompts, endings) / len(prompts)), 5),
        }
        print(name, figures, flush=True)


if __name__ == "__main__":
    main()

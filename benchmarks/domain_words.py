"""Do tokens for a domain's words help a search model? It learns to find the shell command for a request.

    python benchmarks/domain_words.py train.jsonl test.jsonl

Each line has a `request` and a `command`. The figure is the share of test requests whose command comes first among all
the test commands, before and after fine-tuning. `add_tokens` gets the commonest words that are cut into pieces, as
many as `compress` adds.
"""

import argparse
import logging
import random
import re
from collections import Counter
from statistics import mean

import torch
from datasets import load_dataset
from transformers import AutoModel, AutoTokenizer, get_linear_schedule_with_warmup

from vocab_extender import extend, propose

COLUMNS = "request", "command"
BATCH, MAX_LENGTH = 32, 64


def prepared(method, name, train, budget):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    if method == "compress":
        extend(train, tokenizer, model, columns=COLUMNS, compress=budget)
    elif method == "add_tokens":
        count = len(propose(train, tokenizer, columns=COLUMNS, compress=budget).new_tokens)
        words = Counter(re.findall("[a-z]+", " ".join(text for c in COLUMNS for text in train[c]).lower()))
        tokenizer.add_tokens([word for word, _ in words.most_common() if len(tokenizer.tokenize(word)) > 1][:count])
        model.resize_token_embeddings(len(tokenizer))
    return tokenizer, model


def vectors(tokenizer, model, texts):
    """Texts of like length go together, so that little is padding."""
    order, parts = sorted(range(len(texts)), key=lambda index: len(texts[index])), []
    for start in range(0, len(texts), BATCH // 2):
        some = [texts[index] for index in order[start : start + BATCH // 2]]
        batch = tokenizer(some, padding=True, truncation=True, max_length=MAX_LENGTH, return_tensors="pt")
        parts.append((model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(dim=1))
    return torch.nn.functional.normalize(torch.cat(parts))[torch.tensor(order).argsort()]


@torch.no_grad()
def top_1(tokenizer, model, test):
    requests, commands = (vectors(tokenizer, model.eval(), list(test[column])) for column in COLUMNS)
    found = test.select((requests @ commands.T).argmax(dim=1).tolist())["command"]
    return mean(a == b for a, b in zip(found, test["command"], strict=True))


def fine_tune(tokenizer, model, train, steps, seed):
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    generator = random.Random(seed)
    for _ in range(steps):
        batch = train[generator.sample(range(len(train)), BATCH)]
        requests, commands = (vectors(tokenizer, model, batch[column]) for column in COLUMNS)
        torch.nn.functional.cross_entropy(20 * requests @ commands.T, torch.arange(BATCH)).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--compress", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    logging.getLogger("vocab_extender").setLevel(logging.WARNING)
    train, test = (load_dataset("json", data_files=file, split="train") for file in (args.train, args.test))
    for method in "none", "compress", "add_tokens":
        scores = []
        for seed in args.seeds:
            torch.manual_seed(seed)
            tokenizer, model = prepared(method, args.model, train, args.compress)
            scores = scores or [top_1(tokenizer, model, test)]
            fine_tune(tokenizer, model, train, args.steps, seed)
            scores.append(top_1(tokenizer, model, test))
        length = sum(len(ids) for column in COLUMNS for ids in tokenizer(list(test[column])).input_ids)
        after = f"{mean(scores[1:]):.3f} ({', '.join(f'{score:.3f}' for score in scores[1:])})"
        print(f"| {method} | {len(tokenizer):,} | {length:,} | {scores[0]:.3f} | {after} |", flush=True)


if __name__ == "__main__":
    main()

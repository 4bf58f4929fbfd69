"""Does T5 learn to write nested YAML? It is fine-tuned on made-up people, with and without an extension.

python benchmarks/whitespace.py
"""

import argparse
import itertools
import random

import torch
from quality_tasks import DEVICE, batches, prepare, train
from transformers import AutoModelForSeq2SeqLM

NAMES = "Anna Ben Clara David Eva Frank Grace Henry Ida Jack".split()  # noqa: SIM905
CITIES = "Paris Rome London Berlin Madrid Vienna".split()  # noqa: SIM905
LIKES = "tea chess music tennis rain books".split()  # noqa: SIM905


def examples():
    found = []
    for name, city, count in itertools.product(NAMES, CITIES, (1, 2, 3)):
        for likes in itertools.combinations(LIKES, count):
            items = "".join(f"\n    - {like}" for like in likes)
            text = f"{name} lives in {city} and likes {' and '.join(likes)}."
            found.append({"text": text, "yaml": f"{name}:\n  city: {city}\n  likes:{items}"})
    return random.Random(0).sample(found, len(found))


def score(method, seed, args):
    test, rows = examples()[:100], examples()[100:]
    torch.manual_seed(seed)
    model = AutoModelForSeq2SeqLM.from_pretrained(args.model).to(DEVICE)
    tokenizer = prepare(method, args.model, model, rows)

    def encode(batch):
        texts, targets = ([row[column] for row in batch] for column in ("text", "yaml"))
        encoded = tokenizer(texts, text_target=targets, padding=True, return_tensors="pt")
        encoded["labels"][encoded["labels"] == tokenizer.pad_token_id] = -100
        return encoded

    list(train(model, batches(rows, seed, 8), encode, 1e-3, args.steps))
    ids = model.generate(encode(test).input_ids.to(DEVICE), max_new_tokens=48)
    pairs = list(zip(tokenizer.batch_decode(ids, skip_special_tokens=True), (row["yaml"] for row in test), strict=True))
    exact, words = sum(a == b for a, b in pairs), sum(a.split() == b.split() for a, b in pairs)
    print(f"{method}, seed {seed}: of {len(test)}, {exact} are exact and {words} have the right words", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    arguments = parser.parse_args()
    for method, seed in itertools.product(("ours", "none"), arguments.seeds):
        score(method, seed, arguments)

"""How fast a model learns to read and to write numbered codes, by where their rows start.

    python benchmarks/codes.py english.jsonl

Of 2,000 new codes, 32 stand for 16 words. The figure is the LoRA steps until 90% of the answers are right. The file
has an English `text` on each line, on which bits per byte are measured before any training.
"""

import argparse
import copy
import logging
import math
import random
from statistics import mean

import torch
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocab_extender import extend

CODES = [f"<code_{number}>" for number in range(2000)]
WORDS = (
    "apple river horse window music winter doctor garden coffee mountain bridge letter tiger ocean bread castle "
    "chair forest teacher train flower island hammer bottle camera desert finger kitchen mirror pencil rabbit soldier"
)
READING_PROMPTS = "The{} means", "A{} is a"
STARTS = {
    "stock": None,
    "ours": lambda code, word: None,
    "spelling": lambda code, word: f"code {code.strip('<code_>')}",
    "one word": lambda code, word: f" {word}",
    "a phrase": lambda code, word: f" {word}, a {word}",
}
"""The description of a code that stands for a word."""


def meanings(tokenizer, seed):
    """A word for each code, and the codes of the tasks. The other codes get words from the vocabulary."""
    generator = random.Random(seed)
    words = generator.sample(WORDS.split(), 16)
    tokens = tokenizer.batch_decode([[index] for index in range(1000, len(tokenizer))])
    others = [text[1:] for text in tokens if text[0] == " " and text[1:].isalpha() and text[1:] not in words]
    used = generator.sample(CODES, 2 * len(words))
    everyone = dict(zip(CODES, generator.sample(others, len(CODES)), strict=True))
    return everyone | dict(zip(used, 2 * words, strict=True)), used


def with_codes(tokenizer, model, start, words):
    tokenizer, model = copy.deepcopy(tokenizer), copy.deepcopy(model)
    if describe := STARTS[start]:
        extend(None, tokenizer, model, tokens={code: describe(code, word) for code, word in words.items()})
    else:
        tokenizer.add_tokens(CODES)
        model.resize_token_embeddings(len(tokenizer))
    return tokenizer, model


def steps_to_learn(tokenizer, model, pairs, most_steps):
    config = LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=tokenizer.convert_tokens_to_ids(CODES))
    model = get_peft_model(copy.deepcopy(model), config)
    encoded = torch.tensor(tokenizer([prompt + answer for prompt, answer in pairs]).input_ids)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 3e-4)
    for step in range(most_steps):
        logits = model(encoded[:, :-1], logits_to_keep=1).logits[:, -1]
        if (logits.argmax(dim=1) == encoded[:, -1]).float().mean() >= 0.9:
            return step
        torch.nn.functional.cross_entropy(logits, encoded[:, -1]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return math.inf


@torch.no_grad()
def bits_per_byte(tokenizer, model, texts):
    encoded = [torch.tensor([[tokenizer.eos_token_id, *ids]]) for ids in tokenizer(texts).input_ids]
    nats = sum(float(model(ids, labels=ids).loss) * (ids.shape[1] - 1) for ids in encoded)
    return nats / math.log(2) / len("".join(texts).encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("english")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=list(STARTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--most-steps", type=int, default=200)
    args = parser.parse_args()
    logging.getLogger("vocab_extender").setLevel(logging.WARNING)
    english = list(load_dataset("json", data_files=args.english, split="train")["text"][:50])
    stock = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model).float()
    before = bits_per_byte(*stock, english)
    for start in args.starts:
        results = [[] for _ in range(len(READING_PROMPTS) + 1)]
        for seed in args.seeds:
            torch.manual_seed(seed)
            words, used = meanings(stock[0], seed)
            extended = with_codes(*stock, start, words)
            read = [[(prompt.format(code), f" {words[code]}") for code in used] for prompt in READING_PROMPTS]
            write = [(f"The {words[code]} is", code) for code in used[: len(used) // 2]]
            for steps, pairs in zip(results, [*read, write], strict=True):
                torch.manual_seed(seed)
                steps.append(steps_to_learn(*extended, pairs, args.most_steps))
        change = bits_per_byte(*extended, english) / before - 1
        cells = [f"{mean(steps):.0f} ({', '.join(map(str, steps))})" for steps in results]
        print(f"| {start} | {' | '.join(cells)} | {change:+.2%} |", flush=True)


if __name__ == "__main__":
    main()

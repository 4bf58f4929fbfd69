"""Which words in my corpus become UNK? Give a text file, or none to use a few built-in lines."""

import argparse

from datasets import load_dataset
from transformers import AutoTokenizer

from vocab_extender import audit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?")
parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
args = parser.parse_args()

texts = ["have a nice🦊 day", "that costs ₿2, or ₿3 with 🦊 on top", "nothing is lost here"]
dataset = load_dataset("text", data_files=args.file, split="train") if args.file else texts
report = audit(dataset, AutoTokenizer.from_pretrained(args.tokenizer))
print(report)
print(list(report.lost_words))

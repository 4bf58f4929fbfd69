"""Part-of-speech tags for Cantonese. Tags must follow the tokens, so the callback is given `preprocess`."""

import argparse

import pycantonese
from datasets import Dataset
from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
    Trainer,
    TrainingArguments,
)

from vocab_extender import VocabExtender

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=10_000)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--output", default="outputs/tagger")
args = parser.parse_args()

utterances = [tokens for tokens in pycantonese.hkcancor().tokens(by_utterance=True) if tokens][: args.rows]
raw = Dataset.from_list([{"tokens": [t.word for t in row], "pos": [t.pos for t in row]} for row in utterances])
tags = sorted({tag for row in raw["pos"] for tag in row})

name = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForTokenClassification.from_pretrained(name, num_labels=len(tags))


def preprocess(batch):
    encoded = tokenizer(batch["tokens"], is_split_into_words=True, truncation=True)
    encoded["labels"] = [
        [-100 if word is None else tags.index(pos[word]) for word in encoded.word_ids(index)]
        for index, pos in enumerate(batch["pos"])
    ]
    return encoded


trainer = Trainer(
    model,
    TrainingArguments(args.output, max_steps=args.steps, learning_rate=2e-4, logging_steps=20, save_strategy="no"),
    data_collator=DataCollatorForTokenClassification(tokenizer),
    train_dataset=raw.map(preprocess, batched=True),
    processing_class=tokenizer,
    callbacks=[VocabExtender(preprocess=preprocess)],
)
trainer.train()
print("First row:", *tokenizer.convert_ids_to_tokens(trainer.train_dataset[0]["input_ids"]))

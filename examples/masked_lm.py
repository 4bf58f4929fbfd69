"""The demo: fine-tune multilingual BERT on Cantonese, which it cannot spell, with one callback."""

import argparse

from datasets import Dataset
from pycantonese.data.ctcpc import SENTS
from transformers import (
    AutoModelForMaskedLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from vocab_extender import VocabExtender

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google-bert/bert-base-multilingual-cased")
parser.add_argument("--rows", type=int, default=100_000)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="outputs/demo")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForMaskedLM.from_pretrained(args.model)
sentence = "我哋今日去邊度食嘢？"
before = tokenizer.tokenize(sentence)

raw = Dataset.from_dict({"text": SENTS}).shuffle(seed=0).take(args.rows).flatten_indices()
train = raw.map(lambda batch: tokenizer(batch["text"], truncation=True, max_length=48), batched=True)
trainer = Trainer(
    model,
    TrainingArguments(
        args.output, max_steps=args.steps, logging_steps=5, save_strategy="no", dataloader_pin_memory=False
    ),
    data_collator=DataCollatorForLanguageModeling(tokenizer),
    train_dataset=train,
    processing_class=tokenizer,
    callbacks=[VocabExtender()],
)
trainer.train()
trainer.save_model()

# What was saved is stock transformers.
tokenizer = AutoTokenizer.from_pretrained(args.output)
model = AutoModelForMaskedLM.from_pretrained(args.output)
print(f"\nReloaded from {args.output}, with {model.config.vocab_size:,} rows. See vocab_report.html there.")
print("Before:", *before)
print("After: ", *tokenizer.tokenize(sentence))

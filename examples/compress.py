"""SmolLM2 loses no Cantonese, but spends two or three tokens on a character. Learn tokens that shorten it."""

import argparse

import torch
from datasets import Dataset
from pycantonese.data.ctcpc import SENTS
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from vocab_extender import VocabExtender

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=50_000)
parser.add_argument("--compress", type=int, default=2000)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--output", default="outputs/smollm2")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
sentence = "我哋今日去邊度食嘢？"
before = len(tokenizer.tokenize(sentence))

data = Dataset.from_dict({"text": SENTS}).shuffle(seed=0).take(args.rows).train_test_split(0.01, seed=0)
data = data.map(lambda batch: tokenizer(batch["text"], truncation=True, max_length=64), batched=True)
trainer = Trainer(
    model,
    TrainingArguments(args.output, max_steps=args.steps, learning_rate=3e-5, logging_steps=10, save_strategy="no"),
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    callbacks=[VocabExtender(compress=args.compress)],
)
trainer.train()
trainer.save_model()
print(f"{sentence} took {before} tokens, and now takes {len(tokenizer.tokenize(sentence))}.")

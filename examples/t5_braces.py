"""T5 has no piece for a brace, so it can never write JSON. With the callback, it learns to."""

import argparse

from datasets import Dataset
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from vocab_extender import VocabExtender

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--output", default="outputs/t5")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
raw = Dataset.from_list(
    [
        {"request": f"The {thing} is {number}.", "json": f'{{"{thing}": {number}}}'}
        for thing in ("age", "price", "width", "speed", "score")
        for number in range(40)
    ]
)
train = raw.map(lambda batch: tokenizer(batch["request"], text_target=batch["json"]), batched=True)
print("Before:", tokenizer.decode(train[0]["labels"]))

trainer = Seq2SeqTrainer(
    model,
    Seq2SeqTrainingArguments(args.output, max_steps=args.steps, learning_rate=1e-3, save_strategy="no"),
    data_collator=DataCollatorForSeq2Seq(tokenizer),
    train_dataset=train,
    processing_class=tokenizer,
    callbacks=[VocabExtender()],
)
print("After:", tokenizer.decode(trainer.train_dataset[0]["labels"]))
trainer.train()
written = model.eval().generate(**tokenizer("The height is 7.", return_tensors="pt").to(model.device))
print("The model writes:", tokenizer.decode(written[0], skip_special_tokens=True))

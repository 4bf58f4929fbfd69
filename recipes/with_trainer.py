"""Fine-tune a causal language model with the Trainer. The ranks share the audit."""

import torch
from arguments import load_model, parse
from transformers import (
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from vocab_extender import VocabExtender

args, raw = parse(__doc__)
settings = TrainingArguments(  # Before the model loads, so that ZeRO-3 and FSDP can shape the loading.
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=args.batch_size,
    learning_rate=args.learning_rate,
    use_cpu=not torch.accelerator.is_available(),
)
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = load_model(args)


def preprocess(batch):
    return tokenizer(batch[args.column], truncation=True, max_length=args.max_length)


with settings.main_process_first():
    train = raw.map(preprocess, batched=True)
trainer = Trainer(
    model,
    settings,
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=train,
    processing_class=tokenizer,
    callbacks=[VocabExtender(preprocess=preprocess, compress=args.compress)],
)
trainer.train()
trainer.save_model()
trainer.accelerator.end_training()

"""Teach a base model to chat with LoRA. It never learned `<|im_end|>`, so without the callback it never stops."""

import argparse
import itertools
import random
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from vocab_extender import VocabExtender

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--without-callback", action="store_true")
parser.add_argument("--steps", type=int, default=50)
options = parser.parse_args()

name = "HuggingFaceTB/SmolLM2-135M"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer.chat_template = AutoTokenizer.from_pretrained(f"{name}-Instruct").chat_template
tokenizer.pad_token = tokenizer.eos_token

sums = list(itertools.product(range(1, 16), repeat=2))
random.Random(0).shuffle(sums)
examples = [
    {
        "prompt": [{"role": "system", "content": "Add."}, {"role": "user", "content": f"What is {a} plus {b}?"}],
        "completion": [{"role": "assistant", "content": f"It is {a + b}."}],
    }
    for a, b in sums
]
train, held_out = examples[20:], examples[:20]

with tempfile.TemporaryDirectory() as folder:
    args = SFTConfig(folder, max_steps=options.steps, per_device_train_batch_size=4, learning_rate=1e-3, bf16=False)
    args.gradient_checkpointing, args.save_strategy, args.report_to = False, "no", []
    trainer = SFTTrainer(
        model,
        args,
        train_dataset=Dataset.from_list(train),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM"),
        callbacks=[] if options.without_callback else [VocabExtender()],
    )
    trainer.train()

tokenizer.padding_side = "left"
prompts = [example["prompt"] for example in held_out]
inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
ids = trainer.model.eval().generate(**inputs.to(model.device), max_new_tokens=20, do_sample=False, use_cache=True)
answers = [
    text.replace(tokenizer.pad_token, "") for text in tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :])
]
print(f"{sum(answer.endswith('<|im_end|>') for answer in answers)} of {len(answers)} answers end with <|im_end|>")

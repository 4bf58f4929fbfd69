"""Fine-tune a causal language model in a plain Accelerator loop. Each rank extends alone, to the same tokens."""

from itertools import chain, repeat

import torch
from accelerate import Accelerator
from arguments import load_model, parse
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from vocab_extender import extend_and_tokenize

args, raw = parse(__doc__)
accelerator = Accelerator(cpu=not torch.accelerator.is_available())
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = load_model(args).train()

# All ranks at once, each on its own GPU. Under `main_process_first`, the others would time out during a long fit.
train = extend_and_tokenize(raw, tokenizer, model, max_length=args.max_length, compress=args.compress)

collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
loader = DataLoader(train.remove_columns(args.column), args.batch_size, shuffle=True, collate_fn=collator)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
# Two GPUs need not round alike. `prepare` makes one model of the ranks' copies, so it must come after extending.
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for step, batch in zip(range(1, args.steps + 1), chain.from_iterable(repeat(loader)), strict=False):
    loss = model(**batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        accelerator.print(f"step {step}: loss {loss.item():.3f}")

weights = accelerator.get_state_dict(model)
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(args.output, state_dict=weights)
    tokenizer.save_pretrained(args.output)
accelerator.end_training()

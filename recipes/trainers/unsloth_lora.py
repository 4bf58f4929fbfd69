"""The start of an Unsloth script. `extended` is the folder that `vocab-extender extend` wrote."""

from unsloth import FastLanguageModel

model, tokenizer = FastLanguageModel.from_pretrained("extended")
projections = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# Use the module names that `vocab-extender extend` printed. These are Llama's.
model = FastLanguageModel.get_peft_model(model, target_modules=[*projections, "embed_tokens", "lm_head"])

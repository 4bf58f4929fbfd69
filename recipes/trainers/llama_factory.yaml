# Add these to your LLaMA-Factory config. `extended` is the folder that `vocab-extender extend` wrote.
# Merge with `vocab-extender export ADAPTER --format merged --output merged`, which keeps a tied model's trained head.
model_name_or_path: extended
finetuning_type: lora
# Use the module names that `vocab-extender extend` printed. These are Llama's.
additional_target: embed_tokens,lm_head

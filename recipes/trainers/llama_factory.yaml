# Add these to your LLaMA-Factory config. `extended` is the folder that `vocab-extender extend` wrote.
model_name_or_path: extended
finetuning_type: lora
additional_target: embed_tokens,lm_head

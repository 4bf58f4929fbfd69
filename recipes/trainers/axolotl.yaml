# Add these to your Axolotl config. `extended` is the folder that `vocab-extender extend` wrote.
# Merge with `vocab-extender export ADAPTER --format merged --output merged`, which keeps a tied model's trained head.
base_model: extended
adapter: lora
# Use the module names that `vocab-extender extend` printed. These are Llama's.
lora_modules_to_save: [embed_tokens, lm_head]

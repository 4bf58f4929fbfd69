# Add these to your Axolotl config. `extended` is the folder that `vocab-extender extend` wrote.
base_model: extended
adapter: lora
lora_modules_to_save: [embed_tokens, lm_head]

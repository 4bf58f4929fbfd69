"""Writing a model back as its source stored it, with only what changed."""

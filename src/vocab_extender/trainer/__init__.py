"""The ways in that add to the one path: the Trainer, TRL and `extend_and_tokenize`."""

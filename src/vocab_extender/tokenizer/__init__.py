"""One view of any tokenizer, and the edits that its vocabulary accepts."""

"""Batches of text from any dataset. Nothing here knows of tokenizers."""

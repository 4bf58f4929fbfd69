"""From a dataset and a tokenizer to a Report. Imports no torch."""

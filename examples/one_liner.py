"""Extend and tokenize in one line, for any training loop."""

from datasets import Dataset
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from vocab_extender import extend_and_tokenize

tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
dataset = Dataset.from_dict(
    {"request": ["Delete the logs at home"], "command": [r"find ~ -name '*.log' -exec rm {} \;"]}
)

dataset = extend_and_tokenize(dataset, tokenizer, model, target="command")

print(tokenizer.decode(dataset[0]["labels"], skip_special_tokens=True))

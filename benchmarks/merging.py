"""Merging a home-trained SentencePiece vocabulary with `add_tokens`, against `compress=` with as many ids.

    python benchmarks/merging.py train.jsonl test.jsonl english.jsonl

Each file has a `text` on each line. The figures are the new ids, the test text's tokens, and the share of the English
texts whose ids change.
"""

import argparse
import io
import logging
from statistics import mean

import sentencepiece
from datasets import load_dataset
from transformers import AutoTokenizer

from vocab_extender import extend


def home_trained(texts, size):
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=file, vocab_size=size, minloglevel=2
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    pieces = (model.id_to_piece(index).lstrip("▁") for index in range(3, size))
    return [piece for piece in dict.fromkeys(pieces) if piece]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--size", type=int, default=6000)
    args = parser.parse_args()
    logging.getLogger("vocab_extender").setLevel(logging.WARNING)
    train, test, english = (list(load_dataset("json", data_files=file, split="train")["text"]) for file in args.files)
    stock, merged, filtered, ours = (AutoTokenizer.from_pretrained(args.model) for _ in range(4))
    pieces = home_trained(train, args.size)
    merged.add_tokens(pieces)
    filtered.add_tokens([piece for piece in pieces if not piece.isascii()])
    extend(train, ours, compress=len(filtered) - len(stock))
    for name, tokenizer in {"stock": stock, "all pieces": merged, "but ASCII": filtered, "compress": ours}.items():
        changed = mean(a != b for a, b in zip(tokenizer(english).input_ids, stock(english).input_ids, strict=True))
        length = sum(map(len, tokenizer(test).input_ids))
        print(f"| {name} | {len(tokenizer) - len(stock):,} | {length:,} | {changed:.1%} |")


if __name__ == "__main__":
    main()

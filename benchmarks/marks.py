"""What keeping marks does to a sentence encoder before any training: length, sentence vectors and search.

    python benchmarks/marks.py vi.jsonl hi.jsonl cs.jsonl

Each file has a `text` on each line. Every fifth is held out. docs/reference/quality.md names the corpora.
"""

import argparse
import logging

import torch
from datasets import load_dataset
from tokenizers import normalizers
from transformers import AutoModel, AutoTokenizer

from vocab_extender import extend

WITHOUT_MARKS = normalizers.BertNormalizer(handle_chinese_chars=False, lowercase=False, strip_accents=True)


@torch.no_grad()
def vectors(tokenizer, model, texts):
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    sums = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(dim=1)
    return torch.nn.functional.normalize(sums)


def measure(tokenizer, model, texts):
    """The length, the vectors, and how often a sentence's first three words find it, with and without marks."""
    queries, documents = [" ".join(text.split()[:3]) for text in texts], vectors(tokenizer, model, texts)
    asked = (vectors(tokenizer, model, typed) for typed in (queries, list(map(WITHOUT_MARKS.normalize_str, queries))))
    top_1 = [float(((typed @ documents.T).argmax(dim=1) == torch.arange(len(texts))).float().mean()) for typed in asked]
    return sum(map(len, tokenizer(texts, add_special_tokens=False).input_ids)), documents, top_1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()
    logging.getLogger("vocab_extender").setLevel(logging.WARNING)
    for file in args.files:
        texts = list(load_dataset("json", data_files=file, split="train")["text"])
        train, results = [text for number, text in enumerate(texts) if number % 5], {}
        for name, options in ("stock", None), ("keep_marks=False", {"keep_marks": False}), ("default", {}):
            tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModel.from_pretrained(args.model)
            added = 0 if options is None else len(extend(train, tokenizer, model, **options).new_tokens)
            length, ours, top_1 = results[name] = measure(tokenizer, model, texts[::5])
            beside = [f"{length / n - 1:+.1%} {(ours * theirs).sum(1).mean():.3f}" for n, theirs, _ in results.values()]
            print(f"{file}, {name}: {added:,} tokens. Top-1 {top_1[0]:.3f}, and {top_1[1]:.3f} typed without marks.")
            if options is not None:
                print("  Length and cosine beside each line above:", ", ".join(beside[:-1]))


if __name__ == "__main__":
    main()

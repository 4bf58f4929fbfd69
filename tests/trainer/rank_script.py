"""Runs on each of two ranks for test_ranks.py, and writes what that rank saw."""

import json
import os
import sys
from pathlib import Path

import torch
from datasets import Dataset
from helpers import CLEAN, LOSSY, make_model, make_tokenizer, make_trainer
from torch.distributed.fsdp import fully_shard

from vocab_extender import VocabExtender, VocabExtenderError, extend

TEXTS = LOSSY * 5 + CLEAN + ["ø å"] * 12  # Each half has characters that the other lacks.


def build(folder, texts=TEXTS, **options):
    tokenizer = make_tokenizer("bpe")
    train = Dataset.from_dict({"text": texts}).map(lambda row: tokenizer(row["text"]))
    callback = VocabExtender(tokens={"zorb", "blick"}, sample_size=9, **options)
    return make_trainer(folder, tokenizer, make_model(tokenizer), train, callback, eval_dataset=train), callback


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except VocabExtenderError as error:
        return str(error)


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    trainer, callback = build(folder / f"out{rank}")
    seen = {"report": callback.extension.to_dict(), "start": trainer.model.lm_head.weight.tolist()}
    trainer.train()
    trainer.save_model(folder / "saved")
    seen["end"] = trainer.model.lm_head.weight.tolist()
    seen["failure"] = error_of(build, folder, segmenter=lambda text: 1 / 0 if "ø" in text else [text])
    seen["uneven"] = error_of(build, folder, TEXTS[rank:])

    trainer = build(folder.with_name(f"{folder.name}-rows"), init="fitted", rows_only_steps=3)[0]
    seen["fitted"] = trainer.model.lm_head.weight.tolist()
    trainer.train()
    seen["rows_only"] = trainer.model.lm_head.weight.tolist()

    tokenizer = make_tokenizer("bpe")
    model = make_model(tokenizer)
    with trainer.accelerator.main_process_first():
        extend(LOSSY, tokenizer, model)
    before = model.lm_head.weight[-1].clone()
    fully_shard(model)
    ids = tokenizer(" ".join(LOSSY), return_tensors="pt").input_ids
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    seen["sharded_row_moved"] = bool((model.lm_head.weight.full_tensor()[-1] != before).any())
    seen["sharded"] = error_of(extend, ["ø"], tokenizer, model)
    (folder / f"rank{rank}.json").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()

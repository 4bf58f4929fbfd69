"""Runs on each of two CPU ranks for test_ranks.py: FSDP2 through the Trainer, whole and resumed."""

import json
import os
import sys
from pathlib import Path

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from datasets import Dataset
from helpers import CLEAN, LOSSY, make_model, make_tokenizer, make_trainer
from peft import LoraConfig, get_peft_model

from vocab_extender import VocabExtender

start_state = AcceleratorState.__init__


def with_fsdp_on_cpus(self, *args, fsdp_plugin=None, **kwargs):
    """accelerate turns FSDP on only beside an accelerator, though torch can shard over gloo."""
    start_state(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if isinstance(fsdp_plugin, FullyShardedDataParallelPlugin):
        self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin


def run(folder, tied, lora, checkpoint=None):
    tokenizer = make_tokenizer("bpe")
    model = make_model(tokenizer, tied)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2)) if lora else model
    train = Dataset.from_dict({"text": (LOSSY + CLEAN) * 4}).map(lambda row: tokenizer(row["text"]))
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT", "cpu_ram_efficient_loading": False}
    args = {"fsdp": True, "fsdp_config": config, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    trainer = make_trainer(
        folder,
        tokenizer,
        model,
        train,
        VocabExtender(rows_only_steps=1, rows_learning_rate=0.5),
        args | {"optim": "adamw_torch"},
    )
    index = tokenizer.get_vocab()["🦊"]
    start = model.get_input_embeddings().weight[index].tolist()
    trainer.train(checkpoint)
    name = "trainable_tokens_delta" if lora else "embed_tokens"
    rows = next(value for key, value in model.state_dict().items() if name in key)
    return {
        "sharded": len(rows.to_local()) < len(rows),
        "start": start,
        "moved": (rows.full_tensor().abs().amax(dim=1) > 0.15).tolist(),
        "num_new": len(tokenizer) - len(make_tokenizer("bpe")),
        "end": rows.full_tensor().tolist(),
    }


if __name__ == "__main__":
    AcceleratorState.__init__ = with_fsdp_on_cpus
    seen = {}
    for tied, lora in (False, False), (True, False), (False, True), (True, True):
        folder = Path(sys.argv[1], f"tied={tied} lora={lora}")
        seen[folder.name] = [run(folder, tied, lora), run(folder, tied, lora, str(folder / "checkpoint-2"))]
    Path(sys.argv[1], f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()

"""Runs on each of two CPU ranks for test_ranks.py: a model that was extended first, trained in one way and saved."""

import os
import sys
from importlib import import_module
from pathlib import Path

import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from helpers import CLEAN, LOSSY, make_args
from peft import LoraConfig, get_peft_model
from trainer.fsdp_script import with_fsdp_on_cpus
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, Trainer

from vocab_extender import VocabExtender

ZERO_3 = {
    "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
    "train_micro_batch_size_per_gpu": "auto",
    "zero_allow_untested_optimizer": True,
}
SETTINGS = {
    "DDP": {},
    "FSDP2": {
        "fsdp": True,
        "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": True, "state_dict_type": "FULL_STATE_DICT"},
    },
    "DeepSpeed ZeRO-3": {"deepspeed": ZERO_3},
}


def run(folder, way, lora):
    args = make_args(folder / "run", optim="adamw_torch", **SETTINGS[way])
    tokenizer, model = (kind.from_pretrained(folder / "base") for kind in (AutoTokenizer, AutoModelForCausalLM))
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2)) if lora else model
    train = Dataset.from_dict({"text": (LOSSY + CLEAN) * 4})
    train = train.map(lambda row: tokenizer(row["text"], return_token_type_ids=False))
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = Trainer(model, args, collator, train, processing_class=tokenizer, callbacks=[VocabExtender()])
    trainer.train()
    is_sharded = any(hasattr(p, "ds_id") or hasattr(p, "placements") for p in model.parameters())
    assert is_sharded == (way != "DDP")
    with torch.no_grad():
        ids = torch.tensor([tokenizer(" ".join(LOSSY)).input_ids])
        logits = trainer.model_wrapped(input_ids=ids).logits
    if way == "FSDP2":  # On CPUs, accelerate hands the shards to `save_model` without gathering them.
        whole = {
            name: value.full_tensor() if hasattr(value, "placements") else value
            for name, value in model.state_dict().items()
        }
        trainer.accelerator.get_state_dict = lambda *_, **__: whole
    trainer.save_model(folder / f"lora={lora}")
    if trainer.is_world_process_zero():
        torch.save(logits, folder / f"lora={lora}.pt")
    torch.distributed.barrier()


if __name__ == "__main__":
    folder, way = Path(sys.argv[1]), sys.argv[2]
    AcceleratorState.__init__ = with_fsdp_on_cpus
    if "DeepSpeed" in way:
        os.environ["DS_ACCELERATOR"] = "cpu"
        import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # It would need a compiler.
    for lora in False, True:
        run(folder, way, lora)
    torch.distributed.destroy_process_group()

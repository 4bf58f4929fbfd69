"""The ways to train, each with its stock twin. Run as a script on two ranks, it trains the routes that need them.

A route starts from the stock model and from ids that are stale, and has the callback. Its twin starts from a folder
that was extended beforehand, tokenizes afresh, and trains on one device with nothing of this package.
"""

import os
import sys
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from accelerate.state import AcceleratorState
from datasets import Dataset
from helpers import CLEAN, LOSSY, make_args, make_tokenizer
from peft import LoraConfig, get_peft_model
from trainer.fsdp_script import with_fsdp_on_cpus

from vocab_extender import VocabExtender, VocabExtenderError, extend


class Route(NamedTuple):
    trainer: str
    place: str
    method: str
    dtype: str
    head: str

    def __str__(self):
        return "-".join(self)


CHOICES = Route(
    ["Trainer", "SFT", "DPO", "SentenceTransformer"],
    ["one", "DataParallel", "DDP", "FSDP2"],
    ["full", "LoRA", "QLoRA"],
    ["float32", "bfloat16", "float16"],
    ["tied", "untied"],
)
ON_RANKS = "DDP", "FSDP2"
PROMPTS = [f"{text} " for text in CLEAN]
DATA = {
    "Trainer": {"text": LOSSY},
    "SFT": {"text": LOSSY},
    "DPO": {"prompt": PROMPTS, "chosen": LOSSY, "rejected": CLEAN},
    "SentenceTransformer": {"a": CLEAN, "b": LOSSY, "score": [0.0, 1.0] * 2},
}


def covering_every_pair():
    """TRL has no `DataParallel`, and nor has a quantized model."""
    routes = (Route(*route) for route in product(*CHOICES))
    possible = [r for r in routes if r.place != "DataParallel" or {"SFT", "DPO", "QLoRA"}.isdisjoint(r)]
    # sentence-transformers does not gather shards as it saves, and `save` below cannot gather quantized ones.
    possible = [r for r in possible if r[:3] != ("SentenceTransformer", "FSDP2", "QLoRA")]
    left, routes = {pair for route in possible for pair in combinations(route, 2)}, []
    while left:
        routes.append(max(possible, key=lambda route: len(left.intersection(combinations(route, 2)))))
        left -= set(combinations(routes[-1], 2))
    return routes


ROUTES = covering_every_pair()


def save_bases(folder, route):
    """Its weights are exact in every type, so that only training rounds."""
    tokenizer, sizes = make_tokenizer("bpe"), {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, pad_token_id=1, eos_token_id=2, bos_token_id=None, **sizes
    )
    config.tie_word_embeddings, config.initializer_range = route.head == "tied", 0.1
    torch.manual_seed(0)
    kind = transformers.LlamaModel if route.trainer == "SentenceTransformer" else transformers.LlamaForCausalLM
    model = kind(config).bfloat16().float()
    for name in "base", "extended":
        for part in tokenizer, model:
            part.save_pretrained(folder / name)
        if name == "base":
            new_ids = [
                token.id for token in extend(Dataset.from_dict(DATA[route.trainer]), tokenizer, model).new_tokens
            ]
    return new_ids


def loading_for(route, device):
    settings = {"dtype": getattr(torch, route.dtype)}
    if route.method == "QLoRA":
        bits = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_compute_dtype=settings["dtype"], bnb_4bit_quant_storage=settings["dtype"]
        )
        settings |= {"quantization_config": bits, "device_map": device}
    return settings


def build(folder, route, device="cpu", twin_ids=None):
    source, loading = str(folder / ("extended" if twin_ids else "base")), loading_for(route, device)
    place, data = "one" if twin_ids else route.place, Dataset.from_dict(DATA[route.trainer])
    settings = {"optim": "sgd", "learning_rate": 0.2, "max_steps": 2, "max_grad_norm": 0, "use_cpu": device == "cpu"}
    settings |= {"per_device_train_batch_size": 4 if place == "one" else 2, "gradient_checkpointing": False}
    settings |= {"bf16": route.dtype == "bfloat16", "average_tokens_across_devices": True}
    settings |= {"fp16": route.dtype == "float16" and device != "cpu" and route.method != "full"}
    if place == "FSDP2":
        settings |= {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    has_head = route.head == "untied" and route.trainer != "SentenceTransformer"
    rows = twin_ids and dict.fromkeys(["embed_tokens", "lm_head"] if has_head else ["embed_tokens"], twin_ids)
    lora = {"r": 2, "target_modules": ["q_proj", "v_proj"], "trainable_token_indices": rows}
    given = {"train_dataset": data, "callbacks": [] if twin_ids else [VocabExtender()]}
    if route.trainer == "SentenceTransformer":
        import sentence_transformers as st
        from sentence_transformers.losses import CosineSimilarityLoss  # It takes each example on its own.

        model = st.SentenceTransformer(source, device=None if "device_map" in loading else device, model_kwargs=loading)
        torch.manual_seed(0)
        if route.method != "full":
            model.add_adapter(LoraConfig(**lora))
        given["loss"] = CosineSimilarityLoss(model)
        kind, args = (
            st.SentenceTransformerTrainer,
            make_args(folder, st.SentenceTransformerTrainingArguments, **settings),
        )
    else:
        tokenizer = given["processing_class"] = transformers.AutoTokenizer.from_pretrained(source)
        model = transformers.AutoModelForCausalLM.from_pretrained(source, **loading)
        torch.manual_seed(0)
        model = model if route.method == "full" else get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **lora))
        if route.trainer == "Trainer":
            kind, args = transformers.Trainer, make_args(folder, **settings)
            given["train_dataset"] = data.map(lambda row: tokenizer(row["text"], return_token_type_ids=False))
            given["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        else:
            import trl

            kind, config = (getattr(trl, route.trainer + name) for name in ("Trainer", "Config"))
            args = make_args(folder, config, **settings)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # That kernel is for inference only.
            module.support_avx512bf16_for_cpu = False
    trainer = kind(model=model, args=args, **given)
    if place == "DataParallel":
        args._n_gpu, trainer._train_batch_size = 2, 4
    return trainer


def save(trainer, folder):
    """On CPUs, accelerate does not gather FSDP2's shards for saving, and sentence-transformers never does."""
    if trainer.is_fsdp_enabled:
        whole = {
            id(p): torch.nn.Parameter(p.full_tensor(), False)
            for p in trainer.model.parameters()
            if hasattr(p, "placements")
        }
        for module in trainer.model.modules():
            module._parameters.update({name: whole.get(id(p), p) for name, p in module._parameters.items()})
            module._state_dict_pre_hooks.clear()
        trainer.accelerator.get_state_dict = lambda model, **_: model.state_dict()
    trainer.save_model(str(folder))


if __name__ == "__main__":
    AcceleratorState.__init__ = with_fsdp_on_cpus
    route = Route("Trainer", "DDP", "LoRA", "float32", "tied")
    save_bases(folder := Path(sys.argv[1], f"cast on rank {os.environ['RANK']}"), route)
    trainer = build(folder, route)
    trainer.model.bfloat16()  # As TRL does under QLoRA, where no callback follows it.
    try:
        trainer.train()
    except VocabExtenderError as error:
        (folder / "error.txt").write_text(str(error))
    # FSDP comes last, since it leaves itself on for later Trainers.
    for route in (route for place in ON_RANKS for route in ROUTES if route.place == place):
        AcceleratorState._reset_state()  # It holds the last route's precision.
        trainer = build(folder := Path(sys.argv[1], str(route)), route)
        trainer.train()
        save(trainer, folder / "ours")
        torch.distributed.barrier()

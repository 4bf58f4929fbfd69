"""The command line that both training recipes share, and the model that it names."""

import argparse
from pathlib import Path

import torch
from datasets import Dataset, load_dataset
from transformers import AutoModelForCausalLM

READERS = {".txt": "text", ".csv": "csv", ".json": "json", ".jsonl": "json", ".parquet": "parquet"}


def parse(description: str | None) -> tuple[argparse.Namespace, Dataset]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", required=True, help="a causal language model: a Hub name or a folder")
    parser.add_argument("--data", required=True, nargs="+", help=f"files of one kind: {', '.join(READERS)}")
    parser.add_argument("--output", required=True)
    parser.add_argument("--column", default="text")
    parser.add_argument("--compress", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--lora", type=int, metavar="RANK", help="train an adapter, which needs the peft extra")
    args = parser.parse_args()
    readers = [READERS[suffix] for suffix in Path(args.data[0].lower()).suffixes if suffix in READERS]
    if not readers:
        parser.error(f"--data must be of one of these kinds: {', '.join(READERS)}")
    dataset = load_dataset(readers[-1], data_files=args.data, split="train").select_columns(args.column)
    return args, dataset.filter(bool, input_columns=args.column)


def load_model(args: argparse.Namespace) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.lora:
        from peft import LoraConfig, get_peft_model

        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=args.lora, target_modules="all-linear"))
    return model

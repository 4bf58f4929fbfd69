"""The command line that both recipes share."""

import argparse
from pathlib import Path

from datasets import Dataset, load_dataset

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
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    args = parser.parse_args()
    readers = [READERS[suffix] for suffix in Path(args.data[0].lower()).suffixes if suffix in READERS]
    if not readers:
        parser.error(f"--data must be of one of these kinds: {', '.join(READERS)}")
    dataset = load_dataset(readers[-1], data_files=args.data, split="train").select_columns(args.column)
    return args, dataset.filter(bool, input_columns=args.column)

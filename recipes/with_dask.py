"""Audit Parquet files on a Dask cluster, and save the plan. Apply it later with `Plan.load` or `--plan`."""

import argparse

import dask.dataframe as dd
from distributed import Client
from transformers import AutoTokenizer

from vocab_extender import propose

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder or a glob of Parquet files, which every worker can read")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--column", default="text")
    parser.add_argument("--compress", type=int, default=0)
    parser.add_argument("--plan", default="plan.json")
    parser.add_argument("--scheduler", help="your cluster's address. Without it, workers start on this machine.")
    parser.add_argument("--workers", type=int, help="how many to start here. By default, one for each core.")
    args = parser.parse_args()
    local = {"n_workers": args.workers, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}  # Or it listens everywhere.
    with Client(args.scheduler) if args.scheduler else Client(**local):
        tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
        plan = propose(dd.read_parquet(args.data), tokenizer, columns=args.column, compress=args.compress)
    print(plan)
    plan.save(args.plan)

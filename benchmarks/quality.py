"""Does extending make a better model, in the same number of steps and in the same time?

Each run appends a line to the results file as it ends. With --validation, a method is run at three learning rates.
Without, it is run at the best of those that the results file holds. docs/reference/quality.md names the corpora.

    python benchmarks/quality.py tagging train.jsonl test.jsonl --seeds 0 1 2
    python benchmarks/quality.py commands train.jsonl test.jsonl
    python benchmarks/quality.py language train.jsonl test.jsonl --english english.jsonl --curves curves.svg
"""

import argparse
import json
from pathlib import Path

import torch
import transformers
from quality_language import draw, language
from quality_tasks import commands, read, tagging

TASKS = {  # Each with its model, its methods, the three rates, and the score that chooses among them.
    "tagging": (
        tagging,
        "sentence-transformers/all-MiniLM-L6-v2",
        "none add_tokens ours",
        (1e-4, 2e-4, 5e-4),
        "accuracy",
    ),
    "commands": (commands, "google-t5/t5-small", "none add_tokens ours", (3e-4, 1e-3, 3e-3), "chrf"),
    "language": (language, "HuggingFaceTB/SmolLM2-135M", "none ours", (3e-5, 1e-4, 3e-4), "bits"),
}
METHODS = ["none", "add_tokens", "resize", "characters", "mean", "ours", "fitted"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--english", help="English rows, on which the language task shows forgetting")
    parser.add_argument("--model")
    parser.add_argument("--compress", type=int, default=2000)
    parser.add_argument("--methods", nargs="+", choices=METHODS, help="`ours` is the default start")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--rates", nargs="+", type=float)
    parser.add_argument("--rows-rate", type=float, help="the language task's rate for the new rows")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--validation", action="store_true", help="score the held-out train rows, for tuning")
    parser.add_argument("--results", type=Path, default=Path("outputs/quality.jsonl"))
    parser.add_argument("--curves", type=Path, help="draw the language task's results on test rows to this file")
    args = parser.parse_args()
    if args.task == "language" and not args.english:
        parser.error("the language task needs --english")
    transformers.logging.set_verbosity_error()
    torch.set_flush_denormal(True)  # Tiny gradients are very slow on some CPUs.
    task, model, methods, rates, score = TASKS[args.task]
    args.model, rows = args.model or model, read(args.train)
    held_out = min(1000, len(rows) // 10)  # The last rows of the train file are never trained on.
    test = rows[-held_out:] if args.validation else read(args.test)
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    study = {"task": args.task, "model": args.model, "train": Path(args.train).name}

    def earlier() -> list[dict]:
        return [run for run in map(json.loads, args.results.open()) if study.items() <= run.items()]

    for method in args.methods or methods.split():
        tuned = [run for run in earlier() if run["validation"] and run["method"] == method and run.get("step", 1)]
        best = (min if score == "bits" else max)(tuned, key=lambda run: run[score], default={"rate": rates[1]})
        for rate in args.rates or (rates if args.validation else [best["rate"]]):
            for seed in args.seeds:
                torch.manual_seed(seed)
                args.earlier = earlier()
                run = {
                    "method": method,
                    "rate": rate,
                    "rows_rate": args.rows_rate,
                    "seed": seed,
                    "validation": args.validation,
                }
                line = json.dumps(study | run | task(method, rate, seed, rows[:-held_out], test, args))
                print(line, flush=True)
                with args.results.open("a") as results:
                    print(line, file=results)
    if args.curves:
        draw([run for run in earlier() if not run["validation"]], args.curves)


if __name__ == "__main__":
    main()

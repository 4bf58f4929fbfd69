"""The language task of quality.py: bits per byte against steps and time, and the speed of writing."""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import Any

import torch
from quality_tasks import CLOCK, DEVICE, Rows, batches, chunks, mixed_precision, prepare, read, train
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding

NAMES = {"none": "No extension", "mean": 'init="mean"', "ours": "The default", "fitted": 'init="fitted"'}
LONGEST = 256  # Characters, so that every tokenizer reads the same text.


def started(method: str, rows: Rows, args: argparse.Namespace) -> tuple[Any, Any, float]:
    """The tokenizer and the model before training, and the seconds that extending took. Later runs reuse them."""
    folder = args.results.with_name(f"{Path(args.model).name}-{Path(args.train).stem}-{method}-{args.compress}")
    if not (folder / "seconds.json").exists():
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(DEVICE)
        start = CLOCK()
        tokenizer = prepare(method, args.model, model, rows, columns="text", compress=args.compress)
        seconds = CLOCK() - start
        for part in tokenizer, model:
            part.save_pretrained(folder)
        (folder / "seconds.json").write_text(json.dumps(seconds))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE)
    return AutoTokenizer.from_pretrained(folder), model, json.loads((folder / "seconds.json").read_text())


def language(method: str, rate: float, seed: int, rows: Rows, test: Rows, args: argparse.Namespace) -> dict[str, Any]:
    tokenizer, model, extending = started(method, rows, args)
    model.config.use_cache, english = False, read(args.english)
    held_out = {"bits": test[:250], "english": english[-50:] if args.validation else english[:50]}

    def encode(batch: Rows, unscored: int = 0) -> BatchEncoding:
        """In one row, where the positions keep the texts apart, so that no time goes to padding."""
        ids = tokenizer([tokenizer.eos_token + row["text"][:LONGEST] for row in batch]).input_ids
        inputs = torch.tensor([[index for row in ids for index in row]])
        positions = torch.cat([torch.arange(len(row)) for row in ids])[None]
        labels = inputs.masked_fill(positions <= unscored, -100)
        return BatchEncoding({"input_ids": inputs, "position_ids": positions, "labels": labels})

    @torch.no_grad()
    def bits_per_byte(texts: Rows, unscored: int = 0) -> float:
        """Loss per token does not compare across tokenizers."""
        with mixed_precision():
            encoded = (encode(part, unscored).to(DEVICE) for part in chunks(texts, 8))
            nats = sum(float(model(**part).loss * (part["labels"] != -100).sum()) for part in encoded)
        return round(nats / math.log(2) / sum(len(row["text"][:LONGEST].encode()) for row in texts), 4)

    def point(step: int, seconds: float) -> dict[str, float]:
        scores = {label: bits_per_byte(texts) for label, texts in held_out.items()}
        later = bits_per_byte(held_out["english"], unscored=1)  # The first token pays for the choice of language.
        return {"step": step, "seconds": round(seconds, 1)} | scores | {"english_after_first": later}

    steps = 150 if args.steps is None else args.steps
    if not steps:
        return point(0, 0) | {"extending_seconds": extending} | writing(tokenizer, model, test[-8:])
    rivals = [run["seconds"] for run in args.earlier if run["method"] == "none" and run["step"] == steps]
    allowed = statistics.median(rivals) if rivals and method != "none" else 0
    curve, seconds = [] if args.validation else [point(0, 0)], 0.0
    torch.manual_seed(seed)
    new_ids = range(len(AutoTokenizer.from_pretrained(args.model)), len(tokenizer))
    for step, _, took in train(model, batches(rows, seed, 8), encode, rate, 100 * steps, new_ids, args.rows_rate):
        seconds += took
        done = step >= steps and seconds + took > allowed
        if done or (not args.validation and step in (steps // 6, steps // 2, steps)):
            curve.append(point(step, seconds))
        if done:
            break
    return curve[-1] | {"extending_seconds": extending, "curve": curve}


def writing(tokenizer: Any, model: Any, prompts: Rows) -> dict[str, Any]:
    """Samples from the first half of each row. The last character is left out, since it may be cut short."""
    torch.manual_seed(0)
    start, written = CLOCK(), []
    for row in prompts:
        inputs = tokenizer(tokenizer.eos_token + row["text"][: len(row["text"]) // 2], return_tensors="pt").to(DEVICE)
        ids = model.generate(**inputs, do_sample=True, min_new_tokens=40, max_new_tokens=40, use_cache=True)
        written.append(tokenizer.decode(ids[0, inputs.input_ids.shape[1] :])[:-1])
    speed = sum(map(len, written)) / (CLOCK() - start)
    return {"characters_per_second": speed, "broken": "".join(written).count("\ufffd"), "written": written}


def draw(runs: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
    views = [
        ("step", "bits", "The new language"),
        ("seconds", "bits", "The new language"),
        ("seconds", "english", "English"),
    ]
    methods = list(dict.fromkeys(run["method"] for run in runs if "curve" in run))
    for plot, (x, y, title) in zip(axes, views, strict=True):
        for run in (run for run in runs if "curve" in run):
            label = NAMES.get(run["method"], run["method"]) if run["seed"] == 0 else None
            values = ([point[key] for point in run["curve"]] for key in (x, y))
            plot.plot(*values, ".-", color=f"C{methods.index(run['method'])}", label=label)
        plot.set(xlabel="Steps" if x == "step" else "Seconds of training", ylabel="Bits per byte", title=title)
    axes[0].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)

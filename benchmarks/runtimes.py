"""The table of docs/reference/runtimes.md: whether each runtime gives our ids after each kind of extension.

    python benchmarks/runtimes.py --corpora ud --llama-cpp llama.cpp --llama-bin llama.cpp/build/bin \\
        --transformers-4 old/bin/python --tokenizers-1 tokenizers-1 --node-modules js/node_modules

`--corpora` holds vi, cs, hi and th.jsonl.gz, with a `text` on each line. Every fifth is held out, and is tried if the
train text holds its marks. `pip install --target` makes the folder for `--tokenizers-1`, and
`npm install @huggingface/transformers` that for `--node-modules`. The cause of each error and the first text that
differs go to standard error.
"""

import argparse
import gzip
import json
import logging
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path

import datasets
import sentencepiece
import torch
import transformers
from pycantonese.data.ctcpc import SENTS

from vocab_extender import VocabExtenderError, extend
from vocab_extender._utils.characters import marks_of
from vocab_extender.cli.export import export_gguf
from vocab_extender.cli.models import copy_companions

MINILM, MBERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-multilingual-cased"
T5, SMOL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M"
NAMES = {MINILM: "MiniLM", MBERT: "multilingual BERT", T5: "T5", SMOL: "SmolLM2"}
CLASSES = {MINILM: "BertTokenizer", MBERT: "BertTokenizer", T5: "T5Tokenizer", SMOL: "GPT2Tokenizer"}
SMALL = {
    MBERT: {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1},
    T5: {"d_model": 32, "d_ff": 32, "d_kv": 32, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 1},
    SMOL: {"hidden_size": 192, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 64}
    | {"num_attention_heads": 3, "num_key_value_heads": 1},
}
"""Only ids are compared for these, so their weights are few and random."""

# Each program reads a list of jobs, and prints its version and, for each job, the ids or an error.
PYTHON = """
import json, sys, {library}
def attempt(folder, kind, texts):
    try:
        tokenizer = {load}
        return [list(map(int, tokenizer.encode(text, add_special_tokens=False{rest})) for text in texts]
    except Exception as error:
        return repr(error)
print(json.dumps([{library}.__version__, [attempt(*job) for job in json.load(sys.stdin)]]))
"""
AUTO = PYTHON.format(library="transformers", load="transformers.AutoTokenizer.from_pretrained(folder)", rest=")")
OWN = PYTHON.format(library="transformers", load="getattr(transformers, kind).from_pretrained(folder)", rest=")")
BARE = PYTHON.format(
    library="tokenizers",
    load="tokenizers.Tokenizer.from_file(folder + '/tokenizer.json').compile()",
    rest=", padding=None, truncation=None).ids",
)
JAVASCRIPT = """
import { readFileSync } from "node:fs";
import { AutoTokenizer, env } from "@huggingface/transformers";
env.allowRemoteModels = false;
const results = [];
for (const [folder, , texts] of JSON.parse(readFileSync(0, "utf8"))) {
  try {
    const tokenizer = await AutoTokenizer.from_pretrained(folder);
    results.push(texts.map((text) => tokenizer.encode(text, { add_special_tokens: false })));
  } catch (error) {
    results.push(String(error));
  }
}
console.log(JSON.stringify([env.version, results]));
"""


def cases(corpora):
    """For each row: its name, the model, the train text, the held-out text and the options."""

    def split(texts):
        return [text for number, text in enumerate(texts) if number % 5], texts[::5]

    def corpus(language):
        with gzip.open(corpora / f"{language}.jsonl.gz") as file:
            return split([json.loads(line)["text"] for line in file])

    library = Path(sysconfig.get_path("stdlib"))
    lines = [line for name in ("argparse", "difflib") for line in (library / f"{name}.py").read_text().splitlines()]
    python = split(["\n".join(lines[start : start + 12]).strip() for start in range(0, len(lines), 12)])
    cantonese, hindi, thai = split(list(SENTS[::200])), corpus("hi"), corpus("th")
    phrases = [[text.replace(" ", "") for text in texts] for texts in thai]
    unseen = ["a fox 🦊"], ["It costs 50₫.", "a fox 🦊", "ᚠᚢ runes", "plain text"]
    named = None, ["in New York", "a New Yorker", "New York is big", "(New York)", "plain text"]
    marked = None, ["<tool_call>", "a<tool_call>", "plain text"]
    yield "Characters and words, Cantonese", MBERT, *cantonese, {}
    yield "Characters and words, Czech", T5, *corpus("cs"), {}
    yield "`compress`, Hindi", SMOL, *hindi, {"compress": 500, "init": "mean"}
    yield "`special_tokens`", SMOL, *marked, {"special_tokens": ["<tool_call>"]}
    yield "Kept marks, Vietnamese", MINILM, *corpus("vi"), {}
    yield "Kept marks, Czech", MINILM, *corpus("cs"), {}
    yield "Kept marks, Hindi", MINILM, *hindi, {}
    yield "`keep_marks=True` and `compress`, Hindi", SMOL, *hindi, {"keep_marks": True, "compress": 500, "init": "mean"}
    yield "Kept white space, Python", T5, *python, {}
    yield "Words over 100 characters, Thai", MINILM, *phrases, {}
    for model in MINILM, T5:
        yield "`byte_fallback`", model, *unseen, {"byte_fallback": True}
    for model in MINILM, T5, SMOL:
        yield "A phrase in `tokens`", model, *named, {"tokens": ["New York"]}


def save_extended(name, train, options, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if name in SMALL:
        config = transformers.AutoConfig.from_pretrained(name, **SMALL[name])
        model = getattr(transformers, config.architectures[0])(config)
    else:
        model = transformers.AutoModel.from_pretrained(name)
    extend(train, tokenizer, model, **options)
    for part in tokenizer, model:
        part.save_pretrained(folder)
    copy_companions(name, folder, of_model=name == MINILM)
    return tokenizer, model


def run(command, text="", **more):
    done = subprocess.run(command, input=text.encode(), capture_output=True, **more)
    if done.returncode:
        sys.exit(f"{command[0]} failed: {done.stderr.decode(errors='replace')[-2000:]}")
    return done.stdout.decode()


def with_sentencepiece(folder, kind, texts):
    if kind != CLASSES[T5]:
        return "Does not apply"
    path = Path(folder, "spiece.model")
    return sentencepiece.SentencePieceProcessor(str(path)).encode(texts) if path.exists() else "No file"


def with_llama_cpp(folder, tokenizer, texts, source):
    """One run tokenizes all the texts, with a special token between them."""
    try:
        export_gguf(folder, folder / "model.gguf", None, source / "convert_hf_to_gguf.py", "float32", False)
    except VocabExtenderError as error:
        print(error, file=sys.stderr)
        return "`export` refuses"
    between, results = tokenizer.sep_token or tokenizer.eos_token, [[]]
    command = ["llama-tokenize", "-m", folder / "model.gguf", "--stdin", "--ids", "--no-bos", "--no-escape"]
    for index in json.loads(run([*command, "--log-disable"], between.join(texts))):
        if index == tokenizer.convert_tokens_to_ids(between):
            results.append([])
        else:
            results[-1].append(index)
    return results


@torch.no_grad()
def lowest_cosine(folder, tokenizer, model, texts):
    command = ["llama-embedding", "-m", folder / "model.gguf", "-p", "\n".join(texts), "--no-escape", "-t", "1"]
    theirs = torch.tensor(json.loads(run([*command, "--embd-output-format", "array"])))
    ours = torch.cat([model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in texts])
    return float(torch.cosine_similarity(ours, theirs).min())


def cell(place, theirs, ours, texts):
    if theirs in ("Does not apply", "No file", "`export` refuses"):
        return theirs
    if isinstance(theirs, str):
        print(f"{place}: {theirs[:200]}", file=sys.stderr)
        return "Error"
    if not (other := [text for text, a, b in zip(texts, theirs, ours, strict=True) if a != b]):
        return "Same"
    print(f"{place}: {other[0][:200]!r}", file=sys.stderr)
    return f"**{len(other)} differ**" if len(other) > 1 else "**1 differs**"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag in "corpora", "llama-cpp", "llama-bin", "transformers-4", "tokenizers-1", "node-modules":
        parser.add_argument(f"--{flag}", type=Path, required=True)
    parser.add_argument("--only", default="", help="Run only the rows whose name matches this pattern.")
    parser.add_argument("--vectors", type=int, default=10, help="How many sentence vectors to compare in a row.")
    args = parser.parse_args()
    logging.getLogger("vocab_extender").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    warnings.simplefilter("ignore")
    os.environ["PATH"] = f"{args.llama_bin.resolve()}{os.pathsep}{os.environ['PATH']}"
    rows, jobs, ours, llama, cosines = [], [], [], [], []
    with tempfile.TemporaryDirectory() as scratch:
        for title, name, train, held_out, options in cases(args.corpora):
            if not re.search(args.only, row := f"{title} ({NAMES[name]})"):
                continue
            print(row, file=sys.stderr)
            folder, marks = Path(scratch, str(len(rows))), set(marks_of("".join(train or ())))
            texts = [text for text in held_out if marks.issuperset(marks_of(text))]
            tokenizer, model = save_extended(name, train, options, folder)
            rows.append(row)
            jobs.append((str(folder), CLASSES[name], texts))
            ours.append(tokenizer(texts, add_special_tokens=False).input_ids)
            llama.append(with_llama_cpp(folder, tokenizer, texts, args.llama_cpp))
            if title.startswith("Kept marks") and not isinstance(llama[-1], str):
                cosines.append(f"{row}: {lowest_cosine(folder, tokenizer, model, texts[: args.vectors]):.4f}")
        bare = {"env": os.environ | {"PYTHONPATH": str(args.tokenizers_1)}}
        programs = {
            "`AutoTokenizer`, transformers {}": ([sys.executable, "-c", AUTO], {}),
            "The model's own class, {}": ([sys.executable, "-c", OWN], {}),
            "`AutoTokenizer`, {}": ([args.transformers_4, "-c", AUTO], {}),
            "The slow class, {}": ([args.transformers_4, "-c", OWN], {}),
            "`tokenizers` {}": ([sys.executable, "-c", BARE], bare),
            "transformers.js {}": (
                ["node", "--input-type=module", "-e", JAVASCRIPT],
                {"cwd": args.node_modules.parent},
            ),
        }
        columns = {}
        for title, (command, more) in programs.items():
            version, results = json.loads(run(command, json.dumps(jobs), **more).splitlines()[-1])
            columns[title.format(version)] = results
        columns[f"SentencePiece {sentencepiece.__version__}"] = [with_sentencepiece(*job) for job in jobs]
        columns["llama.cpp"] = llama
    print("| Extension | Texts |", " | ".join(columns), "|")
    print("| --- " * (len(columns) + 2) + "|")
    for number, (row, (_, _, texts)) in enumerate(zip(rows, jobs, strict=True)):
        cells = [cell(f"{row}, {title}", found[number], ours[number], texts) for title, found in columns.items()]
        print(f"| {row} | {len(texts)} |", " | ".join(cells), "|")
    version = subprocess.run(["llama-embedding", "--version"], capture_output=True, text=True)
    print("\nllama.cpp", *(version.stdout + version.stderr).splitlines()[:1])
    print(f"The lowest cosine of {args.vectors} sentence vectors from the GGUF file with ours:", *cosines, sep="\n")


if __name__ == "__main__":
    main()

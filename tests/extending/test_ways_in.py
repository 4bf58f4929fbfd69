"""Every way in gives the same extension, a dry run says what the real run does, and advice can be followed."""

import json
import random
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from datasets import Dataset, DatasetDict
from helpers import (
    BERT,
    CLEAN,
    LOSSY,
    MINILM,
    T5,
    VARIANTS,
    in_examples,
    load,
    make_model,
    make_tokenizer,
    make_trainer,
)
from tokenizers import normalizers

from vocab_extender import VocabExtender, VocabExtenderError, VocabExtenderWarning, audit, extend, propose
from vocab_extender.cli.app import main

pytestmark = pytest.mark.filterwarnings("ignore:compress=", "ignore:This run is too short")
CODE = [f"def f{number}(x):\n    return x\n" for number in range(30)]
KINDS_OF_TEXT = [CLEAN, LOSSY, CODE, in_examples("žluť zorb"), ["dog dóg dòg"] * 9, ["dog" * 50]]
OPTIONS = {
    "compress": 4,
    "tokens": ["zorb", "lazy dog"],
    "special_tokens": ["<tag>"],
    "exclude": ["ž"],
    "max_rows": 9,
    "keep_marks": True,
    "keep_whitespace": True,
    "byte_fallback": True,
}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["vocab-extender", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return command


def encoder_for(tokenizer):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(tokenizer), **sizes))


def flags_for(options):
    for name, value in options.items():
        for item in value if isinstance(value, list) else [value]:
            yield from ["--" + name.replace("_", "-"), *([] if item is True else [str(item)])]


@pytest.mark.parametrize("seed", range(24))
def test_a_dry_run_and_every_way_in_give_the_same_tokens_and_figures(seed, command, tmp_path):
    generator = random.Random(seed)
    texts = [text for kind in generator.sample(KINDS_OF_TEXT, 2) for text in kind]
    options = dict(generator.sample(sorted(OPTIONS.items()), generator.randint(0, 2)))
    variant, make = generator.choice(VARIANTS), generator.choice([make_model, encoder_for])

    def pair():
        tokenizer = make_tokenizer(variant)
        if seed % 2:
            steps = [normalizers.NFD(), normalizers.StripAccents(), normalizers.Replace("\n", " ")]
            tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
        return tokenizer, make(tokenizer)

    def outcome(result):
        tokens = [(token["id"], token["text"]) for token in result["new_tokens"]]
        return tokens, result["before"]["metrics"], result["after"]["metrics"], len(result["decisions"])

    plan, callback = propose(texts, *pair(), **options), VocabExtender(init="mean", **options)
    make_trainer(tmp_path / "run", *pair(), Dataset.from_dict({"text": texts}), callback)
    others = [extend(texts, *pair(), init="mean", **options), plan.apply(*pair(), init="mean"), callback.extension]
    results = [result.to_dict() for result in others]
    for part in pair():
        part.save_pretrained("model")
    Dataset.from_dict({"text": texts}).to_json("a.jsonl")
    for how in ["--dry-run"], ["--output", "out"]:
        code, output, errors = command(
            "extend", "a.jsonl", "--model", "model", "--init", "mean", "--json", *how, *flags_for(options)
        )
        assert code == 0, errors
        results.append(json.loads(output))
    assert [outcome(result) for result in results] == [outcome(plan.to_dict())] * 5


@pytest.mark.downloads
def test_white_space_is_no_loss_for_a_model_that_only_reads():
    tokenizer = load(T5)
    model = encoder_for(tokenizer)
    assert propose(CODE, tokenizer).new_tokens and not propose(CODE, tokenizer, model).new_tokens
    assert "keep_whitespace=True)" not in str(audit(CODE, tokenizer, model))
    extension = extend(CODE, tokenizer, model)
    assert not extension.new_tokens and extension.metrics()["row_coverage_after"] == 1


@pytest.mark.parametrize("call", [propose, extend])
def test_splits_without_train_give_a_warning_and_no_tokens(call):
    with pytest.warns(VocabExtenderWarning, match="no 'train' split"):
        assert not call(DatasetDict(test=Dataset.from_dict({"text": LOSSY})), make_tokenizer("bpe")).new_tokens


@pytest.mark.downloads
def test_kept_accents_are_one_statement():
    french = "Où est-il né ? À côté de l'hôtel, près du château. Ça dépend, il a dû être très âgé. Ou a du cote."
    summary = " ".join(str(extend(in_examples(french), load(BERT))).split())
    assert "Accents and vowel signs are kept" in summary and "keep_marks=True" not in summary


@pytest.mark.downloads
def test_erased_accents_get_their_true_reason():
    assert "too few words that differ" in extend(["žluť"], load(MINILM)).decisions[0]
    assert "few words of the text" in extend([CLEAN[0] * 9 + " žluť"], load(MINILM)).decisions[0]


def test_the_line_for_python_has_the_users_options_and_runs_on_a_stream_and_a_bare_tokenizer():
    dataset, tokenizer = Dataset.from_dict({"text": LOSSY}).to_iterable_dataset().repeat(None), make_tokenizer("bpe")
    bare = tokenizer.backend_tokenizer
    line = str(audit(dataset, bare, max_rows=8, sample_size=None, segmenter=str.split)).splitlines()[-1].strip()
    assert line == "extend(dataset, tokenizer, max_rows=8, sample_size=None, segmenter=segmenter)"
    assert eval(line, {"extend": extend, "dataset": dataset, "tokenizer": bare, "segmenter": str.split}).new_tokens


def test_the_printed_command_has_the_users_options(command):
    make_tokenizer("bpe").save_pretrained("tok")
    Path("a.txt").write_text("\n".join(LOSSY), "utf-8")
    line = command("audit", "a.txt", "--tokenizer", "tok", "--sample-size", "all", "--max-rows", "3")[1].splitlines()[
        -1
    ]
    assert "--max-rows 3 --sample-size all" in line and command(*shlex.split(line)[1:])[0] == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells which file standard input is.")
def test_the_command_after_standard_input_names_the_file_or_asks_for_the_text_again(command):
    make_tokenizer("bpe").save_pretrained("tok")
    Path("a.dat").write_text("\n".join(LOSSY), "utf-8")
    audit = f"{Path(sys.executable).with_name('vocab-extender')} audit - --tokenizer tok"
    redirected, piped = (
        subprocess.check_output(line, shell=True, text=True) for line in (f"{audit} < a.dat", f"cat a.dat | {audit}")
    )
    assert command(*shlex.split(redirected.splitlines()[-1])[1:])[0] == 0 and "pipe it into each command" in piped
    assert "ž" in transformers.AutoTokenizer.from_pretrained("extended").get_vocab()


def test_a_path_that_looks_like_an_option_is_quoted_as_it_is(command):
    make_tokenizer("bpe").save_pretrained("tok")
    code, _, errors = command("audit", "data/size=10/part.csv", "--tokenizer", "tok")
    assert code == 2 and "data/size=10/part.csv" in errors


class Lowercasing:
    def normalize(self, text):
        text.lowercase()


def with_python():
    tokenizer = make_tokenizer("wordpiece")
    steps = [normalizers.NFD(), normalizers.StripAccents(), normalizers.Normalizer.custom(Lowercasing())]
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer, None


def after_an_exclusion():
    extend(LOSSY, tokenizer := make_tokenizer("fallback"), exclude="zorb")
    return tokenizer, None


def written_in_python():
    Path("vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", "<mask>", *"dog"]))
    return transformers.EsmTokenizer("vocab.txt"), None


def too_large_for_a_cpu():
    model = make_model(tokenizer := make_tokenizer("fallback"))
    model.num_parameters = lambda: 8 * 10**9
    return tokenizer, model


HARD = {
    "bare": lambda: (make_tokenizer("fallback").backend_tokenizer, None),
    "python steps": with_python,
    "excluded": after_an_exclusion,
    "python tokenizer": written_in_python,
    "large model": too_large_for_a_cpu,
    "whisper": pytest.param(lambda: (load("openai/whisper-tiny"), None), marks=pytest.mark.downloads),
}


@pytest.mark.parametrize("make", HARD.values(), ids=HARD)
@pytest.mark.filterwarnings("ignore")
def test_no_report_advises_what_would_be_refused(make, command, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    refused = set()
    for dataset in in_examples("किताब पढ़ो"), ["dog dóg dòg ø"] * 9, ["dog" * 50], ["a <my_tag> a"]:
        report = audit(dataset, *make())
        lines = [line.strip() for line in str(report).splitlines() if line.strip().startswith("extend(")]
        advice = " ".join(finding.message for finding in report.findings)
        lines += [
            f"extend(dataset, tokenizer, model, {name}={value!r})"
            for name, value in OPTIONS.items()
            if f"{name}=" in advice
        ]
        lines += ["extend(dataset, tokenizer, model)"] * ("Extending" in advice)
        for line in lines:
            tokenizer, model = make()
            eval(line, {"extend": extend, "dataset": dataset, "tokenizer": tokenizer, "model": model})
        refused |= report.refusals.keys() & OPTIONS.keys()
    assert refused
    for name in refused:
        with pytest.raises(VocabExtenderError):
            extend(["dog dóg dòg ø किताब"] * 9, *make(), **{name: OPTIONS[name]})

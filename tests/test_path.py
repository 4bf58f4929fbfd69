"""All or nothing: a failure at any step, through any way in, leaves everything as it was."""

import signal
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from helpers import CLEAN, LOSSY, make_model, make_tokenizer, make_trainer, snapshot
from peft import LoraConfig, get_peft_model

from vocab_extender import VocabExtender, VocabExtenderError, VocabExtenderWarning, extend, extend_and_tokenize, propose
from vocab_extender.cli import models
from vocab_extender.cli.app import main
from vocab_extender.embeddings import edit
from vocab_extender.integrations.tokenizing_job import TokenizingJob
from vocab_extender.integrations.trainer_job import TrainerJob
from vocab_extender.job import Job
from vocab_extender.undo import Undo

STEPS = ["validate", "audit", "plan", "prepare", "commit", "publish"]
JOBS = {"extend": Job, "apply": Job, "extend_and_tokenize": TokenizingJob, "callback": TrainerJob, "command": Job}
TOKENS = ["zorb", "lazy dog"]


class Scene:
    """All that a user holds, and each way in."""

    def __init__(self, folder, monkeypatch, lora=False):
        self.folder, self.monkeypatch, self.tokenizer = folder, monkeypatch, make_tokenizer("bpe")
        self.model = make_model(self.tokenizer)
        if lora:
            self.model = get_peft_model(self.model, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
        self.raw = Dataset.from_dict({"text": LOSSY + CLEAN})
        self.plan = propose(self.raw, self.tokenizer, tokens=TOKENS)
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad])
        self.model(torch.tensor([[3, 4]]), labels=torch.tensor([[3, 4]])).loss.backward()
        self.optimizer.step()
        train = self.raw.map(lambda example: self.tokenizer(example["text"]))
        more = {"eval_dataset": {"dev": train}, "optimizers": (self.optimizer, None)}
        self.trainer = make_trainer(folder / "run", self.tokenizer, self.model, train, None, **more)

    def state(self):
        parameters = [(id(p), p.requires_grad, p.grad is None) for p in self.model.parameters()]
        return (
            snapshot(self.tokenizer, self.model),
            [repr(self.model), parameters, repr(getattr(self.model, "peft_config", None)), list(vars(self.model))],
            {name: id(value) for name, value in vars(self.trainer).items()},
            [self.raw[:], self.trainer.train_dataset[:], self.trainer.eval_dataset["dev"][:]],
            [repr(self.optimizer.state_dict()), len(self.trainer.callback_handler.callbacks)],
        )

    def extend(self):
        extend(self.raw, self.tokenizer, self.model, tokens=TOKENS)

    def apply(self):
        self.plan.apply(self.tokenizer, self.model)

    def extend_and_tokenize(self):
        extend_and_tokenize(self.raw, self.tokenizer, self.model, tokens=TOKENS)

    def callback(self):
        VocabExtender(tokens=TOKENS).attach(self.trainer)

    def command(self):
        self.raw.to_json(self.folder / "data.jsonl")
        self.monkeypatch.setattr(models, "load_tokenizer", lambda name: self.tokenizer)
        self.monkeypatch.setattr(models, "load_model", lambda name: self.model)
        self.monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
        self.monkeypatch.chdir(self.folder)
        self.monkeypatch.setattr(sys, "argv", ["", "extend", "data.jsonl", "--model", "m", "--output", "out"])
        main()


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("entry", JOBS)
def test_a_failure_at_the_end_of_any_step_changes_nothing(entry, step, lora, tmp_path, monkeypatch):
    scene, real = Scene(tmp_path, monkeypatch, lora), getattr(JOBS[entry], step)
    before = scene.state()

    def failing(*arguments):
        real(*arguments)
        assert (scene.state() != before) == (step in ("commit", "publish")), "only commit may change anything"
        raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(JOBS[entry], step, failing)
        getattr(scene, entry)()
    assert scene.state() == before and not (tmp_path / "out").exists()
    scene.callback()
    assert scene.trainer.train_dataset["input_ids"] == scene.tokenizer(LOSSY + CLEAN).input_ids


@pytest.mark.parametrize("place", ["starting_rows", "replace_data"])
@pytest.mark.parametrize("entry", ["extend", "extend_and_tokenize", "callback"])
def test_ctrl_c_between_two_matrices_changes_nothing(entry, place, tmp_path, monkeypatch):
    scene, real, calls = Scene(tmp_path, monkeypatch), getattr(edit, place), []
    before = scene.state()

    def interrupted(*arguments):
        if calls:
            raise KeyboardInterrupt
        calls.append(place)
        return real(*arguments)

    monkeypatch.setattr(edit, place, interrupted)
    with pytest.raises(KeyboardInterrupt):
        getattr(scene, entry)()
    assert scene.state() == before and scene.trainer.train().global_step == 3


@pytest.mark.parametrize("entry", ["extend", "apply", "extend_and_tokenize", "callback"])
@pytest.mark.filterwarnings("error::vocab_extender.VocabExtenderWarning")
def test_a_warning_that_is_turned_into_an_error_changes_nothing(entry, tmp_path, monkeypatch):
    scene = Scene(tmp_path, monkeypatch)
    scene.model.get_input_embeddings().requires_grad_(False)
    before = scene.state()
    with pytest.raises(VocabExtenderWarning, match="frozen"):
        getattr(scene, entry)()
    assert scene.state() == before


def test_an_unwritable_report_is_a_warning_and_the_job_is_whole(tmp_path, monkeypatch):
    scene = Scene(tmp_path, monkeypatch)
    (tmp_path / "run/vocab_report.json").mkdir(parents=True)
    before = scene.state()
    with warnings.catch_warnings(action="error", category=VocabExtenderWarning), pytest.raises(VocabExtenderWarning):
        scene.callback()
    assert scene.state() == before
    with pytest.warns(VocabExtenderWarning, match="report was not saved"):
        scene.callback()
    assert scene.trainer.train().global_step == 3 and scene.model.config.vocab_size == len(scene.tokenizer)


class Counted(list):
    reads = 0

    def __iter__(self):
        for item in super().__iter__():
            self.reads += 1
            yield item


@pytest.mark.parametrize(
    ("spoil", "most"),
    [
        (lambda tokenizer: torch.nn.Linear(2, 2), 0),
        (lambda tokenizer: make_model(tokenizer, spare=-50), 0),
        (lambda tokenizer: make_model(tokenizer, spare=5000), 0),
        (lambda tokenizer: make_model(tokenizer).to("meta"), 4000),
    ],
)
def test_a_bad_model_is_refused_before_the_scan(spoil, most):
    tokenizer, texts = make_tokenizer("bpe"), Counted(LOSSY * 5000)
    with pytest.raises(VocabExtenderError):
        extend(texts, tokenizer, spoil(tokenizer))
    assert texts.reads <= most


def test_a_model_that_cannot_grow_passes_while_nothing_is_added():
    tokenizer = make_tokenizer("bpe")
    model = make_model(tokenizer)
    extend(LOSSY * 3, tokenizer, model, tokens="zorb", compress=2)
    assert not extend(LOSSY * 3, tokenizer, model.to("meta"), tokens="zorb", compress=2).new_tokens


def test_every_warning_points_at_the_users_line(tmp_path):
    tokenizer = make_tokenizer("bpe")
    with pytest.warns(VocabExtenderWarning) as caught:
        extend(["abcabc"] * 3, make_tokenizer("bpe"), compress=500)
        make_trainer(
            tmp_path, tokenizer, make_model(tokenizer), Dataset.from_dict({"input_ids": [[4]]}), VocabExtender()
        )
    assert [Path(item.filename).name for item in caught] == ["test_path.py", "helpers.py"]


def test_ctrl_c_waits_until_the_way_back_is_done(request):
    was = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts without it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, was))
    state = SimpleNamespace(value="old")
    with pytest.raises(KeyboardInterrupt), Undo() as undo:
        undo.callback(lambda: signal.raise_signal(signal.SIGINT) or setattr(state, "value", "back"))
    assert state.value == "back"

"""All or nothing: a failure at any step, through any way in, leaves everything as it was."""

import signal
import sys
import warnings
from pathlib import Path
from traceback import walk_stack
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from helpers import CLEAN, LOSSY, make_model, make_tokenizer, make_trainer, snapshot
from peft import LoraConfig, get_peft_model

from vocab_extender import VocabExtender, VocabExtenderError, VocabExtenderWarning, extend, extend_and_tokenize, propose
from vocab_extender._utils.undo import Undo
from vocab_extender.extending.stage import Staged
from vocab_extender.model import edit

ENTRIES = ["extend", "apply", "extend_and_tokenize", "callback"]
STEPS = ["check_tokenizer", "scan", "plan_rows", "stage_tokenizer", "start_rows", "stage_model"]
TOKENS = ["zorb", "lazy dog"]


class Scene:
    """All that a user holds, and each way in."""

    def __init__(self, folder, lora=False):
        self.tokenizer = make_tokenizer("bpe")
        self.model = make_model(self.tokenizer)
        if lora:
            self.model = get_peft_model(self.model, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
        self.raw = Dataset.from_dict({"text": LOSSY + CLEAN})
        self.plan = propose(self.raw, self.tokenizer, tokens=TOKENS)
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad])
        self.model(torch.tensor([[3, 4]]), labels=torch.tensor([[3, 4]])).loss.backward()
        self.optimizer.step()
        train = Dataset.from_dict({"text": LOSSY + CLEAN, **self.tokenizer(LOSSY + CLEAN)})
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
        self.plan.apply(self.tokenizer, self.model, dataset=self.raw)

    def extend_and_tokenize(self):
        extend_and_tokenize(self.raw, self.tokenizer, self.model, tokens=TOKENS)

    def callback(self):
        VocabExtender(tokens=TOKENS).attach(self.trainer)


def fail_after(patch, owners, name, check):
    for owner in owners:
        real = vars(owner)[name]

        def failing(*arguments, real=real, **keywords):
            real(*arguments, **keywords)
            check()
            raise ZeroDivisionError

        patch.setattr(owner, name, failing)


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.heavy
def test_a_failure_at_the_end_of_any_step_changes_nothing(entry, lora, tmp_path, monkeypatch):
    scene, changed = Scene(tmp_path, lora), []
    before, ours = scene.state(), [m for name, m in sys.modules.items() if name.startswith("vocab_extender.")]
    for step in [*STEPS, "commit"]:
        owners = [Staged] if step == "commit" else [module for module in ours if callable(vars(module).get(step))]
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            fail_after(patch, owners, step, lambda: changed.append(scene.state()[:2] != before[:2]))
            getattr(scene, entry)()
        assert scene.state() == before
    assert changed == [False] * len(STEPS) + [True]
    scene.callback()
    assert scene.trainer.train_dataset["input_ids"] == scene.tokenizer(LOSSY + CLEAN).input_ids


@pytest.mark.parametrize("entry", ENTRIES)
def test_the_tokenizer_and_the_model_change_once_and_only_in_the_commit(entry, tmp_path):
    scene = Scene(tmp_path)
    backend, matrix = scene.tokenizer.backend_tokenizer, scene.model.get_input_embeddings().weight
    sizes, changed_in = [(backend.get_vocab_size(), len(matrix))], set()

    def watch(frame, event, _):
        is_ours = event == "return" and frame.f_globals.get("__name__", "").startswith("vocab_extender")
        if is_ours and (now := (backend.get_vocab_size(), len(matrix))) != sizes[-1]:
            sizes.append(now)
            changed_in.add(Staged.commit.__code__ in [caller.f_code for caller, _ in walk_stack(frame)])

    sys.setprofile(watch)
    try:
        getattr(scene, entry)()
    finally:
        sys.setprofile(None)
    tokens = [size for size, _ in sizes]
    assert changed_in == {True} and tokens == sorted(tokens) and sizes[-1] == (len(scene.tokenizer),) * 2


@pytest.mark.parametrize("place", ["starting_rows", "replace_data"])
@pytest.mark.parametrize("entry", ["extend", "extend_and_tokenize", "callback"])
def test_ctrl_c_between_two_matrices_changes_nothing(entry, place, tmp_path, monkeypatch):
    scene, real, calls = Scene(tmp_path), getattr(edit, place), []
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


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.filterwarnings("error::vocab_extender.VocabExtenderWarning")
def test_a_warning_that_is_turned_into_an_error_changes_nothing(entry, tmp_path):
    scene = Scene(tmp_path)
    scene.model.get_input_embeddings().requires_grad_(False)
    before = scene.state()
    with pytest.raises(VocabExtenderWarning, match="frozen"):
        getattr(scene, entry)()
    assert scene.state() == before


@pytest.mark.heavy
def test_an_unwritable_report_is_a_warning_and_the_extension_is_whole(tmp_path):
    scene = Scene(tmp_path)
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

"""Generated histories of extend, trim, save, load, tokenize and join. Each gives its stock twin's ids, or an error.

The twin is the final tokenizer, saved, loaded by transformers alone, and called afresh on the same text.
`HISTORIES=2000 pytest tests/retokenize/test_histories.py` runs more of them.
"""

import os
import random
import warnings

import pytest
from datasets import Dataset, concatenate_datasets
from helpers import CLEAN, LOSSY, VARIANTS, make_model, make_tokenizer, make_trainer, snapshot
from transformers import PreTrainedTokenizerFast

from vocab_extender import VocabExtender, VocabExtenderError, extend, trim

pytestmark = pytest.mark.filterwarnings("ignore")
WORDS = " ".join(CLEAN[:3]).split()
RARE_WORDS = sorted({*" ".join(LOSSY).split(), "ø", "zorb", "<tag>", "lazy dog"})
NAMES = ["input_ids", "query_ids", "source_ids", "input_ids_b", "input_ids_chosen", "labels", "x"]
OPTIONS = [{}, {}, {"compress": 4, "init": "mean"}, {"tokens": ["zorb", "lazy dog"]}, {"special_tokens": "<tag>"}]
OPTIONS += [{"tokens": {"<tag>": "the"}, "reuse_reserved": True}]
WAYS = {
    "plain": lambda tokenizer, texts: tokenizer(texts),
    "truncated": lambda tokenizer, texts: tokenizer(texts, truncation=True, max_length=12),
    "padded": lambda tokenizer, texts: tokenizer(texts, truncation=True, max_length=70, padding="max_length"),
    "prefixed": lambda tokenizer, texts: tokenizer([f"the cat {text}" for text in texts]),
}


class History:
    def __init__(self, seed, folder):
        self.random, self.folder = random.Random(seed), folder
        self.variant = self.random.choice(VARIANTS)
        self.tokenizer = make_tokenizer(self.variant)
        self.tokenizer.add_tokens([f"<unused{number}>" for number in range(16)], special_tokens=True)
        self.model = make_model(self.tokenizer)
        self.sources = dict(zip(self.random.sample(NAMES, self.random.choice([1, 2])), ["text", "query"], strict=False))
        self.way = self.random.choice(list(WAYS))
        self.raw = Dataset.from_dict({name: [self.sentence() for _ in range(24)] for name in self.sources.values()})
        self.parts, self.was_repaired, self.was_trimmed = [], False, False
        self.cut = set()

    def sentence(self):
        words = self.random.choices(WORDS, k=self.random.randint(2, 5))
        words += self.random.choices(RARE_WORDS, k=self.random.randint(0, 2))
        return " ".join(self.random.sample(words, len(words)))

    def encode(self, tokenizer, batch):
        return {name: WAYS[self.way](tokenizer, batch[source]).input_ids for name, source in self.sources.items()}

    def extend(self):
        is_whole = self.random.random() < 0.7
        text = self.raw if is_whole else self.raw.select(range(6))
        extend(text, self.tokenizer, self.model, columns=self.raw.column_names, **self.random.choice(OPTIONS))
        self.was_repaired |= is_whole

    def trim(self):
        size = self.random.choice([None, len(self.tokenizer) - self.random.randint(1, 4)])
        trim(self.raw, self.tokenizer, self.model, size=size)
        self.was_trimmed = True

    def reload(self):
        self.tokenizer = self.reloaded()

    def reloaded(self):
        self.tokenizer.save_pretrained(self.folder / "saved")
        return PreTrainedTokenizerFast.from_pretrained(self.folder / "saved")

    def tokenize(self):
        batch = self.raw[self.random.sample(range(len(self.raw)), self.random.choice([1, 12, 24]))]
        self.cut |= {
            n for n, source in self.sources.items() if max(map(len, self.tokenizer(batch[source]).input_ids)) > 12
        }
        self.parts.append((Dataset.from_dict(batch | self.encode(self.tokenizer, batch)), self.tokenizer.get_vocab()))

    def play(self):
        steps = self.random.choices([self.extend, self.extend, self.trim, self.reload, self.tokenize], k=4)
        steps.insert(self.random.choice([0, 2, 4, 4]), self.tokenize)
        for step in steps:
            try:
                step()
            except VocabExtenderError as error:
                assert "is too small" in str(error) or "free reserved tokens" in str(error)
        joined = concatenate_datasets([part for part, _ in self.parts])
        return joined.shuffle(0) if self.random.random() < 0.5 else joined


def outcome_of(seed, folder):
    history = History(seed, folder)
    joined, tokenizer, model = history.play(), history.tokenizer, history.model
    text, given = (
        joined.select_columns(history.raw.column_names),
        history.random.choice(["kept", "kept", "raw", "none"]),
    )
    options = {"dataset": text} if given == "raw" else {}
    if history.way == "prefixed" and history.random.random() < 0.5:
        options["preprocess"] = lambda batch: history.encode(tokenizer, batch)
    train = joined if given == "kept" else joined.remove_columns(text.column_names)
    is_fresh = history.was_repaired and all(vocabulary == tokenizer.get_vocab() for _, vocabulary in history.parts)
    # Without the text, nothing shows where characters were dropped, and shifted ids can spell other words.
    leaves_no_trace = given == "none" and (history.was_trimmed or history.variant in ("dropping", "bytes"))
    trainer = make_trainer(folder, tokenizer, model, train, None)
    before = snapshot(tokenizer, model)
    try:
        with warnings.catch_warnings(action="ignore"):
            VocabExtender(**options).attach(trainer)
    except VocabExtenderError as error:
        assert snapshot(tokenizer, model) == before and any(repr(name) in str(error) for name in history.sources)
        return "refused" if not is_fresh else "in doubt" if leaves_no_trace else f"fresh, and refused: {error}"
    twins, ours = (
        history.encode(history.reloaded(), text[:]),
        trainer.train_dataset.select_columns([*history.sources])[:],
    )
    if history.way == "truncated":  # A limit that cut no example cannot be seen.
        ours = {name: [ids[:12] for ids in rows] if name not in history.cut else rows for name, rows in ours.items()}
    if ours != twins:
        return "missed" if leaves_no_trace and len(history.parts) > 1 else f"wrong ids: {history.way}, text {given}"
    return "kept" if trainer.train_dataset is train else "renewed"


@pytest.mark.parametrize("first", range(0, int(os.environ.get("HISTORIES", "100")), 20))
@pytest.mark.heavy
def test_a_history_gives_the_twins_ids_or_an_error_and_no_fresh_set_is_refused(first, tmp_path):
    outcomes = {seed: outcome_of(seed, tmp_path / str(seed)) for seed in range(first, first + 20)}
    doubts = [seed for seed, found in outcomes.items() if found in ("in doubt", "missed")]
    assert {seed: found for seed, found in outcomes.items() if ":" in found} == {} and len(doubts) <= 2
    assert "kept" in outcomes.values() and set(outcomes.values()) != {"kept"}


@pytest.mark.parametrize(("seed", "outcome"), [(1353, "kept"), (1412, "refused")])
def test_a_slight_trim_is_judged_by_each_columns_own_text_and_by_every_version(seed, outcome, tmp_path):
    assert outcome_of(seed, tmp_path) == outcome

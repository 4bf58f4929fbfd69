"""Each rank calls `extend`, one on a model for which no token pays and one on a model for which all do."""

import sys
from pathlib import Path

from accelerate import PartialState
from helpers import make_model
from model.fitting.test_take_back import TEXTS, fluent

from vocab_extender import extend

state, (tokenizer, model) = PartialState(cpu=True), fluent()
extend(TEXTS, tokenizer, make_model(tokenizer) if state.process_index else model, compress=24)
Path(sys.argv[1], str(state.process_index)).write_text(repr(sorted(tokenizer.get_vocab().items())), "utf-8")
state.wait_for_everyone()

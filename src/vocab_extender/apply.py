"""Carrying out a plan: all of it, or none."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .auditing.build_report import report_of
from .config import Options
from .errors import VocabExtenderError
from .planning.planner import Plan
from .report.results import Extension
from .tokenizer.edit import keeping_settings, swapped
from .tokenizer.view import TokenizerView


def check_extendable(view: TokenizerView, model: Any, options: Options) -> None:
    if view.wrapper is None and (model is not None or options.compress):
        raise VocabExtenderError(
            f"A bare {type(view.tokenizer).__name__} has nowhere to keep the record that "
            f"{'compress=' if model is None else 'a model'} needs. Wrap it for transformers first:\n"
            "    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tokenizer.to_str()))\n"
            "Python components cannot be copied: set stock ones in their place for that line, and then put yours "
            "on tokenizer.backend_tokenizer."
        )


def growth_for(model: Any, plan: Plan) -> Any:
    from .embeddings.edit import prepare_growth  # It imports torch, which an audit does not need.

    return prepare_growth(model, [entry.tokens for entry in plan.rounds], plan.old.size)


@contextmanager
def applied(plan: Plan, model: Any) -> Iterator[Extension]:
    """The tokenizer is extended inside the block, and the model after it. An error undoes everything."""
    if plan.tokens and "<|notimestamps|>" in plan.old.added_ids:
        raise VocabExtenderError(
            "Whisper decodes every id above its vocabulary as a timestamp, so new tokens would be read as "
            "times. Its byte-level tokenizer loses nothing: train it without tokens= or compress=."
        )
    growth = None if model is None else growth_for(model, plan)
    before = report_of(plan.before, plan.old)
    after = report_of(plan.after, plan.new) if plan.changes_tokenizer else before
    num_new_parameters = growth.num_new_parameters if growth else 0
    with ExitStack() as stack:
        if plan.changes_tokenizer:
            stack.enter_context(swapped(plan.new, plan.rounds))
        stack.enter_context(keeping_settings(plan.old.backend))
        yield Extension(plan.tokens, plan.skipped, before, after, plan.new.fingerprint, num_new_parameters)
        if growth:
            growth.apply()

"""The public calls that choose and add tokens. They never talk to other processes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from os import PathLike
from typing import Unpack

from ._utils.undo import all_or_nothing
from .errors import VocabExtenderError
from .extending.finish import finish, log_once, renew_cache_keys
from .extending.prepare import context_for, draft, other_splits_of, prepare
from .extending.stage import view_and_model
from .model.outer_modules import prompts_of, syncing_outer_modules
from .options import (
    AnyDataset,
    AnyModel,
    AnyTokenizer,
    ApplyOptions,
    Options,
    Preprocess,
    ProposeOptions,
    TextData,
    TrimOptions,
    resolve_options,
    takes,
    values_of,
)
from .planning.context import Context
from .planning.plan import PlanData, read_plan, write_plan
from .planning.train_text import train_text, what_to_learn_from
from .results import Extension, Trimming
from .retokenize.first_encoding import encoding_for, tokenized
from .trimming.choice import TrimRequest
from .trimming.trim_in_place import trim_in_place


@takes(ProposeOptions)
def propose(
    dataset: TextData | None, tokenizer: AnyTokenizer, model: AnyModel | None = None, **options: Unpack[ProposeOptions]
) -> Plan:
    """Choose the tokens that `extend` would add, as a plan to review, save and apply. Nothing changes.

    Args:
        dataset: The text to learn from, or None for `tokens` alone. Of a dict of splits, only `train` is read.
        tokenizer: The tokenizer that the plan is for.
        model: The model that reads its ids. Its kind decides some defaults, such as whether white space is kept.
        **options

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    >>> [token.surface for token in propose(["a{b} 😂"], tokenizer, exclude="😂").new_tokens]
    ['{', '}']
    """
    plan = draft(context_for(dataset, tokenizer, model, resolve_options(options) | {"init": "mean"})).plan
    return Plan(**vars(replace(plan, rows=None)))


@takes(Options)
def extend(
    dataset: TextData | None, tokenizer: AnyTokenizer, model: AnyModel | None = None, **options: Unpack[Options]
) -> Extension:
    """Give the text that `tokenizer` destroys tokens, and give `model` rows for them, both in place.

    Args:
        dataset: The text to learn from, or None for `tokens` alone. Of a dict of splits, only `train` is read.
        tokenizer: The tokenizer to extend.
        model: The model that reads its ids. If you leave it out, a later call can give it its rows.
        **options

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    >>> extend(["Dvořák"], tokenizer)
    <Extension: 1 new tokens>
    >>> tokenizer.decode(tokenizer("Dvořák").input_ids)
    'Dvořák</s>'
    """
    return _extend(dataset, tokenizer, model, resolve_options(options))


def _extend(
    dataset: TextData | None,
    tokenizer: AnyTokenizer,
    model: AnyModel | None,
    options: Options,
    given: PlanData | None = None,
) -> Extension:
    context = context_for(dataset, tokenizer, model, options)
    staged = prepare(context, given)
    with all_or_nothing() as undo:
        with syncing_outer_modules(model, context.model, context.view, staged.plan.rows, undo):
            staged.commit(undo)
        finish(staged, dataset, model, options, undo)
    return staged.extension


@takes(Options)
def extend_and_tokenize(
    dataset: AnyDataset,
    tokenizer: AnyTokenizer,
    model: AnyModel | None = None,
    *,
    target: str | None = None,
    max_length: int | None = None,
    preprocess: Preprocess | None = None,
    **options: Unpack[Options],
) -> AnyDataset:
    """Call `extend`, then return `dataset` tokenized, with its columns kept and no padding.

    Args:
        dataset: A `datasets` object with one string column or a pair, or with any columns if `preprocess` is given.
        tokenizer: The tokenizer to extend and to encode with.
        model: The model that reads its ids.
        target: A column that is scanned too, and encoded as the labels of an encoder-decoder model.
        max_length: Truncate to this many tokens.
        preprocess: Your own batched function for `dataset.map`, in place of `target` and `max_length`.
        **options

    >>> from datasets import Dataset
    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    >>> dataset = extend_and_tokenize(Dataset.from_dict({"text": ["a{b}"]}), tokenizer)
    >>> tokenizer.decode(dataset[0]["input_ids"])
    'a{b}</s>'
    """
    view, inner = view_and_model(tokenizer, model)
    text, settings = what_to_learn_from(dataset, resolve_options(options))
    encode, columns = encoding_for(dataset, view, inner, settings, target, max_length, preprocess)
    corpus = train_text(text, settings | {"columns": columns})
    others = other_splits_of(dataset)
    staged = prepare(Context(view, inner, corpus, settings, prompts=prompts_of(model), other_splits=others))
    with all_or_nothing() as undo:
        with syncing_outer_modules(model, inner, view, staged.plan.rows, undo):
            staged.commit(undo)
        result = tokenized(dataset, encode, staged.tokenizer.new, settings)
        finish(staged, dataset, model, settings, undo)
    return result


@takes(TrimOptions)
def trim(dataset: TextData, tokenizer: AnyTokenizer, model: AnyModel, **options: Unpack[TrimOptions]) -> Trimming:
    """Remove the tokens that text like `dataset` does not need, and their rows, both in place. The ids change.

    Args:
        dataset: The text that must keep its pieces. Every split and every text column is read.
        tokenizer: The tokenizer to trim.
        model: The model that reads its ids.
        **options
    """
    view, inner = view_and_model(tokenizer, model)
    if inner is None:
        raise VocabExtenderError("A tokenizer can be trimmed only together with its model. Pass one.")
    choices = values_of(TrimOptions, options)
    context = Context(view, inner, None, resolve_options(options), prompts=prompts_of(model))
    with all_or_nothing() as undo:
        trimming = trim_in_place(dataset, context, model, TrimRequest(choices["size"], choices["keep"]), undo)
        renew_cache_keys(dataset, trimming.fingerprint, undo)
        log_once(str(trimming))
    return trimming


@dataclass(frozen=True, repr=False)
class Plan(PlanData):
    """What `propose` would add. Print it to review it.

    Attributes:
        new_tokens: The tokens, in the order of their ids.
        skipped: What gets no token, and why.
        before: The audit of the text with the tokenizer as it is.
        after: The audit of the text with the new tokens.
        num_held_back: The tokens that were left out because too few examples hold them.
        decisions: A sentence on what `keep_marks` and `keep_whitespace` came to, where that matters.
        compression_curve: Pairs of a budget and the share of tokens that it saves. The other attributes are private.
    """

    @takes(ApplyOptions)
    def apply(
        self,
        tokenizer: AnyTokenizer,
        model: AnyModel | None = None,
        *,
        dataset: TextData | None = None,
        **options: Unpack[ApplyOptions],
    ) -> Extension:
        """Add the tokens to `tokenizer`, and their rows to `model`, both in place.

        Args:
            tokenizer: The one that the plan was made for. If it has the tokens already, it is left alone.
            model: The model that reads the tokenizer's ids. It gets the rows that it lacks.
            dataset: The text to fit the new rows to. The result's audits are then of this text.
            **options
        """
        return _extend(dataset, tokenizer, model, resolve_options(options), self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the plan as JSON, without the examples, the words that got no token and what is excluded.

        Args:
            path: The file to write.
        """
        write_plan(self, path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Plan:
        """Read a plan.

        Args:
            path: A file that `save` or `--save-plan` wrote.
        """
        return cls(**vars(read_plan(path)))

    def __repr__(self) -> str:
        return f"<Plan: {len(self.new_tokens):,} tokens to add>"

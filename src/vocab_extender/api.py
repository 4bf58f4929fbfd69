"""The public functions. They never talk to other processes."""

from __future__ import annotations

from dataclasses import replace

from datasets import Dataset

from .auditing.build_report import report_of, report_of_splits, subject_of
from .auditing.counts import Counts
from .auditing.scan import scan
from .config import (
    AnyDataset,
    AnyModel,
    AnyTokenizer,
    Init,
    Preprocess,
    Segmenter,
    Strings,
    TextData,
    explains_unknown_options,
    options_in,
)
from .corpus.columns import columns_to_audit
from .corpus.corpus import Corpus
from .corpus.split import Split, splits_of
from .integrations.tokenizing_job import TokenizingJob
from .job import Job
from .planning.plan import Plan
from .ranks import Ranks
from .report.results import Extension, Report
from .tokenizer.view import TokenizerView


@explains_unknown_options
def audit(
    dataset: TextData,
    tokenizer: AnyTokenizer,
    *,
    columns: Strings | None = None,
    max_rows: int | None = None,
    sample_size: int | None = 10_000,
    segmenter: str | Segmenter | None = None,
    num_proc: int | None = None,
) -> Report:
    """Find the text that `tokenizer` destroys in `dataset`, and change nothing.

    Args:
        dataset: A `datasets` object, or an iterable of strings or of dicts.
        tokenizer: A tokenizer of `transformers` or `tokenizers`, or a processor that holds one.
        columns: The column or columns to read. By default, all that hold text.
        max_rows: Read only the first examples. A stream that never ends needs it.
        sample_size: The examples on which tokens are counted, or None for all. Loss is always counted on all.
        segmenter: "jieba", "cantonese" or a function from text to words, for scripts without spaces.
        num_proc: The processes that scan a `Dataset`.

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    >>> audit(["mañana", "today"], tokenizer).lost_words
    {'mañana': 1}
    """
    options, view = options_in(locals()), TokenizerView(tokenizer)

    def count(data: TextData) -> Counts:
        split = Split(data, options.max_rows)
        return scan(Corpus(split, columns_to_audit(split, options.columns)), view, options, Ranks())

    if (splits := splits_of(dataset)) is None:
        report = report_of(count(dataset), view)
    else:
        filled = {name: split for name, split in splits.items() if not isinstance(split, Dataset) or len(split)}
        report = report_of_splits({name: count(split) for name, split in (filled or splits).items()}, view)
    return replace(report, subject=subject_of(view, dataset))


@explains_unknown_options
def propose(
    dataset: TextData | None,
    tokenizer: AnyTokenizer,
    *,
    columns: Strings | None = None,
    max_rows: int | None = None,
    sample_size: int | None = 10_000,
    segmenter: str | Segmenter | None = None,
    num_proc: int | None = None,
    min_word_count: int = 10,
    max_words: int | None = 1000,
    tokens: Strings = (),
    exclude: Strings = (),
    compress: int = 0,
    special_tokens: Strings = (),
    keep_marks: bool = False,
) -> Plan:
    """Choose the tokens that `extend` would add, as a plan to review, save and apply. Nothing changes.

    Args:
        dataset: The text to learn from, or None for `tokens` alone. Of a dict of splits, only `train` is read.
        tokenizer: The tokenizer that the plan is for.
        columns: The column or columns to read. By default, the one that holds the model's text.
        max_rows: Read only the first examples. A stream that never ends needs it.
        sample_size: The examples on which tokens are counted, or None for all. Loss is always counted on all.
        segmenter: "jieba", "cantonese" or a function from text to words, for scripts without spaces.
        num_proc: The processes that scan a `Dataset`.
        min_word_count: A lost word that is seen this often becomes one token. Lost characters always do.
        max_words: The most such words, best savings first, or None for no limit.
        tokens: Words to have as single tokens, lost or not.
        exclude: Characters or words that no new token may hold.
        compress: Learn up to this many more tokens that shorten the text.
        special_tokens: Markers such as "<tool_call>" or a language code, which are never split or normalized.
        keep_marks: Keep the text's accents and vowel signs, and keep them inside their words.

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    >>> [token.surface for token in propose(["a{b} 😂"], tokenizer, exclude="😂").new_tokens]
    ['{', '}']
    """
    return Job(dataset, tokenizer, None, options_in(locals())).propose()


@explains_unknown_options
def extend(
    dataset: TextData | None,
    tokenizer: AnyTokenizer,
    model: AnyModel | None = None,
    *,
    columns: Strings | None = None,
    max_rows: int | None = None,
    sample_size: int | None = 10_000,
    segmenter: str | Segmenter | None = None,
    num_proc: int | None = None,
    min_word_count: int = 10,
    max_words: int | None = 1000,
    tokens: Strings = (),
    exclude: Strings = (),
    compress: int = 0,
    special_tokens: Strings = (),
    keep_marks: bool = False,
    init: Init | None = None,
    pad_to_multiple_of: int | None = None,
) -> Extension:
    """Give the text that `tokenizer` destroys tokens, and give `model` rows for them, both in place.

    Args:
        dataset: The text to learn from, or None for `tokens` alone. Of a dict of splits, only `train` is read.
        tokenizer: The tokenizer to extend.
        model: The model that reads its ids. If you leave it out, a later call can give it its rows.
        columns: The column or columns to read. By default, the one that holds the model's text.
        max_rows: Read only the first examples. A stream that never ends needs it.
        sample_size: The examples on which tokens are counted, or None for all. Loss is always counted on all.
        segmenter: "jieba", "cantonese" or a function from text to words, for scripts without spaces.
        num_proc: The processes that scan a `Dataset`.
        min_word_count: A lost word that is seen this often becomes one token. Lost characters always do.
        max_words: The most such words, best savings first, or None for no limit.
        tokens: Words to have as single tokens, lost or not.
        exclude: Characters or words that no new token may hold.
        compress: Learn up to this many more tokens that shorten the text.
        special_tokens: Markers such as "<tool_call>" or a language code, which are never split or normalized.
        keep_marks: Keep the text's accents and vowel signs, and keep them inside their words.
        init: How new rows start: "mean" of their pieces, or "fitted" to the text. By default, a quick fit if it helps.
        pad_to_multiple_of: Give the model's matrices a multiple of this many rows.

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    >>> extend(["Dvořák"], tokenizer)
    <Extension: 1 new tokens>
    >>> tokenizer.decode(tokenizer("Dvořák").input_ids)
    'Dvořák</s>'
    """
    return Job(dataset, tokenizer, model, options_in(locals())).run()


@explains_unknown_options
def extend_and_tokenize(
    dataset: AnyDataset,
    tokenizer: AnyTokenizer,
    model: AnyModel | None = None,
    *,
    target: str | None = None,
    max_length: int | None = None,
    preprocess: Preprocess | None = None,
    columns: Strings | None = None,
    max_rows: int | None = None,
    sample_size: int | None = 10_000,
    segmenter: str | Segmenter | None = None,
    num_proc: int | None = None,
    min_word_count: int = 10,
    max_words: int | None = 1000,
    tokens: Strings = (),
    exclude: Strings = (),
    compress: int = 0,
    special_tokens: Strings = (),
    keep_marks: bool = False,
    init: Init | None = None,
    pad_to_multiple_of: int | None = None,
) -> AnyDataset:
    """Call `extend`, then return `dataset` tokenized, with its columns kept and no padding.

    Args:
        dataset: A `datasets` object with one string column or a pair, or with any columns if `preprocess` is given.
        tokenizer: The tokenizer to extend and to encode with.
        model: The model that reads its ids.
        target: A column that is scanned too, and encoded as the labels of an encoder-decoder model.
        max_length: Truncate to this many tokens.
        preprocess: Your own batched function for `dataset.map`, in place of `target` and `max_length`.
        columns: The column or columns to read. By default, the one that holds the model's text.
        max_rows: Read only the first examples. A stream that never ends needs it.
        sample_size: The examples on which tokens are counted, or None for all. Loss is always counted on all.
        segmenter: "jieba", "cantonese" or a function from text to words, for scripts without spaces.
        num_proc: The processes that scan a `Dataset`.
        min_word_count: A lost word that is seen this often becomes one token. Lost characters always do.
        max_words: The most such words, best savings first, or None for no limit.
        tokens: Words to have as single tokens, lost or not.
        exclude: Characters or words that no new token may hold.
        compress: Learn up to this many more tokens that shorten the text.
        special_tokens: Markers such as "<tool_call>" or a language code, which are never split or normalized.
        keep_marks: Keep the text's accents and vowel signs, and keep them inside their words.
        init: How new rows start: "mean" of their pieces, or "fitted" to the text. By default, a quick fit if it helps.
        pad_to_multiple_of: Give the model's matrices a multiple of this many rows.

    >>> from datasets import Dataset
    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    >>> dataset = extend_and_tokenize(Dataset.from_dict({"text": ["a{b}"]}), tokenizer)
    >>> tokenizer.decode(dataset[0]["input_ids"])
    'a{b}</s>'
    """
    options = options_in(locals())
    job = TokenizingJob(dataset, tokenizer, model, options, target=target, max_length=max_length, preprocess=preprocess)
    job.run()
    return job.tokenized

"""The three plain functions. They never talk to other processes."""

import logging
from typing import Any, Unpack

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from .apply import applied, check_extendable
from .auditing.build_report import report_of, report_of_splits
from .auditing.counts import Counts
from .auditing.scan import ALONE, scan
from .config import AuditOptions, ExtendOptions, Options, check_count, parse_options
from .corpus.split import Split, splits_of, train_split
from .errors import VocabExtenderError
from .planning.planner import Plan, make_plan
from .report.results import Extension, Report
from .retokenize.tokenize import Encode, Preprocess, tokenized
from .tokenizer.view import TokenizerView

logger = logging.getLogger("vocab_extender")
logger.setLevel(logger.level or logging.INFO)


def audit(dataset: Any, tokenizer: Any, **options: Unpack[AuditOptions]) -> Report:
    """Find the text that `tokenizer` destroys in `dataset`, and change nothing.

    Options: `columns=None`, `max_rows=None`, `sample_size=10_000`, `segmenter=None`, `num_proc=None`.

    >>> list(audit(["nice🦊 day"], AutoTokenizer.from_pretrained("bert-base-uncased")).lost_words)
    ['nice🦊']
    """
    settings = parse_options(options, AuditOptions)
    view = TokenizerView(tokenizer)

    def scan_split(split: Any) -> Counts:
        source = Split(split, settings.max_rows)
        return scan(source, source.columns_to_audit(settings.columns), view, settings)

    if (splits := splits_of(dataset)) is None:
        return report_of(scan_split(dataset), view)
    filled = {name: split for name, split in splits.items() if not isinstance(split, Dataset) or len(split)}
    return report_of_splits({name: scan_split(split) for name, split in (filled or splits).items()}, view)


def extend(dataset: Any, tokenizer: Any, model: Any = None, **options: Unpack[ExtendOptions]) -> Extension:
    """Give the text that `tokenizer` destroys tokens, and give `model` rows for them, both in place.

    Options: those of `audit`, and `min_word_count=10`, `max_words=1000`, `tokens=()`, `compress=0`.

    >>> [token.text for token in extend(["a{b}"], t5_tokenizer, t5_model).new_tokens]
    ['{', '}']
    """
    settings = parse_options(options, ExtendOptions)
    source = Split(train_split(dataset), settings.max_rows)
    plan = _plan(source, source.columns_to_learn_from(settings.columns), TokenizerView(tokenizer), model, settings)
    with applied(plan, model) as extension:
        return extension


def extend_and_tokenize(
    dataset: Any,
    tokenizer: Any,
    model: Any = None,
    *,
    target: str | None = None,
    max_length: int | None = None,
    preprocess: Preprocess | None = None,
    **options: Unpack[ExtendOptions],
) -> Any:
    """Call `extend`, then return `dataset` tokenized, with its columns kept and no padding.

    It encodes one string column or a pair, with `target` as the labels. Pass `preprocess`, a batched
    function for `dataset.map`, for anything else.

    >>> dataset = extend_and_tokenize(dataset, tokenizer, model, columns="request", target="command")
    """
    settings = parse_options(options, ExtendOptions)
    check_count("max_length", max_length, 1, optional=True)
    view = TokenizerView(tokenizer)
    _check_encodable(dataset, view, model, target, max_length, preprocess)
    source = Split(train_split(dataset), settings.max_rows)
    targets = [] if target is None else source.columns_to_learn_from([target])
    columns = source.columns_to_learn_from(settings.columns, but=targets)
    if preprocess is None:
        preprocess = Encode(view.wrapper, columns, target, max_length)
        for split in (splits_of(dataset) or {"": dataset}).values():
            if not isinstance(split, Dataset) or len(split):
                preprocess.check(Split(split))
    plan = _plan(source, columns + targets, view, model, settings)
    with applied(plan, model) as extension:
        result = tokenized(dataset, preprocess, plan.new, settings.num_proc)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    logger.info("%s", extension)
    return result


def _plan(source: Split, columns: list[str], view: TokenizerView, model: Any, options: Options) -> Plan:
    check_extendable(view, model, options)
    return make_plan(source, view, scan(source, columns, view, options), options, ALONE)


def _check_encodable(
    dataset: Any,
    view: TokenizerView,
    model: Any,
    target: str | None,
    max_length: int | None,
    preprocess: Preprocess | None,
) -> None:
    if not isinstance(dataset, Dataset | DatasetDict | IterableDataset | IterableDatasetDict):
        raise VocabExtenderError(
            f"extend_and_tokenize takes a `datasets` object, not a {type(dataset).__name__}. Pass "
            "Dataset.from_dict({'text': texts}), or call extend and tokenize yourself."
        )
    if preprocess is not None and (target is not None or max_length is not None):
        raise VocabExtenderError("preprocess= does all the encoding, so move target= and max_length= into it.")
    if preprocess is None and view.wrapper is None:
        raise VocabExtenderError(
            "A bare tokenizer cannot be called on a batch. Pass preprocess=, or wrap it with "
            "PreTrainedTokenizerFast(tokenizer_object=tokenizer)."
        )
    config = getattr(model, "config", None)
    if target is not None and config is not None and not getattr(config, "is_encoder_decoder", False):
        raise VocabExtenderError(
            "target= makes labels for an encoder-decoder model, and a decoder-only or encoder-only model cannot use "
            "them. Join the two columns into one text, or build the labels in preprocess=."
        )

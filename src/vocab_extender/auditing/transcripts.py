"""Transcripts that take more tokens than a speech model can write for one clip."""

from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow.compute as pc

from .._utils.messages import message
from ..data.batches import Batch
from ..data.corpus import Corpus
from ..results import Finding, Report
from ..tokenizer.view import TokenizerView
from ..tokenizer.whisper import is_whisper

TOO_LONG = "too_long_for_decoder"
WHISPER_LIMIT = 448
WHISPER_SPECIAL_TOKENS = 5  # Start, language, task, no timestamps, and end.
_LIMITS = "max_target_positions", "max_text_positions", "max_position_embeddings"


def decoder_limit(view: TokenizerView, model: Any) -> int | None:
    """The most tokens that a label may have, if this is for speech."""
    if model is None:
        return WHISPER_LIMIT if is_whisper(view) else None
    config = model.config
    takes_audio = getattr(model, "main_input_name", "") in ("input_features", "input_values")
    limits = (getattr(config, name, None) for name in _LIMITS)
    return next(filter(None, limits), None) if takes_audio and config.is_encoder_decoder else None


def count_too_long(corpus: Corpus, view: TokenizerView, limit: int) -> int:
    num_special = WHISPER_SPECIAL_TOKENS if is_whisper(view) else 1
    return sum(corpus.collect(partial(_too_long_in, view, limit - num_special)))


def with_too_long(report: Report, count: int, limit: int) -> Report:
    text = message(
        "Transcripts over the decoder's limit of {limit:,} tokens: {count:,}. The model can neither train on them nor "
        "write them. Shorter clips help. Extending with compress= makes transcripts shorter.",
        limit=limit,
        count=count,
    )
    findings = (Finding(TOO_LONG, text), *report.findings) if count else report.findings
    return replace(report, findings=findings, estimates={**report.estimates, TOO_LONG: count})


def _too_long_in(view: TokenizerView, limit: int, batch: Batch) -> int:
    examples = set()
    for cells in batch.columns.values():
        is_long = pc.greater_equal(pc.binary_length(cells.texts), limit).to_numpy(zero_copy_only=False)  # In bytes.
        encodings = view.encode(view.encoder, cells.texts.filter(is_long).to_pylist(), ids_only=True)
        examples |= {row for row, ids in zip(cells.examples[is_long], encodings, strict=True) if len(ids) > limit}
    return len(examples)

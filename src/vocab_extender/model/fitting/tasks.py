"""What each kind of model was pretrained to do with plain text, as inputs and labels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..._utils.messages import message
from ...errors import VocabExtenderError
from ...options import AnyModel
from ...tokenizer.view import TokenizerView
from .text import NONE, Text

HIDDEN_SHARE = 0.25  # Of a text's tokens. More than pretraining's 0.15, since only the hidden ones teach anything.


def is_causal(model: AnyModel) -> bool:
    has_head = model.get_output_embeddings() is not None
    return has_head and model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)


class TaskBatch(NamedTuple):
    """`asked` marks the outputs that are scored. Each has some `labels`, whose `weights` say how much they count."""

    inputs: dict[str, torch.Tensor]
    asked: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


@dataclass
class Task:
    """`kind` is "causal", "masked" or "spans". The others are ids: those around a text, and that for hidden text."""

    kind: str
    before: list[int]
    after: list[int]
    marker: int
    decoder_start: list[int]

    @classmethod
    def of(cls, model: AnyModel, view: TokenizerView) -> "Task":
        tokenizer, backend, config = view.wrapper, view.backend, model.config
        around = (
            backend.post_processor.process(view.encoder.encode("a", add_special_tokens=False))
            if backend.post_processor
            else None
        )
        ids, added = (around.ids, around.special_tokens_mask) if around else ([], [])
        middle = added.index(0) if 0 in added else len(added)
        before, after = ids[:middle], [index for index, is_added in zip(ids, added, strict=True) if is_added][middle:]
        marker = backend.token_to_id("<extra_id_0>") or tokenizer.mask_token_id
        if model.get_output_embeddings() is not None:
            if getattr(config, "is_encoder_decoder", False):
                start = getattr(config, "decoder_start_token_id", None)
                if marker is not None and start is not None:
                    return cls("spans", before, after, marker, [start, marker])
            elif is_causal(model):
                known = (*before, tokenizer.eos_token_id, tokenizer.bos_token_id, 0)
                return cls("causal", before, [], next(index for index in known if index is not None), [])
            elif marker is not None:
                return cls("masked", before, after, marker, [])
        text = (
            f"A {type(model).__name__} does not predict text, so there is nothing to fit rows to. "
            "Pass init='mean'. Or load it with its language modelling head, extend and save it, and load that for "
            "your task."
        )
        raise VocabExtenderError(message(text))

    def batch(self, text: Text, places: np.ndarray, weights: np.ndarray, generator: np.random.Generator) -> TaskBatch:
        ids, real = text.ids[places], places > 0
        if self.kind == "causal":
            labels, shares = text.followers(places[real])
            inputs, asked = np.insert(ids[:, :-1], 0, self.marker, axis=1), real
            shares = shares * np.repeat(weights, real.sum(axis=1))[:, None]
            return TaskBatch({"input_ids": torch.from_numpy(inputs.clip(0))}, asked, labels, shares)
        lengths, steps = real.sum(axis=1, keepdims=True), np.arange(ids.shape[1])
        sizes = np.ceil(HIDDEN_SHARE * lengths)
        if self.kind == "masked":
            hidden = (generator.random(ids.shape) + ~real).argsort(axis=1).argsort(axis=1) < sizes
            sources = [row[:length] for row, (length,) in zip(np.where(hidden, self.marker, ids), lengths, strict=True)]
            more, asked = {}, np.pad(hidden, ((0, 0), (len(self.before), len(self.after))))
        else:
            firsts = np.floor(generator.random(lengths.shape) * (lengths - sizes + 1))
            hidden = (firsts <= steps) & (steps < firsts + sizes)
            kept = (real & ~hidden) | (steps == firsts)
            sources = [row[mask] for row, mask in zip(np.where(hidden, self.marker, ids), kept, strict=True)]
            targets = padded([[*self.decoder_start, *row[mask]] for row, mask in zip(ids, hidden, strict=True)])
            more, asked = {"decoder_input_ids": torch.from_numpy(targets[:, :-1].clip(0))}, targets[:, 1:] != NONE
            asked[:, 0] = False
        source_ids = torch.from_numpy(padded([[*self.before, *source, *self.after] for source in sources]))
        fed = {"input_ids": source_ids.clamp(min=0), "attention_mask": (source_ids != NONE).long(), **more}
        return TaskBatch(fed, asked, ids[hidden][:, None], np.repeat(weights, hidden.sum(axis=1))[:, None])


def padded(rows: list[list[int]]) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([row + [NONE] * (width - len(row)) for row in rows], np.int64)

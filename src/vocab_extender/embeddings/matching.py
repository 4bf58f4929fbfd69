"""Whether a model belongs to a tokenizer, and which of the tokenizer's new tokens it has rows for."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..config import AnyModel
from ..errors import VocabExtenderError, warn
from ..record import Round, digest_of, read_model_record, tokens_of
from .layers import input_height, input_layer, plain_layers

PADDING = 64  # Published matrices with spare rows are padded to a multiple of this.
FEW = 4  # Some published tokenizers have a token or two that their model has no row for.


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """What a model needs to know of its tokenizer, which had `old_size` ids before the last of `rounds` was planned."""

    rounds: Sequence[Round]
    old_size: int
    added_ids: frozenset[int] = frozenset()
    end_id: int | None = None
    late_ids: frozenset[int] = frozenset()
    """The added tokens that the tokenizer was not loaded with."""
    multiple: int | None = None

    @property
    def size(self) -> int:
        return max([self.old_size, *(token.id + 1 for token in tokens_of(self.rounds))])


def check_match(model: AnyModel, vocabulary: Vocabulary, *, final: bool) -> None:
    """Refuse the model of another tokenizer. Until `final`, a plan may add a round."""
    tokens, height, size = tokens_of(vocabulary.rounds), input_height(model), vocabulary.size
    done, digest = read_model_record(model.config)
    if (final or done <= len(tokens)) and digest != digest_of(tokens[:done]):
        raise VocabExtenderError(
            f"The model has rows for {done:,} new tokens, and with this tokenizer and data those ids would mean other "
            "tokens. Load the tokenizer that was saved with the model."
        )
    to_come = {token.id for token in tokens[done:]}
    if set(range(height, size)) - to_come - vocabulary.added_ids and size - height - len(to_come) > FEW:
        raise VocabExtenderError(
            f"The model does not match its tokenizer: it has {height:,} rows for {size - len(to_come):,} tokens. Load "
            "both from the same place."
        )
    if height - size - max(done - len(tokens), 0) > max(1024, height // 25):
        raise VocabExtenderError(
            f"The model does not match its tokenizer: it has {height:,} rows for only {size:,} tokens, and new "
            "tokens would overwrite trained rows. Load both from the same place."
        )


def count_with_rows(model: AnyModel, vocabulary: Vocabulary) -> int:
    """How many of the recorded tokens have rows. Size alone cannot tell, since T5 has 28 spare ones."""
    rounds, old_size = vocabulary.rounds, vocabulary.old_size
    tokens, height = tokens_of(rounds), input_height(model)
    done, _ = read_model_record(model.config)
    # Stock PEFT resizes a base model and merges trained rows into it, and leaves no record of that.
    count = sum(token.id < height for token in tokens)
    resized = height == old_size or any(r.tokens[-1].id + 1 == height < old_size for r in rounds if r.tokens)
    if count > done and resized and height % PADDING and _look_trained(model, tokens[done].id):
        warn(
            f"The model was already resized for {count - done:,} of the tokenizer's new tokens. Those rows may be "
            "trained, so they are kept as they are."
        )
        return count
    return done


def _look_trained(model: AnyModel, start: int) -> bool:
    """Whether the rows from `start` on differ from the old rows' mean, where a stock resize leaves them."""
    weight = plain_layers(input_layer(model))[0].weight.detach()
    if weight.is_meta or type(weight) is not torch.Tensor or len(weight) <= start:
        return True
    distance = (weight[start:].float() - weight[:start].mean(dim=0, dtype=torch.float32)).norm(dim=1).max()
    return bool(distance > 0.02 * weight[:start][-1000:].float().norm(dim=1).mean())

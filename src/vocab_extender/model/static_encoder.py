"""A static sentence encoder, which is a bare tokenizer and one matrix, in the form of a transformers pair."""

from typing import Any

from tokenizers import Tokenizer
from torch import nn
from transformers import PretrainedConfig, PreTrainedTokenizerFast

from .._utils.compat import share_backend


class StaticModel(nn.Module):
    """Shares the matrix and the tokenizer of the user's `StaticEmbedding`. That saves both, so it needs no record."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module, self.config = module, PretrainedConfig()

    def get_input_embeddings(self) -> nn.Module:
        return self.module.embedding

    def get_output_embeddings(self) -> None:
        return None

    def can_generate(self) -> bool:
        return False

    def wrapped_tokenizer(self) -> PreTrainedTokenizerFast:
        wrapper = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(self.module.tokenizer.model))
        share_backend(wrapper, self.module.tokenizer)
        return wrapper


def is_static(module: object) -> bool:
    has_bag = isinstance(getattr(module, "embedding", None), nn.EmbeddingBag)
    return has_bag and isinstance(getattr(module, "tokenizer", None), Tokenizer)

"""The ids that the post-processor and the chat template put around the text."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
from datasets import Dataset

from ..data.cells import is_chat, role_of
from ..data.corpus import Corpus
from ..tokenizer.view import TokenizerView
from .counts import Counts, sum_counts

RENDERED_EXAMPLES = 1000  # A template is slow, and puts the same few tokens around every example.


def id_counts(view: TokenizerView, corpus: Corpus, counts: Counts) -> np.ndarray:
    """How often the model is fed each id. `counts` is from a scan that counted ids."""
    return sum_counts(counts.uses, _framing_uses(view, corpus, counts.num_examples))


def _framing_uses(view: TokenizerView, corpus: Corpus, num_examples: int) -> np.ndarray:
    """How often each id is put around the text. For a chat template, that is scaled up from the first examples."""
    data = corpus.split.dataset
    if isinstance(data, Dataset):
        data = data.select_columns(corpus.columns or data.column_names).with_format(None)
    source = data if isinstance(data, Dataset | list | tuple) else corpus.split.head
    examples = list(islice(source, min(RENDERED_EXAMPLES, num_examples)))
    rendered, contents = [], []
    if getattr(view.wrapper, "chat_template", None):
        for chat in chain.from_iterable(map(_chats_in, examples)):
            with suppress(Exception):  # A template raises what it likes on roles that it does not expect.
                rendered.append(view.wrapper.apply_chat_template(chat, tokenize=False))
                contents += [message["content"] for message in chat if isinstance(message.get("content"), str)]
    if rendered:
        more = sum_counts(_uses(view, rendered), -_uses(view, contents)).clip(min=0)
        return np.ceil(more * num_examples / len(examples)).astype(np.int64)
    around = view.encode_with_special_tokens("") if view.wrapper is not None and not view.has_python else []
    return np.bincount(np.array(around, np.int64)) * num_examples


def _chats_in(example: object) -> Iterator[list[dict[str, Any]]]:
    """A `prompt` is the start of each of the example's other chats."""
    cells = example.items() if isinstance(example, Mapping) else ()
    chats = {name: list(map(_message, value)) for name, value in cells if is_chat(value)}
    prompt = chats.pop("prompt", [])
    yield from filter(None, (prompt + chat for chat in chats.values() or [[]]))


def _message(item: Mapping[str, Any]) -> dict[str, Any]:
    filled = {key: value for key, value in item.items() if value is not None}
    return {"content": item.get("value", "")} | filled | {"role": role_of(item)}


def _uses(view: TokenizerView, texts: list[str]) -> np.ndarray:
    ids = chain.from_iterable(encoding.ids for encoding in view.encode(view.encoder, texts, ids_only=True))
    return np.bincount(np.fromiter(ids, np.int64))

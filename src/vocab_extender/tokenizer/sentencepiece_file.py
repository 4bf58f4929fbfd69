"""SentencePiece's model file, which llama.cpp and others read in place of tokenizer.json."""

import json
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from .._compat import state_of
from .character_map import SYMBOLS, in_symbols, map_in, symbols_in, with_rules
from .components import steps_of

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def brought_up_to_date(
    content: bytes, backend: Tokenizer, new_ids: Container[int], *, is_trimmed: bool
) -> bytes | None:
    """The file with a piece for each id past its last one, or None if it is not this tokenizer's."""
    if (model := _parsed(content)) is None:
        return None
    white_space = _added_white_space(backend)
    texts = {f"▁{in_symbols(text)}": text for text in white_space}
    for piece in model.pieces if texts else ():
        piece.piece = texts.get(piece.piece, piece.piece)
    if is_trimmed:
        # A piece that was trimmed and then added again now has its place at the end.
        kept = [p for p in model.pieces if (index := backend.token_to_id(p.piece)) is not None and index not in new_ids]
        copied = type(model)(pieces=kept)
        del model.pieces[:]
        model.pieces.extend(copied.pieces)
    if not model.pieces or (last := backend.token_to_id(model.pieces[-1].piece)) is None:
        return None
    middle = len(model.pieces) // 2
    if backend.token_to_id(model.pieces[middle].piece) != middle + last + 1 - len(model.pieces):
        return None  # XLM-R's ids are one higher than the file's, but all by the same.
    vocab, added = json.loads(state_of(backend.model))["vocab"], backend.get_added_tokens_decoder()
    score = np.float32(min(piece.score for piece in model.pieces))
    for index in range(last + 1, backend.get_vocab_size()):
        if index in added:
            model.pieces.add(piece=added[index].content, type=USER_DEFINED if index in new_ids else CONTROL)
        elif isinstance(vocab, list):
            model.pieces.add(piece=vocab[index][0], score=vocab[index][1])
        else:  # In BPE, a piece's score is its rank.
            score = min(score - np.float32(1), np.nextafter(score, np.float32("-inf")))
            model.pieces.add(piece=backend.id_to_token(index), score=float(score))
    if symbols_in(steps_of(backend.decoder)):
        _keep_white_space(model, backend, white_space)
    model.trainer_spec.vocab_size = len(model.pieces)
    return model.SerializeToString()


def _added_white_space(backend: Tokenizer) -> list[str]:
    """The added tokens that keep white space beside the character map."""
    added = backend.get_added_tokens_decoder().values() if symbols_in(steps_of(backend.decoder)) else ()
    return [token.content for token in added if set(token.content) <= SYMBOLS.keys()]


def _keep_white_space(model: Any, backend: Tokenizer, added: list[str]) -> None:
    """SentencePiece has no added tokens, but its map takes the longest match as they do. Each becomes a word there."""
    rules = {text: f" {in_symbols(text)} " for text in added}
    charsmap = map_in(steps_of(backend.normalizer)) or model.normalizer_spec.precompiled_charsmap
    model.normalizer_spec.precompiled_charsmap = with_rules(charsmap, rules)
    for piece in model.pieces:
        if piece.piece in rules:
            piece.piece, piece.type = f"▁{in_symbols(piece.piece)}", NORMAL


def from_merges(backend: Tokenizer) -> bytes:
    """A file for a BPE vocabulary with byte fallback that came without one."""
    model, spec = _protobuf().ModelProto(), json.loads(state_of(backend.model))
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(spec["merges"])))}
    added = backend.get_added_tokens_decoder()
    for token, index in sorted(backend.get_vocab().items(), key=lambda item: item[1]):
        is_byte = len(token) == 6 and token.startswith("<0x")
        kind = UNKNOWN if token == spec["unk_token"] else CONTROL if index in added else BYTE if is_byte else NORMAL
        model.pieces.add(piece=token, score=-ranks.get(token, len(spec["merges"])), type=kind)
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    return model.SerializeToString()


def with_characters(content: bytes, vocab: Iterable[str]) -> bytes:
    """The file with a piece for each character in `vocab`, and without the use of longer pieces that `vocab` lacks."""
    model, known = _parsed(content), set(vocab)
    floor = min(piece.score for piece in model.pieces)
    for piece in model.pieces:
        if piece.type == NORMAL and len(piece.piece) > 1 and piece.piece not in known:
            piece.type = UNUSED
    for character in sorted({token for token in known if len(token) == 1} - {piece.piece for piece in model.pieces}):
        model.pieces.add(piece=character, score=floor - 10)  # That is the score of an unknown character.
    return model.SerializeToString()


def with_pieces(content: bytes, tokens: Sequence[str]) -> bytes:
    """The file of a vocabulary of characters, with a piece for each of the `tokens` past its last one."""
    model = _parsed(content)
    floor = min(piece.score for piece in model.pieces)
    for token in tokens[len(model.pieces) :]:
        model.pieces.add(piece=token, score=floor, type=NORMAL if len(token) == 1 else USER_DEFINED)
    return model.SerializeToString()


def _parsed(content: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        model = _protobuf().ModelProto.FromString(content)
    except DecodeError:  # Llama 3's tokenizer.model is of another kind.
        return None
    return model if model.pieces else None


def _protobuf() -> Any:
    from transformers.convert_slow_tokenizer import import_protobuf  # An audit need not wait for transformers.

    return import_protobuf()

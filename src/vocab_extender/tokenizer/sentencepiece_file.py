"""SentencePiece's model file, which llama.cpp and others read in place of tokenizer.json."""

import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from .._utils.compat import state_of
from .character_map import SYMBOLS, charsmap_of, sentencepiece_proto, symbols_in, to_symbols, with_rules
from .components import steps_of
from .record import tokens_of

if TYPE_CHECKING:
    from .view import TokenizerView

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def updated_model_file(content: bytes, view: "TokenizerView") -> bytes | None:
    """The file with a piece for each of today's tokens, or None if it is not this tokenizer's."""
    if (model := _parsed(content)) is None:
        return None
    backend, new_ids = view.backend, {token.id for token in tokens_of(view.rounds)}
    vocab, added = json.loads(state_of(backend.model))["vocab"], backend.get_added_tokens_decoder()
    reused = {text: t.id for entry in view.rounds for t, text in zip(entry.tokens, entry.replaced, strict=False)}
    changed = {reused[piece.piece]: piece for piece in model.pieces if piece.piece in reused}
    for index, piece in changed.items():
        piece.piece = backend.id_to_token(index)
    white_space = _added_white_space(backend)
    if white_space:  # Undo the spelling that `_keep_white_space` gave these pieces in an earlier save.
        texts = {f"▁{to_symbols(text)}": text for text in white_space}
        for piece in model.pieces:
            piece.piece = texts.get(piece.piece, piece.piece)
    if view.trim:
        # A piece that was trimmed and then added again now has its place at the end.
        gone = {None, *new_ids} - set(reused.values())
        copied = type(model)(pieces=[piece for piece in model.pieces if backend.token_to_id(piece.piece) not in gone])
        del model.pieces[:]
        model.pieces.extend(copied.pieces)
    if not model.pieces or (last := backend.token_to_id(model.pieces[-1].piece)) is None:
        return None
    offset = last + 1 - len(model.pieces)  # XLM-R's ids are one higher than the file's.
    middle = len(model.pieces) // 2
    if backend.token_to_id(model.pieces[middle].piece) != middle + offset:
        return None
    score = np.float32(min(piece.score for piece in model.pieces))
    for index in *(index for index in reused.values() if index in changed), *range(last + 1, view.size):
        piece = model.pieces[index - offset] if index in changed else model.pieces.add()
        piece.piece, piece.type = backend.id_to_token(index), NORMAL
        if index in added:
            piece.type = USER_DEFINED if index in new_ids else CONTROL
        elif isinstance(vocab, list):
            piece.score = vocab[index][1]
        else:  # In BPE, a piece's score is its rank.
            score = min(score - np.float32(1), np.nextafter(score, np.float32("-inf")))
            piece.score = float(score)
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
    rules = {text: f" {to_symbols(text)} " for text in added}
    charsmap = charsmap_of(steps_of(backend.normalizer)) or model.normalizer_spec.precompiled_charsmap
    model.normalizer_spec.precompiled_charsmap = with_rules(charsmap, rules)
    for piece in model.pieces:
        if piece.piece in rules:
            piece.piece, piece.type = f"▁{to_symbols(piece.piece)}", NORMAL


def from_merges(backend: Tokenizer) -> bytes:
    """A file for a BPE vocabulary with byte fallback that came without one."""
    model, spec = sentencepiece_proto().ModelProto(), json.loads(state_of(backend.model))
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(spec["merges"])))}
    added = backend.get_added_tokens_decoder()
    for token, index in sorted(backend.get_vocab().items(), key=lambda item: item[1]):
        if token == spec["unk_token"]:
            kind = UNKNOWN
        elif index in added:
            kind = CONTROL
        else:
            kind = BYTE if len(token) == 6 and token.startswith("<0x") else NORMAL
        model.pieces.add(piece=token, score=-ranks.get(token, len(spec["merges"])), type=kind)
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    return model.SerializeToString()


def with_characters(content: bytes, vocab: Iterable[str], new: Iterable[str]) -> bytes | None:
    """The file with the characters of `vocab` and the `new` words. Pieces that `vocab` lacks are marked unused."""
    if (model := _parsed(content)) is None:
        return None
    known = set(vocab)
    floor = min(piece.score for piece in model.pieces)
    for piece in model.pieces:
        if piece.type == NORMAL and len(piece.piece) > 1 and piece.piece not in known:
            piece.type = UNUSED
    for character in sorted({token for token in known if len(token) == 1} - {piece.piece for piece in model.pieces}):
        model.pieces.add(piece=character, score=floor - 10)  # That is the score of an unknown character.
    words = dict.fromkeys(filter(_is_word, new))
    for piece in (piece for piece in model.pieces if piece.piece in words):
        piece.type = USER_DEFINED
        del words[piece.piece]
    for word in words:
        model.pieces.add(piece=word, type=USER_DEFINED)
    return model.SerializeToString()


def with_pieces(content: bytes, old: Mapping[str, int], new: Mapping[str, int]) -> bytes | None:
    """The file with a piece for each token of `new` past its last one."""
    if (model := _parsed(content)) is None or (last := old.get(model.pieces[-1].piece)) is None:
        return None
    floor = min(piece.score for piece in model.pieces)
    for token in sorted((token for token in new if new[token] > last), key=new.__getitem__):
        if len(token) == 1:
            kind = NORMAL
        elif _is_word(token):
            kind = USER_DEFINED
        else:
            kind = CONTROL  # It reserves an added token's id.
        model.pieces.add(piece=token, score=floor - 10, type=kind)
    return model.SerializeToString()


def _is_word(token: str) -> bool:
    return len(token) > 1 and token.startswith("▁")


def _parsed(content: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        model = sentencepiece_proto().ModelProto.FromString(content)
    except DecodeError:  # Llama 3's tokenizer.model is of another kind.
        return None
    return model if model.pieces else None

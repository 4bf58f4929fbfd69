"""The tokenizers without a `tokenizers` backend that can be extended: Marian's, and vocabularies of characters."""

import hashlib
from typing import Any

from ..errors import VocabExtenderError
from ..options import TokenOptions, changes_clean_text
from .sentencepiece_file import with_characters, with_pieces


def is_marian(wrapper: Any) -> bool:
    return hasattr(wrapper, "spm_source")


def check_extendable(wrapper: Any, options: TokenOptions) -> None:
    name = type(wrapper).__name__
    if name.startswith("MistralCommon"):
        raise VocabExtenderError(
            "Mistral's own backend cannot take new tokens. Load the tokenizer with "
            "AutoTokenizer.from_pretrained(name, mistral_format=False)."
        )
    is_ctc = hasattr(wrapper, "replace_word_delimiter_char") and hasattr(wrapper, "vocab")
    if not (is_ctc or _spells_with_sentencepiece(wrapper)) and (not is_marian(wrapper) or wrapper.separate_vocabs):
        raise VocabExtenderError(
            f"This {name} has no `tokenizers` backend, so it can be audited but not extended. Load one that has a "
            "tokenizer.json. Marian with one shared vocabulary and vocabularies of characters need none."
        )
    has_words = any(len(text) != 1 for text in options["tokens"])
    if has_words or options["byte_fallback"] or changes_clean_text(options | {"tokens": ()}):
        raise VocabExtenderError(
            f"A {name} takes only single characters as new tokens. Leave out compress, special_tokens, keep_marks, "
            "keep_whitespace, byte_fallback and any longer tokens."
        )


def _spells_with_sentencepiece(wrapper: Any) -> bool:
    """As SpeechT5 does: its ids are those of a SentencePiece model of characters."""
    if (model := vars(wrapper).get("sp_model")) is None:
        return False
    pieces = [model.id_to_piece(index) for index in range(len(model))]
    are_characters = all(len(piece) == 1 or piece.startswith("<") for piece in pieces)
    return are_characters and wrapper.convert_tokens_to_ids(pieces) == list(range(len(pieces)))


def pieces_of(wrapper: Any, text: str) -> tuple[list[str], list[int]]:
    """A text's tokens and ids. Marian's are those of the side whose language it is, which knows it better."""
    if not is_marian(wrapper):
        tokens, ids = wrapper.tokenize(text), wrapper.encode(text, add_special_tokens=False, verbose=False)
        return tokens if len(tokens) == len(ids) else wrapper.convert_ids_to_tokens(ids), ids
    sides = []
    for model, vocab in (
        (wrapper.spm_source, wrapper.encoder),
        (wrapper.spm_target, vars(wrapper).get("target_encoder", wrapper.encoder)),
    ):
        side = _copy(wrapper, current_spm=model, current_encoder=vocab)
        tokens = side.tokenize(text)
        unknown = sum(len(token) for token in tokens if model.piece_to_id(token) == model.unk_id())
        sides.append((unknown, len(tokens), tokens, side.convert_tokens_to_ids(tokens)))
    return min(sides, key=lambda side: side[:2])[2:]


def extended_copy(wrapper: Any, ids: dict[str, int]) -> Any:
    """The tokenizer with this vocabulary. The copy shares all else."""
    if "sp_model" in vars(wrapper):
        file = _kept(with_pieces(wrapper.sp_model.serialized_model_proto(), sorted(ids, key=ids.__getitem__)))
        model = type(wrapper.sp_model)(model_file=file, **wrapper.sp_model_kwargs)
        return _copy(wrapper, sp_model=model, vocab_file=file, total_vocab_size=len(ids))
    changes: dict[str, Any] = {"encoder": ids, "decoder": {index: token for token, index in ids.items()}}
    if not is_marian(wrapper):
        changes["vocab"] = wrapper.vocab | {wrapper.target_lang: ids} if wrapper.target_lang else ids
        return _copy(wrapper, **changes)
    sides = wrapper.spm_source, wrapper.spm_target
    files = [_kept(with_characters(model.serialized_model_proto(), ids)) for model in sides]
    source, target = (type(wrapper.spm_source)(model_file=file, **wrapper.sp_model_kwargs) for file in files)
    changes |= {"spm_files": files, "spm_source": source, "spm_target": target}
    return _copy(wrapper, **changes, current_spm=source, current_encoder=ids)


def _kept(content: bytes) -> str:
    """These tokenizers copy and pickle their models by their paths, so the files must outlive this process."""
    from huggingface_hub import cached_assets_path

    file = cached_assets_path("vocab-extender") / f"{hashlib.sha256(content).hexdigest()[:16]}.spm"
    if not file.exists() or file.read_bytes() != content:
        file.write_bytes(content)
    return str(file)


def _copy(wrapper: Any, **changes: Any) -> Any:
    copy = object.__new__(type(wrapper))
    vars(copy).update(vars(wrapper) | changes)
    if "encoder" in changes and "total_vocab_size" in vars(copy):
        copy.total_vocab_size = len(copy.get_vocab())
    return copy

"""The tokens that must stay, whatever the size."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

import regex

from ..tokenizer.family import BYTE_TOKEN, Editor
from ..tokenizer.record import tokens_of
from ..tokenizer.view import PROBE, TokenizerView

_TEMPLATE_STRINGS = regex.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""", regex.DOTALL)
_TEMPLATE_CODE = regex.compile(r"\{[{%#].*?[}%#]\}", regex.DOTALL)
_ROLES = "system", "user", "assistant", "tool"
_ANSWERS = "yes", "no"  # A `CrossEncoder` that loads a plain causal model looks these up.
RESERVED_IDS = 5  # Classes take the first ids for granted, and RoBERTa counts its positions from that of padding.


def always_needed(view: TokenizerView, editor: Editor, keep: Iterable[str]) -> set[int]:
    """The ids that stay even if the data never uses them: markers, characters, our tokens, and those of `keep`."""
    ids, family = editor.old, view.family
    has_specials_first = (view.wrapper.pad_token_id or 0) < RESERVED_IDS
    first = range(min(RESERVED_IDS, view.size)) if has_specials_first else ()
    ours = chain.from_iterable((token.id, *token.pieces) for token in tokens_of(view.rounds))
    answers = _ANSWERS if view.model_writes else ()
    named = [ids[token] for token in (family.unk_token, *keep, *answers, *editor.required_tokens()) if token in ids]
    texts = [*chain.from_iterable((text, f"a {text}") for text in keep if text not in ids or text.isalpha()), PROBE]
    encoded = (encoding.ids for encoding in view.encode(view.encoder, texts + _template_texts(view), ids_only=True))
    around = view.encode_with_special_tokens("a", "a")
    return {*first, *view.added_ids.values(), *ours, *named, *around, *chain(*encoded), *_alphabet(view, editor)}


def _alphabet(view: TokenizerView, editor: Editor) -> Iterable[int]:
    """Each character and byte, and each longer piece with a character that has no piece in that place."""
    family, longest = view.family, 4 if view.byte_level else 1
    ids, prefix, suffix = editor.old, family.prefix, family.suffix
    inner = {token[-1] for token in ids if len(token) == len(prefix) + 1 and token.startswith(prefix)}
    for token, index in ids.items():
        text = token.removeprefix(prefix).removesuffix(suffix) or token
        if len(text) <= 1 or (len(text) <= longest and len(view.readable(text)) == 1) or BYTE_TOKEN.fullmatch(token):
            yield index
            continue
        first_piece = prefix + text[0] if token.startswith(prefix) else text[0]
        if family.matches_whole_pieces and (first_piece not in ids or not inner.issuperset(text[1:])):
            yield index


def _template_texts(view: TokenizerView) -> list[str]:
    """What a chat template can write: its text, its strings, and whole chats, since tokens form across those."""
    templates = getattr(view.wrapper, "chat_template", None) or {}
    texts = []
    for template in templates.values() if isinstance(templates, dict) else [templates]:
        strings = ["".join(match) for match in _TEMPLATE_STRINGS.findall(template)]
        texts += [*_ROLES, *_TEMPLATE_CODE.split(template), *(text.replace("\\n", "\n") for text in strings)]
        for roles in _ROLES[:3], _ROLES[1:3] * 2, _ROLES[1:]:
            with suppress(Exception):  # A template raises what it likes on roles that it does not expect.
                chat = [{"role": role, "content": "a"} for role in roles]
                settings = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
                texts.append(view.wrapper.apply_chat_template(chat, **settings))
    return texts

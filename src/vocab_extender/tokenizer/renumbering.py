"""A tokenizer with its tokens in another order, or with only some of them."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._utils.compat import state_of
from .._utils.undo import Undo
from .components import ADDED_FLAGS, PARTS

if TYPE_CHECKING:
    from .view import TokenizerView


def renumbered_json(view: "TokenizerView", old_ids: Sequence[int]) -> str:
    """The tokenizer.json of a tokenizer or of a preview. Added tokens that sat above the vocabulary stay there."""
    backend, new_ids = view.backend, {old: new for new, old in enumerate(old_ids)}
    inside = [token for index in old_ids if (token := view.family.original.id_to_token(index)) is not None]
    parts = {name: getattr(view, name) for name in PARTS} | {"post_processor": backend.post_processor}
    spec: dict[str, Any] = {name: part and json.loads(state_of(part)) for name, part in parts.items()}
    ids: dict[str, Any] = {t.content: view.family.original.token_to_id(t.content) for t in view.extra} | view.added_ids
    added = {new_ids[ids[token.content]]: token for token in view.added if ids[token.content] in new_ids}
    spec["added_tokens"] = [{"id": i, **{flag: getattr(added[i], flag) for flag in ADDED_FLAGS}} for i in sorted(added)]
    spec["model"] = json.loads(state_of(view.family.restricted(inside)))
    _renumber_post_processor(spec["post_processor"] or {}, new_ids)
    result = type(backend).from_str(json.dumps(spec))
    if backend.truncation:
        result.enable_truncation(**backend.truncation)
    if padding := backend.padding:
        result.enable_padding(**padding | {"pad_id": new_ids[padding["pad_id"]]})
    return result.to_str()


def _renumber_post_processor(step: dict[str, Any], new_ids: Mapping[int, int]) -> None:
    for inner in step.get("processors", ()):
        _renumber_post_processor(inner, new_ids)
    for token in step.get("special_tokens", {}).values():
        token["ids"] = [new_ids[index] for index in token["ids"] if index in new_ids]
        token["tokens"] = token["tokens"][: len(token["ids"])]  # Before it was added, Whisper's language was left out.
    for name in step.keys() & {"cls", "sep"}:
        step[name][1] = new_ids[step[name][1]]


def renumber_wrapper(wrapper: Any, old_ids: Sequence[int], undo: Undo) -> None:
    """The ids that a transformers class keeps beside its backend, such as mBART's of its languages."""
    new_ids, backend = {old: new for new, old in enumerate(old_ids)}, wrapper.backend_tokenizer
    undo.remember(wrapper)
    for name, value in list(vars(wrapper).items()):
        if name.endswith(("_to_id", "_to_ids")) and isinstance(value, dict):
            vars(wrapper)[name] = {token: new_ids.get(index, index) for token, index in value.items()}
        elif name.endswith(("id_to_lang_code", "ids_to_tokens")) and isinstance(value, dict):
            vars(wrapper)[name] = {new_ids.get(index, index): token for index, token in value.items()}
        elif name in ("prefix_tokens", "suffix_tokens") and isinstance(value, list):
            vars(wrapper)[name] = [new_ids[index] for index in value]
        elif name.startswith("cur_lang_code") and type(value) is int:
            vars(wrapper)[name] = new_ids[value]
    if "added_tokens_decoder" in wrapper.init_kwargs:
        wrapper.init_kwargs["added_tokens_decoder"] = backend.get_added_tokens_decoder()

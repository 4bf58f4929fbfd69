"""The characters and words that must get no token."""

from collections.abc import Sequence

from ..tokenizer.view import TokenizerView


class Exclusions:
    """`text in exclusions` says whether a token for `text` would hold one of them."""

    def __init__(self, view: TokenizerView, excluded: Sequence[str]) -> None:
        normalize = view.normalizer.normalize_str if view.normalizer else str
        # Where `é` is only a spelling of the known `e`, it must not rule out every token with an `e`.
        changed = (text for text in excluded if len(text) > 1 or any(map(view.family.find_loss, view.words(text))))
        self._texts = {*excluded, *(normalize(text).strip(f" {view.space_marker}") for text in changed)} - {""}

    def __bool__(self) -> bool:
        return bool(self._texts)

    def __contains__(self, text: str) -> bool:
        return any(excluded in text for excluded in self._texts)

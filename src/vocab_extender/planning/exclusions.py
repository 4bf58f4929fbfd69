"""The characters and words that must get no token."""

from collections.abc import Sequence

from ..tokenizer.view import TokenizerView


class Exclusions:
    """`text in exclusions` says whether a token for `text` would hold one of them."""

    def __init__(self, view: TokenizerView, excluded: Sequence[str]) -> None:
        normalized = (view.readable("".join(words)).strip(" ") for words in view.pre_tokens(excluded))
        self._texts = {*excluded, *normalized} - {""}

    def __bool__(self) -> bool:
        return bool(self._texts)

    def __contains__(self, text: str) -> bool:
        return any(excluded in text for excluded in self._texts)

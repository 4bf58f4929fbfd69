"""Unigram: the best-scoring path through a word, with one UNK for each run of unknown characters."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import Unigram

from .family import Editor, Family, Loss

UNK_PENALTY = 10.0  # `tokenizers` scores an unknown character this far below the worst piece.
NUDGE = 1e-3  # Enough to beat the same text in more pieces, too little to change any other choice.


class UnigramFamily(Family):
    unk_token: str
    fuses_unk = True

    def __init__(self, model: Unigram) -> None:
        super().__init__(model)
        # These two settings have no getters. They stand before and after the long list of pieces.
        self._state: bytes = model.__getstate__()
        self.byte_fallback = b'"byte_fallback":true' in self._state[-40:]
        match = re.search(rb'"unk_id":(\d+)', self._state[:60])
        self.unk_id = int(match[1]) if match else None
        if self.unk_id is None or getattr(model, "alpha", None):  # tokenizers 0.22 cannot sample.
            pieces = [(piece, score) for piece, score in self.spec()["vocab"]]
            if self.unk_id is None:
                self.unk_id = len(pieces)
                pieces.append(("<no unk_id>", 0.0))
            self.model = Unigram(pieces, self.unk_id, self.byte_fallback)
        self.unk_token = self.model.id_to_token(self.unk_id) or ""

    def find_loss(self, word: str) -> Loss | None:
        positions: list[int] = []
        unk_tokens = start = 0
        for token in self.model.tokenize(word):
            if token.id != self.unk_id:
                continue
            # Offsets count bytes. The UNK token's own spelling is no loss, but is fused with one.
            start = token.offsets[0] if word.isascii() else len(word.encode()[: token.offsets[0]].decode())
            found = len(positions)
            for run in token.value.split(self.unk_token):
                positions.extend(range(start, start + len(run)))
                start += len(run) + len(self.unk_token)
            unk_tokens += len(positions) > found
        return Loss("unknown", unk_tokens, positions) if positions else None

    def always_loses(self, symbol: str) -> bool:
        if self.byte_fallback:
            return False
        return symbol not in self._all_pieces if symbol.isascii() else not self._non_ascii[ord(symbol)]

    def edit(self, added: Mapping[str, int]) -> "UnigramEditor":
        return UnigramEditor(self, added)

    @cached_property
    def _all_pieces(self) -> str:
        return "".join(Tokenizer(self.original).get_vocab())

    @cached_property
    def _non_ascii(self) -> np.ndarray:
        # JSON's own syntax is ASCII, so the rest of the state is the pieces' text. This is the quick way.
        text = self._state.translate(None, bytes(range(128))).decode()
        table = np.zeros(0x110000, bool)
        table[np.frombuffer(text.encode("utf-32-le"), np.uint32)] = True
        return table


class UnigramEditor(Editor):
    def __init__(self, family: UnigramFamily, added: Mapping[str, int]) -> None:
        spec = family.spec()
        self.unk_id = spec["unk_id"]
        self.pieces: list[tuple[str, float]] = [(piece, score) for piece, score in spec["vocab"]]
        super().__init__(family, {piece: index for index, (piece, _) in enumerate(self.pieces)}, added)
        self.floor = min(score for _, score in self.pieces)
        self.alphabet = set("".join(piece for piece, _ in self.pieces if piece not in added))
        self.scores = dict(self.pieces)
        for token, index in sorted(added.items(), key=lambda item: item[1]):
            if index >= len(self.pieces):
                self.pieces.append((token, self._losing_score(token)))

    def add(self, token: str, count: int, parts: Sequence[str] = ()) -> None:
        if token not in self:
            # A character inside an old piece must not tempt a path that UNK did not tempt.
            harmless = len(token) == 1 and token not in self.alphabet
            self.scores[token] = self.floor if harmless else self._losing_score(token)
        super().add(token, count, parts)

    def add_word(self, parts: Sequence[str], count: int, *, eager: bool) -> None:
        token = self.join(parts)
        if token not in self:
            path = sum(self.scores.get(part, self.floor) for part in parts)
            self.add(token, count, parts)
            self.scores[token] = (max(path / 2, self.floor) if eager else path) + NUDGE * (len(parts) - 1)

    def split(self, word: str, *, initial: bool = True) -> list[str]:
        best: list[tuple[float, list[str]]] = [(0.0, [])]
        for end in range(1, len(word) + 1):
            score, start = max(
                (best[start][0] + self.scores.get(word[start:end], self.floor - UNK_PENALTY), -start)
                for start in range(end)
                if start == end - 1 or word[start:end] in self.scores
            )
            best.append((score, [*best[-start][1], word[-start:end]]))
        return best[-1][1]

    def spares_clean_text(self, parts: Sequence[str]) -> bool:
        return not self.family.byte_fallback and not self.alphabet.issuperset(self.join(parts))

    def build(self) -> Unigram:
        pieces = self.pieces + [(token, self.scores[token]) for token in self.new]
        return Unigram(pieces, self.unk_id, self.family.byte_fallback)

    def _losing_score(self, token: str) -> float:
        return (self.floor - UNK_PENALTY) * len(token)

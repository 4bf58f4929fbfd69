"""Unigram: the best-scoring path through a word, with one UNK for each run of unknown characters."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from zlib import crc32

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import Unigram

from .._utils.compat import non_ascii_text, state_of, unigram_settings
from .family import Editor, Family, Loss, VocabularyEdit

UNK_PENALTY = 10.0  # `tokenizers` scores an unknown character this far below the worst piece.
SCORE_STEP = 2.0**-40  # Sums of its multiples are exact, so that a tie stays a tie.
SCORE_BONUS = 0.25  # Enough to beat the same text in more pieces, too little to change a clear choice.


class UnigramFamily(Family):
    unk_token: str
    fuses_unk = True
    trainer_limits_alphabet = False

    def __init__(self, vocabulary: Unigram) -> None:
        super().__init__(vocabulary)
        self._state = state_of(vocabulary)
        self.unk_id, self.byte_fallback = unigram_settings(self._state)
        if self.unk_id is None or getattr(vocabulary, "alpha", None):  # tokenizers 0.22 cannot sample.
            pieces = [(piece, score) for piece, score in self.spec["vocab"]]
            if self.unk_id is None:
                self.unk_id = len(pieces)
                pieces.append(("<no unk_id>", 0.0))
            self.vocabulary = Unigram(pieces, self.unk_id, self.byte_fallback)
        self.unk_token = self.vocabulary.id_to_token(self.unk_id) or ""

    def find_loss(self, word: str) -> Loss | None:
        positions: list[int] = []
        unk_tokens = 0
        data, bytes_before, characters_before = word.encode(), 0, 0
        for token in self.vocabulary.tokenize(word):
            if token.id != self.unk_id:
                continue
            # Offsets count bytes. The UNK token's own spelling is no loss, but is fused with one.
            start = characters_before = characters_before + len(data[bytes_before : token.offsets[0]].decode())
            bytes_before = token.offsets[0]
            found = len(positions)
            for run in token.value.split(self.unk_token):
                positions.extend(range(start, start + len(run)))
                start += len(run) + len(self.unk_token)
            if len(positions) > found:
                unk_tokens += 1
        return Loss("unknown", unk_tokens, positions) if positions else None

    def always_loses(self, symbol: str, added: Collection[str]) -> bool:
        if self.byte_fallback:
            return False
        if not symbol.isascii():
            return not self._non_ascii[ord(symbol)]
        return self._all_pieces.count(symbol) == sum(token.count(symbol) for token in added if self.has(token))

    def editor(self, added: Mapping[str, int]) -> "UnigramEditor":
        return UnigramEditor(self, added)

    def restricted(self, tokens: Sequence[str]) -> Unigram:
        scores = dict(self.spec["vocab"])
        pieces = [(token, scores[token]) for token in tokens if token in scores]
        unk_id = None if self.spec["unk_id"] is None else [token for token, _ in pieces].index(self.unk_token)
        return Unigram(pieces, unk_id, self.byte_fallback)

    def extended(self, added: Mapping[str, int], edit: VocabularyEdit) -> Unigram:
        pieces = [(piece, score) for piece, score in self.spec["vocab"]]
        if edit.pipeline:  # It then loads through the generic class, which lets `tokenizers` read the scores.
            pieces = [(piece, _round_trip_safe(score)) for piece, score in pieces]
        above = [token for token in sorted(added, key=added.__getitem__) if added[token] >= len(pieces)]
        new = [*((token, self.penalty_score(token)) for token in above), *zip(edit.tokens, edit.scores, strict=True)]
        pieces += [(piece, _round_trip_safe(score)) for piece, score in new]
        return Unigram(pieces, self.spec["unk_id"], self.byte_fallback or edit.byte_fallback)

    def penalty_score(self, token: str) -> float:
        return (self.floor - UNK_PENALTY) * len(token)

    @cached_property
    def floor(self) -> float:
        return min(score for _, score in self.spec["vocab"])

    def _own_ids(self) -> dict[str, int]:
        return {piece: index for index, (piece, _) in enumerate(self.spec["vocab"])}

    @cached_property
    def _all_pieces(self) -> str:
        return "".join(Tokenizer(self.original).get_vocab())

    @cached_property
    def _non_ascii(self) -> np.ndarray:
        table = np.zeros(0x110000, bool)
        table[np.frombuffer(non_ascii_text(self._state).encode("utf-32-le"), np.uint32)] = True
        return table


class UnigramEditor(Editor):
    family: UnigramFamily
    chooses_best_split = True

    def __init__(self, family: UnigramFamily, added: Mapping[str, int]) -> None:
        super().__init__(family, added)
        self.floor = family.floor
        self.scores: dict[str, float] = dict(family.spec["vocab"])
        self.alphabet = set("".join(self.scores.keys() - added.keys()))

    def edit(self) -> VocabularyEdit:
        return replace(super().edit(), scores=tuple(self.scores[token] for token in self.new))

    def trial_vocabulary(self, characters: set[str], kept: set[int] | None) -> tuple[Unigram, list[int]]:
        if kept is None or self.family.byte_fallback:
            old = [token for token in self.old if characters.issuperset(token) or token.startswith("<0x")]
        else:
            old = [token for token, index in self.old.items() if index in kept or token in characters]
        old = [token for token in old if token in self.scores and token != self.family.unk_token]
        pieces = [(self.family.unk_token, self.floor), *((token, self.scores[token]) for token in (*old, *self.new))]
        ids = [
            self.family.unk_id or 0,
            *map(self.old.__getitem__, old),
            *range(self.first_id, self.first_id + len(self.new)),
        ]
        return Unigram(pieces, 0, self.family.byte_fallback), ids

    def add(self, token: str, count: int, parts: Sequence[str] = ()) -> None:
        if token not in self:
            # A character that an old piece holds must score no better than UNK did, or old splits could change.
            harmless = len(token) == 1 and token not in self.alphabet
            self.scores[token] = self.floor if harmless else self.family.penalty_score(token)
        super().add(token, count, parts)

    def add_user_defined(self, token: str) -> None:
        """Add a piece that no other split beats, as SentencePiece scores a symbol of the user's."""
        self.add(token, 0)
        self.scores[token] = 0.0

    def required_tokens(self) -> list[str]:
        return [min(self.scores, key=self.scores.__getitem__)]  # An unknown character is scored by the worst piece.

    def commonness(self, tokens: Sequence[str]) -> list[float]:
        return [self.scores.get(token, self.floor) for token in tokens]

    def add_like(self, token: str, old: str, count: int) -> None:
        self.add(token, count)
        self.scores[token] = self.scores.get(old, self.floor)

    def add_word(self, parts: Sequence[str], count: int, *, eager: bool) -> None:
        token = self.join(parts)
        if token not in self:
            path = sum(self.scores.get(part, self.floor) for part in parts)
            self.add(token, count, parts)
            # `ab c` must not tie with `a bc`, or rounding would choose, and SentencePiece rounds in its own way.
            tie_breaker = 1 + crc32(token.encode()) / 2**32 / 2
            score = max(path / 2, self.floor) if eager else path
            self.scores[token] = score + SCORE_BONUS * (len(parts) - 1) * tie_breaker

    def split(self, word: str, *, initial: bool = True) -> list[str]:
        # Viterbi: the best score and split of each prefix. Starts are negated, so that the longest piece wins a tie.
        best: list[tuple[float, list[str]]] = [(0.0, [])]
        for end in range(1, len(word) + 1):
            score, start = max(
                (best[start][0] + self.scores.get(word[start:end], self.floor - UNK_PENALTY), -start)
                for start in range(end)
                if start == end - 1 or word[start:end] in self.scores
            )
            best.append((score, [*best[-start][1], word[-start:end]]))
        return best[-1][1]

    def is_safe_to_join(self, parts: Sequence[str]) -> bool:
        return not self.family.byte_fallback and not self.alphabet.issuperset(self.join(parts))


def _round_trip_safe(score: float) -> float:
    """The score or one just below it, which `tokenizers` reads from a file as it was written.

    It divides the digits by a power of ten, and that moves a quarter of all scores by one bit. `-------` would then be
    split in another way after loading.
    """
    whole, _, fraction = repr(score).partition(".")
    if not fraction.isdigit() or float(int(whole + fraction)) / 10.0 ** len(fraction) == score:
        return score
    return _round_trip_safe((round(score / SCORE_STEP) - 1) * SCORE_STEP)

"""What `exclude` means for this tokenizer, and for one whose earlier extension excluded words."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from .._utils.characters import marks_of
from .._utils.exclusions import WORDS, Exclusions, to_record
from .._utils.messages import message
from ..errors import VocabExtenderError
from ..options import Options
from ..tokenizer.view import TokenizerView
from .learning_sample import LearningSample

_NOT_STORED = "An earlier extension excluded some text, and the tokenizer does not store which."
ONLY_CHARACTERS = message(
    f"{_NOT_STORED} So no token of more than one character was learned. Pass exclude= again for those."
)


def lacks_excluded_words(view: TokenizerView, options: Options) -> bool:
    """Whether an earlier extension excluded words and this call names none. A learned token could be one of them."""
    return WORDS in view.excluded and not options["exclude"]


def check_can_compress(view: TokenizerView, options: Options) -> None:
    """Refuse `compress=` if it could learn a word that an earlier extension excluded."""
    if options["compress"] and lacks_excluded_words(view, options):
        raise VocabExtenderError(message(f"{_NOT_STORED} So compress= could make tokens of it. Pass exclude= again."))


def exclusions_to_record(options: Options, old: TokenizerView, new: TokenizerView) -> tuple[str, ...]:
    """What the record says of the exclusions, once `old` has become `new`. It names only the characters still lost."""
    characters = [text for text in options["exclude"] if len(text) == 1]
    places = new.pre_tokens(f"{character} {character * 2}" for character in characters)
    lost = {c for c, words in zip(characters, places, strict=True) if any(map(new.family.find_loss, words))}
    return to_record(lost, old.excluded if lost.issuperset(options["exclude"]) else [*old.excluded, WORDS])


def spellings_of(excluded: Iterable[str], view: TokenizerView) -> tuple[str, ...]:
    """The texts, as they are written and as the normalizer leaves them."""
    texts = set(excluded)
    # Where `é` is only a spelling of the known `e`, it must not rule out every token with an `e`.
    for text in [text for text in texts if len(text) > 1 or any(map(view.family.find_loss, view.words(text)))]:
        bare = view.normalize(text).strip(f" {view.space_marker}")
        if len(bare) > 1 or len(text) == 1 or not marks_of(text):  # Nor must a syllable rule out its consonant.
            texts.add(bare)
        if marks_of(text):  # As it is spelt once marks are kept.
            texts.add(unicodedata.normalize("NFC", text.lower() if view.normalize("A").endswith("a") else text))
    return tuple(sorted(texts - {""}))


def unexcluded_counts(
    lost: Mapping[str, int], view: TokenizerView, sample: Callable[[], LearningSample], excluded: Exclusions
) -> dict[str, int]:
    """Each lost character's count outside excluded words, and at least 1. Equal counts would give such a word away."""
    if not (in_words := excluded.in_words.intersection(lost)):
        return dict(lost)
    uses = Counter(excluded.blanked(view.normalize(excluded.blanked("\n".join(sample().texts)))))
    return {**lost, **{c: max(min(round(uses[c] / sample().share), lost[c]), 1) for c in in_words}}

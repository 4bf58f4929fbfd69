"""The text that a model puts before each example by itself, which the data does not show."""

from collections.abc import Iterator, Sequence
from itertools import chain

from ..corpus.batches import Batch
from ..corpus.cells import cut_short
from ..corpus.corpus import Corpus
from ..errors import VocabExtenderError
from ..options import AnyModel
from ..tokenizer.view import TokenizerView

LONGEST_FIRST_WORD = 40


def prompt_texts(view: TokenizerView, model: AnyModel, prompts: Sequence[str], corpora: Sequence[Corpus]) -> list[str]:
    """`prompts` and the config's, such as T5's `summarize: `. Also each with the words that it can join."""
    tasks = (getattr(model.config, "task_specific_params", None) or {}).values()
    found = {*prompts, getattr(model.config, "prefix", None), *(t.get("prefix") for t in tasks if isinstance(t, dict))}
    texts = sorted(text for text in found if text and isinstance(text, str))
    # A byte-level vocabulary spells a word after a space with other tokens than at the start of a text.
    joining = [text for text in texts if view.byte_level or not text[-1].isspace()]
    if joining and any(isinstance(corpus.split.dataset, Iterator) for corpus in corpora):
        raise VocabExtenderError("The model's prompts need a second pass over the text. Pass list(dataset).")
    words = set(chain(*(part for corpus in corpora for part in corpus.collect(_first_words)))) if joining else ()
    return [*texts, *(text + word for text in joining for word in sorted(words))]


def _first_words(batch: Batch) -> set[str]:
    starts = (cut_short(cells.texts, LONGEST_FIRST_WORD).to_pylist() for cells in batch.columns.values())
    return {start.partition(" ")[0] for start in chain(*starts)}

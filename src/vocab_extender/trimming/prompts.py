"""The text that a model puts before each example by itself, which the data does not show."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby

import pyarrow.compute as pc

from ..data.batches import Batch
from ..data.cells import cut_short
from ..data.corpus import Corpus
from ..errors import VocabExtenderError
from ..model.outer_check import inputs_of
from ..options import AnyModel
from ..tokenizer.view import TokenizerView

LONGEST_WORD = 40
STAND_IN = "xzx"


def prompt_texts(view: TokenizerView, model: AnyModel, prompts: Sequence[str], corpora: Sequence[Corpus]) -> list[str]:
    """`prompts` and the config's, such as T5's `summarize: `. Also each with the words that it can join."""
    tasks = (getattr(model.config, "task_specific_params", None) or {}).values()
    found = {*prompts, getattr(model.config, "prefix", None), *(t.get("prefix") for t in tasks if isinstance(t, dict))}
    texts = sorted(text for text in found if text and isinstance(text, str))
    # A byte-level vocabulary spells a word after a space with other tokens than at the start of a text.
    joining = [text for text in texts if view.byte_level or not text[-1].isspace()]
    words = _collected(corpora, _first_words) if joining else []
    return [*texts, *(text + word for text in joining for word in words)]


def ending_texts(endings: Sequence[str], corpora: Sequence[Corpus]) -> list[str]:
    """Each of `endings` after the words that it can join, as a line break joins a question mark."""
    words = _collected(corpora, _last_words) if endings else []
    return [word + ending for ending in endings for word in words]


def framing_ids(whole: object, model: AnyModel, view: TokenizerView, texts: Sequence[str]) -> set[int]:
    """The ids that the user's object feeds for `texts`, with those of its own, such as a query's padding."""
    batches = (inputs.get("input_ids") for inputs in inputs_of(whole, model, view, texts).values())
    return {index for batch in batches if batch is not None for index in batch.flatten().tolist()}


def template_around(whole: object, model: AnyModel, view: TokenizerView) -> tuple[list[str], list[str]]:
    """What a reranker's chat template writes just before each text, and just after. A marker joins nothing."""
    if not getattr(view.wrapper, "chat_template", None):
        return [], []
    before, after = set(), set()
    for inputs in inputs_of(whole, model, view, [STAND_IN]).values():
        ids = inputs["input_ids"].flatten().tolist() if "input_ids" in inputs else []
        for is_marker, run in groupby(ids, set(view.added_ids.values()).__contains__):
            parts = [""] if is_marker else view.wrapper.decode(list(run)).split(STAND_IN)
            before |= {part[-LONGEST_WORD:] for part in parts[:-1] if part}
            after |= {part[:LONGEST_WORD] for part in parts[1:] if part}
    return sorted(before), sorted(after)


def _collected(corpora: Sequence[Corpus], words_of: Callable[[Batch], set[str]]) -> list[str]:
    if any(isinstance(corpus.split.dataset, Iterator) for corpus in corpora):
        raise VocabExtenderError("The model's prompts need a second pass over the text. Pass list(dataset).")
    return sorted(set(chain(*(part for corpus in corpora for part in corpus.collect(words_of)))))


def _last_words(batch: Batch) -> set[str]:
    ends = (pc.utf8_slice_codeunits(cells.texts, -LONGEST_WORD).to_pylist() for cells in batch.columns.values())
    return {end[max(end.rfind(" "), 0) :] for end in chain(*ends)}


def _first_words(batch: Batch) -> set[str]:
    starts = (cut_short(cells.texts, LONGEST_WORD).to_pylist() for cells in batch.columns.values())
    return {start.partition(" ")[0] for start in chain(*starts)}

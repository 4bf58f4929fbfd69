"""Whether each runtime gives the ids that `AutoTokenizer` gives."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from ..errors import VocabExtenderError
from ..tokenizer.view import TokenizerView
from .causes import explain, mismatched_tokens, other_marks
from .comparing import LAST_TOKENS, Difference, Runtime, compare, last_tokens, near, texts_with
from .folder import Folder
from .llama_cpp import OtherVocabulary
from .result import CheckResult
from .runtimes import NotRun, runtimes_of

MARKED = ["São", "Müller", "café", "à", "être", "façade", "Škoda", "Århus", "أَحمد", "हिंदी", "ที่"]
"""Words with common marks, some of which the train text will have lacked."""
SHOWN_IDS = 6


def id_findings(folder: Folder, data: Callable[[], Iterable[str]]) -> Iterator[CheckResult]:
    """`data` gives the user's texts, anew for each runtime."""
    view = folder.view
    own_texts = texts_with(view, last_tokens(view))
    for runtime in runtimes_of(folder):
        if isinstance(runtime, NotRun):
            yield CheckResult("FAILED" if runtime.is_fault else "skipped", runtime.name, runtime.reason)
            continue
        mismatched_texts = texts_with(view, mismatched_tokens(view, runtime)[-LAST_TOKENS:])
        try:
            if runtime.file.endswith(".gguf") and (refusal := _refusal(runtime)):
                yield CheckResult("skipped", runtime.name, refusal)
                continue
            yield from _findings(view, runtime, chain(data(), own_texts, mismatched_texts))
        except OtherVocabulary as error:
            yield CheckResult("FAILED", runtime.name, str(error))


def _refusal(runtime: Runtime) -> str:
    """A GGUF file may be an adapter, an image encoder, or too new for the program."""
    try:
        runtime.encode(["a"])
    except VocabExtenderError as error:
        return str(error)
    return ""


def _findings(view: TokenizerView, runtime: Runtime, texts: Iterable[str]) -> Iterator[CheckResult]:
    result = compare(view, runtime, texts)
    if result.differences:
        text = f"Other ids, first {_shown(view, result.differences[0])}"
        yield CheckResult("FAILED", runtime.name, text, *explain(view, runtime, result.differences))
        return
    text = "The same ids, but for the note below." if result.harmless else "The same ids."
    yield CheckResult("ok", runtime.name, text)
    for kind, difference in result.harmless.items():
        text = f"As with stock tokenizers, it differs in {kind}, first {_shown(view, difference)}"
        yield CheckResult("note", runtime.name, text)
    # The flags in tokenizer_config.json keep all marks or none. If the data lacks the stripped ones, that is a note.
    if any("normalizer" in entry.pipeline for entry in view.rounds):
        marked = compare(view, runtime, MARKED).differences
        if marked and (found := other_marks(view, runtime, marked)):
            text = f"It would differ on text such as {marked[0].text!r}, which the texts that were tried lack."
            yield CheckResult("note", runtime.name, text, *found)


def _shown(view: TokenizerView, difference: Difference) -> str:
    text, place = difference.text, near(view, difference)
    ours, theirs = (ids[difference.start :][:SHOWN_IDS] for ids in (difference.ours, difference.theirs))
    whole = repr(text if len(text) <= 80 else text[:80] + "…")
    return f"in {whole}{'' if text.startswith(place) else f', at {place!r}'}: {theirs} in place of {ours}."

"""Changes to the normalizer, the pre-tokenizer and the decoder, for text that never reaches the vocabulary whole."""

from collections.abc import Sequence

from .._utils.exclusions import characters_in
from ..errors import VocabExtenderError
from ..options import TokenOptions
from ..tokenizer.components import Pipeline, as_json
from ..tokenizer.view import TokenizerView
from .marks import keeping_marks
from .phrases import keeping_phrases
from .whitespace import keeping_whitespace


def pipeline_for(
    view: TokenizerView, options: TokenOptions, marks: Sequence[str], seen: str, tokens: Sequence[str]
) -> Pipeline:
    """The steps that keep `marks`, white space and the phrases among `tokens`. `seen` has the text's characters."""
    if view.has_python and (marks or options["keep_whitespace"] or options["byte_fallback"]):
        raise VocabExtenderError(
            "keep_marks, keep_whitespace and byte_fallback cannot change a Python component. Leave them out, and make "
            "your component keep that text itself."
        )
    pipeline = keeping_marks(view.steps, marks, seen)
    if options["keep_whitespace"]:
        pipeline = keeping_whitespace(view, pipeline, [*options["exclude"], *characters_in(view.excluded)])
    return keeping_phrases(view, pipeline, tokens)


def changed_parts(view: TokenizerView, pipeline: Pipeline) -> tuple[tuple[str, str], ...]:
    """The parts of `pipeline` that differ from the tokenizer's, in the form of `VocabularyEdit.pipeline`."""
    return tuple((name, as_json(name, steps)) for name, steps in pipeline.items() if steps != view.steps[name])

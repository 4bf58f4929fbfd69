"""The one path behind every way in: validate, audit, plan, prepare, commit, publish."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from .auditing.build_report import report_of, subject_of
from .auditing.counts import Counts
from .auditing.scan import scan
from .config import PLAN_OPTIONS, AnyModel, AnyTokenizer, Options, TextData
from .corpus.columns import columns_to_learn_from
from .corpus.corpus import Corpus
from .corpus.split import Split, splits_of, train_split
from .errors import VocabExtenderError
from .planning.learning_sample import sample_texts
from .planning.plan import Plan
from .planning.planner import leaving_free, make_plan, scan_again, still_to_do
from .ranks import Ranks
from .record import Round, read_model_record, read_rounds, tokens_of
from .report.results import Extension, Report
from .tokenizer.components import as_json
from .tokenizer.edit import TokenizerEdit
from .tokenizer.python_tokenizers import check_extendable
from .tokenizer.view import TokenizerView
from .undo import Undo, all_or_nothing

if TYPE_CHECKING:
    from .embeddings.edit import ModelEdit
    from .embeddings.matching import Vocabulary
    from .embeddings.rows import Rows

FIRST_EXAMPLES = 1000

Change = Callable[[Undo], None]

logger = logging.getLogger("vocab_extender")
logger.setLevel(logger.level or logging.INFO)


class Earlier(NamedTuple):
    """A finished job, and the other splits of its dataset."""

    extension: Extension
    options: Options
    rounds: tuple[Round, ...]
    other_splits: list[TextData]


EARLIER: WeakKeyDictionary[object, Earlier] = WeakKeyDictionary()
"""Each living tokenizer's last job that read text, for a callback that follows it."""


@dataclass
class Job:
    """One extension. A way in that has more to do, such as the callback, adds to the steps and never to their order.

    Only `commit` changes what the user holds, and any exception from then on takes its changes back.
    """

    dataset: "TextData | None"
    tokenizer: AnyTokenizer
    model: "AnyModel | None"
    options: Options
    given_plan: Plan | None = None
    logs: bool = True
    extends: bool = True

    def __post_init__(self) -> None:
        self.view, self.ranks = TokenizerView(self.tokenizer), Ranks()
        if self.model is not None:
            from .embeddings.layers import text_model  # It imports torch, which only a model needs.

            self.model = text_model(self.model)

    def propose(self) -> Plan:
        corpus = self.validate()
        counts = self.audit(corpus)
        self.texts = None if corpus is None else lambda: sample_texts(corpus, counts)[0]
        subject = subject_of(self.view, corpus and corpus.split.dataset)
        return replace(self.plan(corpus, counts), subject=subject)

    def run(self) -> Extension:
        with all_or_nothing() as undo, self.ranks.together():
            self.applied_plan = plan = self.propose()
            replaced = {name: as_json(name, getattr(self.view, f"{name}_steps")) for name, _ in plan.edit.pipeline}
            rounds = (*self.view.rounds, *[Round(plan.new_tokens, plan.compressed, replaced)] * bool(plan.edit))
            tokenizer = TokenizerEdit(self.view, self.view.extended(plan.edit), rounds)
            extension, changes = self.prepare(plan, tokenizer.checked(getattr(self.model, "config", None)))
            self.commit(changes, undo)
            self.publish(extension)
        return extension

    def validate(self) -> Corpus | None:
        """Refuse what can be refused without a scan, and open the text."""
        if self.given_plan is not None:
            if clashes := [name for name in PLAN_OPTIONS if getattr(self.options, name) != getattr(Options(), name)]:
                raise VocabExtenderError(
                    f"A plan has its tokens chosen already, so {clashes[0]} would do nothing. Leave it out, or make a "
                    "new plan with it."
                )
            self.given_plan = plan = still_to_do(self.given_plan, self.view)
            self.options = replace(self.options, **{name: getattr(plan.options, name) for name in PLAN_OPTIONS})
        if self.view.is_mirror and self.extends:
            check_extendable(self.view.wrapper, self.options)
        if self.view.wrapper is None and (self.model is not None or self.options.compress):
            raise VocabExtenderError(
                f"A bare {type(self.view.tokenizer).__name__} has nowhere to keep the record that "
                f"{'compress=' if self.model is None else 'a model'} needs. Wrap it for transformers first:\n"
                "    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tokenizer.to_str()))\n"
                "Python components cannot be copied: set stock ones in their place for that line, and then put yours "
                "on tokenizer.backend_tokenizer."
            )
        if self.model is None:
            if self.options.init == "fitted":
                raise VocabExtenderError("init='fitted' fits a model's rows, and there is no model. Pass one.")
            return self.open_corpus()
        from .embeddings.edit import check_can_grow
        from .embeddings.matching import check_match

        vocabulary = self.vocabulary(self.view.rounds)
        check_match(self.model, vocabulary, final=False)
        if self.options.init == "fitted":
            from .fitting.tasks import Task

            Task.of(self.model, self.view)
        corpus = self.open_corpus()
        try:
            check_can_grow(self.model, vocabulary, vocabulary.size + 1)
        except VocabExtenderError:
            # Such a model is fine while nothing is added, as when it was extended and saved before it was sharded.
            if self._surely_grows(self.model, corpus):
                raise
        return corpus

    def open_corpus(self) -> Corpus | None:
        if self.dataset is not None:
            split = Split(train_split(self.dataset), self.options.max_rows)
            return Corpus(split, columns_to_learn_from(split, self.options.columns))
        if self.options.compress and self.given_plan is None:
            raise VocabExtenderError("compress= learns from text, and the dataset is None. Pass one.")
        return None

    def audit(self, corpus: Corpus | None) -> Counts:
        return scan(corpus, self.view, self.options, self.ranks)

    def plan(self, corpus: Corpus | None, counts: Counts) -> Plan:
        plan = self.given_plan or make_plan(corpus, self.view, counts, self.options, self.ranks)
        if self.model is not None:
            from .embeddings.configs import named_ids

            plan = leaving_free(plan, named_ids(self.model))
        if self.given_plan is None or corpus is None:
            return plan
        before, after = self.reports(corpus, counts, self.view.extended(plan.edit))
        return replace(plan, before=before, after=after)

    def reports(self, corpus: Corpus, counts: Counts, new: TokenizerView) -> tuple[Report, Report]:
        """The corpus before and after the change that `new` previews."""
        before = report_of(counts, self.view)
        if new is self.view:
            return before, before
        return before, report_of(scan_again(corpus, new, counts, self.options, self.ranks), new)

    def prepare(self, plan: Plan, tokenizer: TokenizerEdit) -> tuple[Extension, list[Change]]:
        """Do all the work that can fail, on the side. Returns the result, and the changes that make it true."""
        before, after = (replace(report, subject=plan.subject) for report in (plan.before, plan.after))
        extension = Extension(
            plan.new_tokens,
            plan.skipped,
            before,
            after,
            tokenizer.new.fingerprint,
            compression_curve=plan.compression_curve,
            subject=plan.subject,
        )
        if self.model is None:
            return extension, [tokenizer.commit]
        from .embeddings.edit import ModelEdit

        self.model_edit = model = ModelEdit(self.model, self.vocabulary(tokenizer.rounds))
        self.rows, start = self._fitted(model, tokenizer.new) if model.new_ids else (None, "")
        if self.rows is not None:
            model.start_from(self.rows)
        extension = replace(extension, num_new_parameters=model.num_new_parameters, start=start)
        return extension, [tokenizer.commit, model.commit]

    def commit(self, changes: list[Change], undo: Undo) -> None:
        for change in changes:
            change(undo)
        self.ranks.gather(None)  # Nothing is published until every rank has come this far.

    def publish(self, extension: Extension) -> None:
        """Say what was done. What cannot be written here is a warning, since the work itself is whole."""
        if self.logs and os.environ.get("RANK", "0") == "0" and (extension.new_tokens or extension.before.num_rows):
            if not logger.hasHandlers():
                logger.addHandler(logging.StreamHandler())
            logger.info("%s", extension)
        wrapper = self.view.wrapper
        if wrapper is not None and extension.before.num_rows and (extension.new_tokens or wrapper not in EARLIER):
            others = [split for name, split in (splits_of(self.dataset) or {}).items() if name != "train"]
            EARLIER[wrapper] = Earlier(extension, self.options, read_rounds(wrapper.init_kwargs), others)

    def vocabulary(self, rounds: Sequence[Round]) -> "Vocabulary":
        from .embeddings.matching import Vocabulary

        end_id = getattr(self.view.wrapper, "eos_token_id", None)
        added, loaded = self.view.added_ids, repr(self.view.wrapper.init_kwargs)
        late = frozenset(index for text, index in added.items() if text not in loaded)
        return Vocabulary(
            rounds, self.view.size, frozenset(added.values()), end_id, late, self.options.pad_to_multiple_of
        )

    def _fitted(self, edit: "ModelEdit", view: TokenizerView) -> "tuple[Rows | None, str]":
        """One rank fits for all, since two GPUs need not round alike."""
        from .fitting.start import fitted_rows

        return self.ranks.gather(None if self.ranks.rank else fitted_rows(edit, view, self.texts, self.options.init))[0]  # type: ignore[return-value]

    def _surely_grows(self, model: AnyModel, corpus: Corpus | None) -> bool:
        """Judged by the first examples, so that a model that cannot grow is refused without a long scan."""
        if read_model_record(model.config)[0] > len(tokens_of(self.view.rounds)):
            return False  # It may have rows for just what will be added.
        if self.given_plan is not None:
            return bool(self.given_plan.new_tokens)
        if self.options.compress and not self.view.rounds:
            return True
        options = replace(self.options, compress=0, num_proc=None, segmenter=None)
        limit = min(options.max_rows or FIRST_EXAMPLES, FIRST_EXAMPLES)
        first = corpus and Corpus(Split(corpus.split.dataset, limit), corpus.columns)
        return bool(make_plan(first, self.view, scan(first, self.view, options, Ranks()), options, Ranks()).new_tokens)

"""A Trainer's datasets: those that it holds, and those that `evaluate` and `predict` are given later."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from datasets import Dataset
from transformers import Trainer

from .._utils.compat import fingerprint_of, trl_kinds, wrap_method
from .._utils.undo import Undo
from ..data.split import splits_of, train_split
from ..errors import VocabExtenderError
from ..model.layers import text_model
from ..model.static_encoder import StaticModel
from ..options import AnyTokenizer, resolve_options
from ..planning.plan import PlanData
from ..retokenize.datasets import LAZY_EXAMPLES
from ..retokenize.history import History
from ..retokenize.tokenized_set import SharedSettings, TokenizedSet
from ..retokenize.without_text import KnownFacts
from ..tokenizer.record import read_last_text
from ..tokenizer.view import TokenizerView
from .attachment import Attachment
from .sentence_transformers import SentenceSet
from .trl import OrpoSet, RewardSet, SftSet, TrlSet

SET_KINDS: dict[str, Callable[..., TokenizedSet]] = {
    "sft": SftSet,
    "reward-trainer": RewardSet,
    **dict.fromkeys(("orpo", "cpo"), OrpoSet),
    **dict.fromkeys(("dpo", "kto", "grpo", "rloo", "online-dpo", "distillation", "sdft", "sdpo"), TrlSet),
    **dict.fromkeys(
        ("SentenceTransformerTrainer", "CrossEncoderTrainer", "SparseEncoderTrainer", "MultiVectorEncoderTrainer"),
        SentenceSet,
    ),
}
"""The trainers that tokenize by themselves, by TRL's tag or by name, since their libraries may not be installed."""


def set_type_for(trainer: Trainer) -> Callable[..., TokenizedSet]:
    names = [*trl_kinds(trainer), *(kind.__name__ for kind in type(trainer).__mro__)]
    return next((partial(SET_KINDS[name], trainer) for name in names if name in SET_KINDS), TokenizedSet)


def tokenizer_of(trainer: Trainer) -> AnyTokenizer:
    if isinstance(model := text_model(trainer.model), StaticModel):
        return model.wrapped_tokenizer()
    tokenizer: Any = trainer.processing_class
    tokenizer = getattr(trainer.data_collator, "tokenizer", None) if tokenizer is None else tokenizer
    if tokenizer is None:  # sentence-transformers finds none for a model that begins with a `Router`.
        tokenizer = getattr(trainer.model, "tokenizer", None)
    if not hasattr(tokenizer, "save_pretrained"):
        raise VocabExtenderError(
            "The Trainer has no transformers tokenizer to extend. Pass Trainer(processing_class=tokenizer), and wrap "
            "a bare one with PreTrainedTokenizerFast(tokenizer_object=tokenizer)."
        )
    return tokenizer


def own_sets(trainer: Trainer, raw: Any, raw_eval: Any, setting: SharedSettings) -> dict[str, TokenizedSet]:
    """The sets under `train`, `eval` or `eval_<name>`. `raw` and `raw_eval` are the text behind them, if any."""
    kind, held = set_type_for(trainer), trainer.eval_dataset
    if splits_of(trainer.train_dataset) is not None and getattr(kind, "func", None) is not SentenceSet:
        raise VocabExtenderError("train_dataset is a dict of splits. Pass one of them, such as dataset['train'].")
    if raw_eval is not None and (held is None or isinstance(held, Mapping) != isinstance(raw_eval, Mapping)):
        raise VocabExtenderError(
            "VocabExtender(eval_dataset=...) is the text behind the Trainer's eval_dataset, so it must have the "
            "same form: one dataset, or a dict with the same names."
        )
    evals: dict[str, tuple[str, Any, Any]] = {"eval": ("eval_dataset", held, raw_eval)}
    if isinstance(held, Mapping):
        evals = {f"eval_{n}": (f"eval_dataset[{n!r}]", item, (raw_eval or {}).get(n)) for n, item in held.items()}
    sets = {key: entry for key, entry in evals.items() if _has_examples(entry[1])}
    if trainer.train_dataset is not None:
        sets = {"train": ("train_dataset", trainer.train_dataset, None if raw is None else train_split(raw))} | sets
    return {key: kind(*entry, setting) for key, entry in sets.items()}


def replace_sets(
    trainer: Trainer, attachment: Attachment, sets: Mapping[str, TokenizedSet], plan: PlanData, undo: Undo
) -> None:
    """Give the Trainer fresh ids in place of those of `own_sets` that are stale. The tokenizer is extended by now."""
    fresh, attachment.fresh_sets, view = {}, {}, TokenizerView(tokenizer_of(trainer))
    for name, item in sets.items():
        lossy = [example.row for example in plan.before.examples] if item.is_train else []
        dataset = item.renewed(view, lossy)
        if dataset is not item.dataset:
            fresh[name] = dataset
        attachment.fresh_sets |= {fingerprint_of(d): dataset for d in (item.dataset, dataset) if isinstance(d, Dataset)}
    if "train" in fresh:
        undo.set(trainer, "train_dataset", fresh["train"])
    if fresh.keys() - {"train"}:
        held: Any = trainer.eval_dataset
        evals = fresh["eval"] if "eval" in fresh else type(held)({n: fresh.get(f"eval_{n}", held[n]) for n in held})
        undo.set(trainer, "eval_dataset", evals)


def watch_later_sets(trainer: Trainer, attachment: Attachment, undo: Undo) -> None:
    """Renew or refuse stale ids on their way into `evaluate` and `predict`."""
    for method, keyword in ("evaluate", "eval_dataset"), ("predict", "test_dataset"):
        wrap_method(trainer, method, partial(_with_fresh_set, trainer, attachment, keyword), undo, pickles=True)


def _with_fresh_set(
    trainer: Trainer, attachment: Attachment, keyword: str, method: Callable[..., object], *args: Any, **kwargs: Any
) -> object:
    if args:
        args = (_fresh(trainer, attachment, keyword, args[0]), *args[1:])
    elif keyword in kwargs:
        kwargs[keyword] = _fresh(trainer, attachment, keyword, kwargs[keyword])
    return method(*args, **kwargs)


def _fresh(trainer: Trainer, attachment: Attachment, name: str, dataset: Any) -> Any:
    if not attachment.has_changed_ids or not _has_examples(dataset):
        return dataset
    if isinstance(dataset, Mapping):
        return type(dataset)({key: _fresh(trainer, attachment, name, item) for key, item in dataset.items()})  # type: ignore[call-arg]
    key = fingerprint_of(dataset) if isinstance(dataset, Dataset) else None
    if key in attachment.fresh_sets:
        return attachment.fresh_sets[key]
    view, options = TokenizerView(tokenizer_of(trainer)), resolve_options({"max_rows": LAZY_EXAMPLES})
    setting = SharedSettings(History(view), options, attachment.request.preprocess, audit_only=True)
    found = set_type_for(trainer)(name, dataset, None, setting)
    loses_text = read_last_text(view.wrapper.init_kwargs).others_lose
    found.prove(None, KnownFacts(name, loses_text, attachment.train_was_stale))
    fresh = found.renewed(view)
    if key is not None:
        attachment.fresh_sets |= dict.fromkeys((key, fingerprint_of(fresh)), fresh)
    return fresh


def _has_examples(dataset: Any) -> bool:
    """A string names one of the Trainer's own sets, or stands in for none."""
    if dataset is None or isinstance(dataset, str):
        return False
    return not hasattr(dataset, "__len__") or len(dataset) > 0

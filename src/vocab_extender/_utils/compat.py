"""Every private name of another library, but for PEFT's in peft_internals.py.

Each has a test that fails when upstream moves. Those that need a reference model are in trainer/test_preferences.py,
those that need shards in trainer/test_ranks.py, and the rest in test_compat.py.
"""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import cache, partial, wraps
from itertools import chain
from types import FrameType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, BinaryIO

from .undo import Undo

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
    import torch
    from datasets import Dataset, IterableDataset
    from tokenizers import Tokenizer
    from tokenizers.implementations import BaseTokenizer
    from transformers import Trainer, TrainerCallback, TrainingArguments

SAVES_TOKENIZER = "_save_pretrained"
"""The last step of a tokenizer's `save_pretrained`, before any upload."""


def fingerprint_of(dataset: Dataset) -> str:
    return dataset._fingerprint


def set_fingerprint(dataset: Dataset, fingerprint: str, undo: Undo) -> None:
    undo.set(dataset, "_fingerprint", fingerprint)


def stored_rows(dataset: Dataset) -> np.ndarray | None:
    """Each example's row in `dataset.data`, if a shuffle, a filter or a split has left them apart."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype("int64")


def reads_tables(stream: IterableDataset) -> bool:
    """Whether a stream reads files into Arrow tables. Taking those example by example is much slower."""
    return stream._ex_iterable.iter_arrow is not None


def with_line_reader(stream: IterableDataset, lines_of: Callable[[BinaryIO], Iterator[pa.Array]]) -> IterableDataset:
    """A plain stream of text files with another reader, since its own makes Python strings. Others are left alone."""
    import pyarrow as pa
    from datasets.packaged_modules.text.text import Text

    generate: Any = getattr(stream._ex_iterable, "generate_tables_fn", None)
    builder: Any = getattr(generate, "__self__", None)
    plain = {
        "features": None,
        "encoding": "utf-8",
        "encoding_errors": None,
        "keep_linebreaks": False,
        "sample_by": "line",
    }
    if type(builder) is not Text or not plain.items() <= vars(builder.config).items():
        return stream

    def tables(**sources: Any) -> Iterator[tuple[int, pa.Table]]:
        for path in chain.from_iterable(sources.get("files_iterables") or sources["files"]):
            with generate.__globals__["open"](path, "rb") as file:  # Patched to take URLs and archives.
                yield from enumerate(pa.table({"text": lines}) for lines in lines_of(file))

    stream = copy(stream)
    stream._ex_iterable = copy(stream._ex_iterable)
    stream._ex_iterable.generate_tables_fn = tables
    return stream


def backend_of(wrapper: BaseTokenizer) -> Tokenizer:
    return wrapper._tokenizer


def share_backend(wrapper: Any, backend: Tokenizer) -> None:
    """Give the wrapper this very backend. Its constructor would make a copy."""
    wrapper._tokenizer = backend


def lend_backend(wrapper: Any, backend: Tokenizer, undo: Undo) -> None:
    undo.set(wrapper, "_tokenizer", backend)


def uncompiled(model: Any) -> Any:
    return getattr(model, "__dict__", {}).get("_modules", {}).get("_orig_mod", model)


def state_of(part: Any) -> bytes:
    """A `tokenizers` object as its part of tokenizer.json. Most of its settings have no other getter."""
    return part.__getstate__()


def set_state(part: Any, state: bytes) -> None:
    part.__setstate__(state)


def unigram_settings(state: bytes) -> tuple[int | None, bool]:
    """`unk_id` and `byte_fallback`, which stand before and after the long list of pieces, without parsing it."""
    match = re.search(rb'"unk_id":(\d+)', state[:60])
    return int(match[1]) if match else None, b'"byte_fallback":true' in state[-40:]


def non_ascii_text(state: bytes) -> str:
    """The pieces' characters beyond ASCII, without parsing: JSON's own syntax is ASCII, and these are not escaped."""
    return state.translate(None, bytes(range(128))).decode()


def is_sharded(weight: torch.Tensor) -> bool:
    """Whether DeepSpeed's ZeRO-3 or FSDP2 has split it across processes."""
    return hasattr(weight, "ds_id") or hasattr(weight, "placements")


def has_flat_parameters(trainer: Trainer) -> bool:
    """Whether it trains with DeepSpeed or FSDP1, which join many parameters into one."""
    return trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device computes in bfloat16 natively. Others emulate it, slowly."""
    import torch

    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def agree_across_ranks(question: str, answer: str) -> str:
    """The answer of whichever process gives one first. No process waits, so the others need not ask at all."""
    from torch import distributed

    store = distributed.distributed_c10d._get_default_store()
    times_asked = store.add(f"vocab_extender/{question}/rank-{distributed.get_rank()}", 1)
    return store.compare_set(f"vocab_extender/{question}/{times_asked}", "", answer).decode()


def keep_4bit_layout(layer: torch.nn.Module, undo: Undo) -> None:
    """On some CPUs, bitsandbytes repacks a layer for good in its first pass outside training."""
    if getattr(layer, "support_avx512bf16_for_cpu", False):
        undo.set(layer, "support_avx512bf16_for_cpu", False)


def is_offloaded(layer: torch.nn.Module) -> bool:
    return getattr(getattr(layer, "_hf_hook", None), "offload", False)


def unwrapped_path(path: str) -> str:
    """A module's path without the steps that PEFT, torch.compile and activation checkpointing put into it."""
    wrappers = r"original_module|modules_to_save\.[^.]+|token_adapter|base_layer|_orig_mod|_checkpoint_wrapped_module"
    return re.sub(rf"\.({wrappers})(?=\.|$)", "", f".{path}")[1:]


@cache
def pools_at_highest_id(forward: Callable[..., object]) -> bool:
    """Whether it takes a text's highest id for its end, as CLIP does. Short of a run, only its source tells."""
    try:
        return re.search(r"input_ids(\.to\([^()]*\))?\.argmax\(", inspect.getsource(forward)) is not None
    except (OSError, TypeError):
        return False


def replace_data(tensor: torch.Tensor, data: torch.Tensor, undo: Undo) -> None:
    """Give a tensor another shape. Keeping the object keeps ties, hooks and an optimizer's hold on it."""
    import torch

    undo.set(tensor, "grad", None)
    # Autograd remembers the shape while any old graph lives, and forgets it only on a change of type.
    undo.set(tensor, "data", torch.empty(0, dtype=torch.complex64))
    undo.set(tensor, "data", data)


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def calling_trainer(callback: TrainerCallback | None = None) -> Trainer | None:
    """The nearest Trainer on the call stack, or the one that has `callback`. No event passes it to a callback."""
    from transformers import Trainer

    owners = (frame.f_locals.get("self") for frame in _callers())
    trainers = (owner for owner in owners if isinstance(owner, Trainer) and "callback_handler" in vars(owner))
    return next((t for t in trainers if callback is None or callback in t.callback_handler.callbacks), None)


def held_or_given(trainer: Trainer, names: Sequence[str]) -> list[Any]:
    """What a trainer holds under these names. While it is being built, only its constructors' variables may."""
    scopes = [vars(trainer), *(frame.f_locals for frame in _callers() if frame.f_locals.get("self") is trainer)]
    values = [scope[name] for scope in scopes for name in names if scope.get(name) is not None]
    items = (item for value in values for item in (value.values() if isinstance(value, dict) else [value]))
    return list({id(item): item for item in items}.values())


def on_assignment(trainer: Trainer, name: str, edit: Callable[[Any], None], undo: Undo) -> None:
    """Call `edit` on the model that TRL is about to load. No event comes before it is sharded and used."""
    kind = type(trainer)

    def assign(_: Trainer, model: Any) -> None:
        trainer.__class__ = kind
        vars(trainer)[name] = model
        if model is not None:
            edit(model)

    # Only a class can watch an attribute, so this one trainer has a subclass of its own until then.
    watching = property(lambda _: None, assign)
    undo.set(trainer, "__class__", type(kind.__name__, (kind,), {name: watching, "__module__": kind.__module__}))


@dataclass(eq=False)
class Hook:
    """Our `function` on a user's object. A copy of the object keeps it, and a pickle holds only `unpickled`.

    So the pickle loads without this package.
    """

    function: Callable[..., Any]
    unpickled: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.unpickled,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Hook:
        memo[id(self)] = clone = Hook(self.function, self.unpickled)
        clone.function, clone.unpickled = deepcopy((self.function, self.unpickled), memo)
        return clone


def wrap_method(owner: object, name: str, wrapper: Callable[..., Any], undo: Undo, *, pickles: bool = False) -> None:
    """Make `owner.name(...)` call `wrapper(method, ...)`, in a copy of `owner` too, and in a pickle if it `pickles`."""
    undo.remember(owner)
    method = vars(owner).get(name) or partial(getattr(type(owner), name), owner)
    vars(owner)[name] = partial(wrapper, method) if pickles else Hook(partial(wrapper, method), method)


def list_special_tokens(wrapper: Any, texts: list[str], undo: Undo, *, by_id: bool) -> None:
    """Put added tokens on the wrapper's own lists, which `all_special_ids` and mBART's language codes are read from.

    Tokens that the backend no longer has are taken off.
    """
    undo.remember(wrapper)
    name = "additional_special_tokens" if hasattr(wrapper, "additional_special_tokens") else "extra_special_tokens"
    extra = getattr(wrapper, name)
    added = wrapper.backend_tokenizer.get_added_tokens_decoder()
    by_text = {token.content: token for token in added.values()}
    listed = [by_text[text] for text in dict.fromkeys([*map(str, extra), *texts]) if text in by_text]
    if by_id:
        listed.sort(key=lambda token: wrapper.convert_tokens_to_ids(token.content))
    setattr(wrapper, name, listed)
    settings = wrapper.init_kwargs
    settings |= {key: listed for key in settings if key.endswith("_special_tokens") and type(settings[key]) is list}
    if "added_tokens_decoder" in settings:
        settings["added_tokens_decoder"] = added
    vars(wrapper).get("lang_code_to_id", {}).update(zip(texts, wrapper.convert_tokens_to_ids(texts), strict=True))


def trl_kinds(trainer: Trainer) -> list[str]:
    """TRL's tags, such as "sft", nearest class first. A renamed copy of a class, as Unsloth makes, keeps them."""
    return [tag for kind in type(trainer).__mro__ for tag in vars(kind).get("_tag_names", ())]


def with_other_kernel(model: Any, forward: Callable[..., Any], undo: Undo) -> None:
    """If TRL has fused this model's head with its loss, call `forward(run, kernel, ...)` in its place.

    `run(kernel, ...)` is a copy of TRL's function that uses the kernel that it is given. TRL itself is not changed.
    """
    name = "_ChunkedLogProbFunction"
    function = getattr(vars(model).get("forward"), "__func__", None)
    if not isinstance(function, FunctionType) or name not in function.__code__.co_names:
        return
    import torch

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        clone = FunctionType(function.__code__, function.__globals__ | {name: kernel}, closure=function.__closure__)
        clone.__kwdefaults__ = function.__kwdefaults__
        return clone(model, *args, **kwargs)

    @wraps(function)  # `generate` checks its arguments against the signature.
    def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if owner is not model or torch.compiler.is_compiling():
            return function(owner, *args, **kwargs)
        return forward(run, function.__globals__[name], *args, **kwargs)

    undo.set(model, "forward", MethodType(method, model))


def formatting_func_of(trainer: Trainer) -> Callable[[dict], str] | None:
    """An `SFTTrainer`'s `formatting_func`. Before TRL 1.7, only the constructor has it."""
    return next(iter(held_or_given(trainer, ["formatting_func", "_formatting_func"])), None)


def trl_preparation(trainer: Any) -> Callable[[Dataset, TrainingArguments, str, bool], Dataset] | None:
    """TRL's way from text to ids, if it has one whose arguments we know. Nothing public applies its masks and packing.

    The result takes the text, the trainer's arguments, the name of the split and whether to pack.
    """
    methods = [vars(kind)["_prepare_dataset"] for kind in type(trainer).__mro__ if "_prepare_dataset" in vars(kind)]
    # The last is TRL's own. A subclass may have renamed its arguments, so they are passed by position.
    names = list(inspect.signature(methods[-1]).parameters)[1:] if methods else []
    known = "dataset", "processing_class", "args", "packing", "formatting_func", "dataset_name"
    if not names or not set(names) <= set(known):
        return None

    def prepare(text: Dataset, args: TrainingArguments, split: str, packed: bool) -> Dataset:
        values = dict(zip(known, (text, trainer.processing_class, args, packed, None, split), strict=True))
        return trainer._prepare_dataset(*(values[name] for name in names))

    return prepare

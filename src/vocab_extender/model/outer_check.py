"""Running the user's whole object. No rule finds all that holds an id, and a run shows what was missed."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

import torch

from .._utils.undo import Undo
from ..errors import VocabExtenderError, warn
from ..options import AnyModel
from ..tokenizer.view import TokenizerView
from .layers import input_height, outer_modules, plain_input_layer, unwrapped

Outputs = dict[tuple[str | None, str], torch.Tensor]
"""By the task that was run, and the output's name."""
VECTOR = "sentence_embedding"


def inputs_of(whole: Any, model: AnyModel, view: TokenizerView, texts: Sequence[str]) -> dict[str | None, Any]:
    """What `whole` feeds its modules for `texts`, by task. A query and a document may take other routes."""
    whole, modules = unwrapped(whole), outer_modules(whole, model)
    if not modules:
        return {}
    if not _tokenizes(whole):
        ids = torch.tensor([view.wrapper(" ".join(texts)).input_ids], dtype=torch.long)
        accepted = inspect.signature(whole.forward).parameters
        mask = {"attention_mask": torch.ones_like(ids)} if "attention_mask" in accepted else {}
        return {None: {"input_ids": ids} | mask}
    examples = list(texts) if hasattr(whole, "encode") else [(text, text) for text in texts]
    routes = [name for module in modules for name in getattr(module, "sub_modules", ())]
    found = {}
    tasks = [*routes, "query", "document"] if hasattr(whole, "encode") else routes
    for task in dict.fromkeys(tasks or [None]):
        with Undo() as undo, suppress(Exception):  # A route may be for images, or not exist.
            undo.remember(*modules)
            preprocess = whole.preprocess if hasattr(whole, "preprocess") else whole.tokenize
            found[task] = dict(preprocess(examples, **{"task": task} if task else {}))
    return found


@torch.no_grad()
def outputs_of(whole: Any, model: AnyModel, view: TokenizerView, texts: Sequence[str]) -> Outputs:
    """The outputs of `whole` for `texts`, for each task that runs. The object is left as it was."""
    whole, outputs = unwrapped(whole), Outputs()
    for task, inputs in inputs_of(whole, model, view, texts).items():
        # On a GPU, an id without a row would end the process.
        if torch.is_tensor(ids := inputs.get("input_ids")) and (ids >= input_height(model)).any():
            continue
        # A model can fail in any way on inputs that it was not made for.
        with Undo() as undo, torch.random.fork_rng(devices=[]), suppress(Exception):
            undo.remember(*outer_modules(whole, model))
            for module in whole.modules():
                undo.set(module, "training", False)
            torch.default_generator.manual_seed(0)
            device = plain_input_layer(model).weight.device
            batch = {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
            result = whole(batch, **{"task": task} if task else {}) if _tokenizes(whole) else whole(**batch)
            outputs |= {(task, name): value.float().cpu() for name, value in _results(result)}
    return outputs


def _tokenizes(whole: Any) -> bool:
    return isinstance(whole, torch.nn.Sequential) and (hasattr(whole, "preprocess") or hasattr(whole, "tokenize"))


def _results(result: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The floats and masks in a result, by name. Ids are left out, since a trim changes them."""
    if not isinstance(result, Mapping):
        result = dict(enumerate(result if isinstance(result, tuple | list) else [result]))
    for name, value in result.items():
        if torch.is_tensor(value) and (value.is_floating_point() or str(name).endswith("mask")):
            yield str(name), value


def check_runs(whole: Any, before: Outputs, after: Outputs) -> None:
    """Raise if a task no longer runs, or if two routes' vectors no longer have the same length."""
    if not before.keys() <= after.keys():
        raise _cannot_follow(whole, "fails on the new vocabulary")
    for one, other in combinations([key for key in before if key[1] == VECTOR], 2):
        if before[one].shape[-1] == before[other].shape[-1] and after[one].shape[-1] != after[other].shape[-1]:
            raise VocabExtenderError(
                f"The vectors of this {type(whole).__name__} would differ in length between its routes {one[0]!r} and "
                f"{other[0]!r}. Give the model as many rows as the tokenizer has tokens, with no padding."
            )


def check_same_outputs(whole: Any, before: Outputs, after: Outputs, old_ids: Sequence[int]) -> None:
    """Raise if a trim has changed the outputs by more than rounding."""
    check_runs(whole, before, after)
    parameters = model.parameters() if isinstance(model := unwrapped(whole), torch.nn.Module) else ()
    tolerance = max([1e-4, *(10 * torch.finfo(p.dtype).eps for p in parameters if p.is_floating_point())])
    for key, was in before.items():
        now = after[key]
        if was.shape != now.shape and was.shape[-1] > max(old_ids):  # An entry for each token, maybe normalized.
            was, now = _standardized(was[..., list(old_ids)]), _standardized(now[..., : len(old_ids)])
        if was.shape != now.shape or (was - now).norm() > tolerance * was.norm():
            raise _cannot_follow(whole, "gives other results once the ids are renumbered")
    if any(key[1] == VECTOR and was.shape != after[key].shape for key, was in before.items()):
        warn(
            "This model's vectors have an entry for each token, and have lost those of the removed tokens. Scores "
            "may change, so measure them, and encode your documents again."
        )


def _standardized(values: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(values - values.mean(-1, keepdim=True), dim=-1)


def _cannot_follow(whole: Any, symptom: str) -> VocabExtenderError:
    return VocabExtenderError(
        f"This {type(whole).__name__} {symptom}, so one of its modules depends on the vocabulary in a way that we "
        "cannot follow. Change the transformers model inside it alone, and then build the other modules anew."
    )

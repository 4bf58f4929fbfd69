"""Each route trains the new rows as its stock twin does, and gives the twin's outputs once it is loaded again."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import LOSSY, launch
from peft import PeftModel
from torch.nn.parallel import replicate
from trainer.routes import ON_RANKS, ROUTES, build, loading_for, save, save_bases

from vocab_extender import extend

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.15, "float16": 0.05}  # Of the size of the change.
for library in "trl", "sentence_transformers", "bitsandbytes":
    pytest.importorskip(library)


@pytest.fixture(scope="module")
def trained_on_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    new_ids = {route: save_bases(folder / str(route), route) for route in ROUTES if route.place in ON_RANKS}
    launch(Path(__file__).with_name("routes.py"), folder)
    return folder, new_ids


def on_two_replicas(parallel, *args, **kwargs):
    """`DataParallel.forward` with torch's own replicas, on one device. Only a replica's layers may run."""

    def must_be_a_replica(module, _):
        assert getattr(module, "_is_replica", False), f"The original {type(module).__name__} was called."

    layers = [module for module in parallel.module.modules() if isinstance(module, torch.nn.Embedding)]
    hooks = [layer.register_forward_pre_hook(must_be_a_replica) for layer in layers]
    halves = [torch.utils._pytree.tree_map(lambda value, i=i: half_of(value, i), (args, kwargs)) for i in (0, 1)]
    outputs = [copy(*a, **k) for copy, (a, k) in zip(replicate(parallel.module, [0, 0]), halves, strict=True)]
    for hook in hooks:
        hook.remove()
    tensors = [name for name, value in outputs[0].items() if torch.is_tensor(value)]
    return {name: torch.cat([torch.atleast_1d(output[name]) for output in outputs]) for name in tensors}


def half_of(value, index):
    if isinstance(value, transformers.BatchEncoding):
        return {name: half_of(item, index) for name, item in value.items()}
    return value.chunk(2)[index] if torch.is_tensor(value) and value.dim() else value


@torch.no_grad()
def loaded(folder, name, route, new_ids):
    """The new rows of the model that was saved under `name`, and its outputs. Each is loaded as its own manual says."""
    saved, kind = folder / name, transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    if route.trainer == "SentenceTransformer":
        from sentence_transformers import SentenceTransformer

        loading = loading_for(route._replace(dtype="float32"), "cpu")
        encoder = SentenceTransformer(
            str(saved), device=None if "device_map" in loading else "cpu", model_kwargs=loading
        )
        return encoder[0].auto_model.get_input_embeddings()(torch.tensor(new_ids)), torch.tensor(encoder.encode(LOSSY))
    if (saved / "adapter_config.json").exists():
        base = kind.from_pretrained(folder / ("base" if name == "ours" else "extended"))
        if name == "ours":
            extend(None, tokenizer, base, init="mean")
        model = PeftModel.from_pretrained(base, saved)
    else:
        model = kind.from_pretrained(saved, dtype=torch.float32)
    rows = [layer.weight[new_ids] for layer in (model.get_input_embeddings(), model.get_output_embeddings())]
    return torch.cat(rows), model.eval()(torch.tensor([tokenizer(" ".join(LOSSY)).input_ids])).logits


def assert_like_its_twin(folder, route, new_ids, device):
    twin = build(folder, route, device, twin_ids=new_ids)
    for name, module in twin.model.named_modules():  # What a user of stock PEFT has to do by hand.
        if name.endswith("trainable_tokens_delta"):
            module.float()
        elif name.endswith("lm_head") and not hasattr(module, "bias"):
            module.bias = None
    twin.train()
    save(twin, folder / "twin")
    results = (loaded(folder, name, route, new_ids) for name in ("extended", "twin", "ours"))
    for start, expected, ours in zip(*results, strict=True):
        error = float((ours - expected).norm() / (expected - start).norm())
        assert error < TOLERANCE[route.dtype], error


@pytest.mark.parametrize("route", [route for route in ROUTES if route.place not in ON_RANKS], ids=str)
def test_a_route_in_one_process_matches_its_twin(route, tmp_path, monkeypatch):
    new_ids, module = save_bases(tmp_path, route), sys.modules["torch.nn.parallel.replicate"]
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.nn.DataParallel, "forward", on_two_replicas)
        monkeypatch.setattr(
            module, "_broadcast_coalesced_reshape", lambda found, *_, **__: [[t.clone() for t in found]] * 2
        )
    else:  # Both replicas share the one GPU.
        monkeypatch.setattr(torch.nn.DataParallel.__init__, "__defaults__", ([0, 0], None, 0))
    trainer = build(tmp_path, route, DEVICE)
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.DataParallel) == (route.place == "DataParallel")
    save(trainer, tmp_path / "ours")
    assert_like_its_twin(tmp_path, route, new_ids, DEVICE)


@pytest.mark.xdist_group("routes")
@pytest.mark.parametrize("route", [route for route in ROUTES if route.place in ON_RANKS], ids=str)
def test_a_route_on_two_ranks_matches_its_twin(route, trained_on_ranks):
    folder, new_ids = trained_on_ranks
    assert_like_its_twin(folder / str(route), route, new_ids[route], "cpu")


@pytest.mark.xdist_group("routes")
def test_rows_that_were_cast_before_ddp_took_them_are_refused_on_two_ranks(trained_on_ranks):
    errors = [path.read_text() for path in trained_on_ranks[0].glob("cast on rank */error.txt")]
    assert len(errors) == 2 and all("hardly train" in error for error in errors)

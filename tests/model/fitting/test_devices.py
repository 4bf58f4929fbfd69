"""Fitting and training on the devices that people have, with pretend ones under accelerate's real hooks."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate.hooks import attach_align_device_hook_on_blocks
from helpers import LOSSY, launch, make_model, make_tokenizer, snapshot
from model.fitting.test_fitting import TEXTS, pair
from peft import LoraConfig, get_peft_model
from pretend_devices import PretendDevices
from transformers.pytorch_utils import Conv1D

from vocab_extender import VocabExtenderError, extend
from vocab_extender._utils.undo import Undo
from vocab_extender.model.fitting import devices, start

SPLIT = {
    "model.embed_tokens": "cuda:0",
    "model.rotary_emb": "cuda:0",
    "model.layers.0": "cuda:1",
    "model.norm": "cuda:1",
}


@pytest.fixture
def pretend(monkeypatch):
    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda device: False)
    with PretendDevices() as mode:
        yield mode


def with_gpu(monkeypatch, name, free):
    for module in devices, start:
        monkeypatch.setattr(module, "accelerator", lambda: (torch.device(name), free))


def split(model):
    places = SPLIT | {"lm_head": "cuda:0" if model.config.tie_word_embeddings else "cuda:1"}
    for path, device in places.items():
        model.get_submodule(path).to(device)
    attach_align_device_hook_on_blocks(model, {"": "cuda:0", **places}, dict.fromkeys(places, False))
    model.hf_device_map = places
    return model


def fitted(tokenizer, model):
    extension = extend(TEXTS, tokenizer, model, compress=12)
    return extension.bits_per_byte_after, model.lm_head.weight.detach().cpu()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("place", [split, lambda model: model.to("mps"), lambda model: model.to("cuda")])
@pytest.mark.heavy
def test_a_model_is_fitted_where_it_is_to_the_rows_that_a_cpu_gives(place, tied, pretend):
    expected, (tokenizer, model) = fitted(*pair(tied)), pair(tied)
    before = [parameter.device for parameter in place(model).parameters()]
    torch.testing.assert_close(fitted(tokenizer, model), expected, atol=1e-3, rtol=1e-3)
    assert [parameter.device for parameter in model.parameters()] == before and pretend.used != {"cpu"}


@pytest.mark.parametrize(("name", "room"), [("cuda:0", 2), ("mps:0", 2), ("cuda:0", 0.7)])
def test_a_model_that_waits_on_the_cpu_is_fitted_on_the_gpu_and_comes_back(name, room, pretend, monkeypatch):
    tokenizer, model = pair()
    with_gpu(monkeypatch, name, room * model.get_memory_footprint())
    old = {key: value.clone() for key, value in model.state_dict().items()}
    extension = extend(TEXTS, tokenizer, model, compress=12)
    assert pretend.used == {name} and extension.bits_per_byte_after < extension.bits_per_byte_before
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {"cpu"}
    assert all(torch.equal(model.state_dict()[key][: len(value)], value) for key, value in old.items())


@pytest.mark.parametrize(
    ("rank", "current", "visible", "expected"),
    [("1", 0, 2, 1), ("0", 0, 2, 0), ("1", 0, 1, 0), ("1", 3, 4, 3), ("-1", 0, 2, 0), (None, 0, 2, 0)],
)
@pytest.mark.heavy
def test_each_rank_fits_on_its_own_gpu(rank, current, visible, expected, pretend, monkeypatch):
    tokenizer, model = pair()
    monkeypatch.setenv("LOCAL_RANK", rank) if rank else monkeypatch.delenv("LOCAL_RANK", raising=False)
    gpus = SimpleNamespace(
        is_available=lambda: True,
        current_device=lambda: current,
        device_count=lambda: visible,
        mem_get_info=lambda index=current: (10**9 * (index == expected), 10**9),
    )
    monkeypatch.setattr(devices, "torch", SimpleNamespace(**vars(torch) | {"cuda": gpus}))
    extend(TEXTS, tokenizer, model, compress=12)
    assert pretend.used == {f"cuda:{expected}"}


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["--lora", 2]])
def test_the_loops_ranks_fit_at_once_and_train_one_model(more, tmp_path):
    for part in pair():
        part.save_pretrained(tmp_path / "base")
    (tmp_path / "data.txt").write_text("\n".join(TEXTS))
    root = Path(__file__).parents[3]
    options = ["--model", tmp_path / "base", "--data", tmp_path / "data.txt", "--compress", 12, "--steps", 1, *more]
    scripts = Path(__file__).with_name("loop_script.py"), root / "recipes/with_loop.py"
    launch(*scripts, *options, "--output", tmp_path / "out", path=[root / "src"])
    torch.testing.assert_close(*(torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1)), atol=0, rtol=0)


@pytest.mark.parametrize(("free", "cause"), [(None, "There is no GPU"), (0, "The GPU has 0.0 GB free")])
def test_a_model_that_is_too_large_for_the_hardware_is_refused_and_the_way_out_works(free, cause, monkeypatch):
    tokenizer, model = pair()
    before = snapshot(tokenizer, model)
    monkeypatch.setattr(model, "num_parameters", lambda: 7e9)
    for module in devices, start:
        monkeypatch.setattr(module, "accelerator", lambda: None if free is None else (torch.device("cuda"), free))
    with pytest.raises(VocabExtenderError, match=f"7.0 billion.*{cause}.*in 4 bits.*init='fitted'"):
        extend(TEXTS, tokenizer, model, compress=12)
    assert snapshot(tokenizer, model) == before
    assert extend(TEXTS, tokenizer, model, compress=12, init="fitted").bits_per_byte_after


def test_lora_with_a_tied_head_trains_on_two_gpus(pretend):
    tokenizer, model = pair(tied=True)
    model = get_peft_model(split(model), LoraConfig(task_type="CAUSAL_LM"))
    extend(LOSSY, tokenizer, model)
    ids = torch.tensor([tokenizer(LOSSY[0]).input_ids], device="cuda:0")
    model(input_ids=ids, labels=ids).loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "tokens_delta" in name)
    assert pretend.used == {"cuda:0", "cuda:1"}


@pytest.mark.heavy
def test_a_4_bit_model_is_fitted_and_its_layers_are_as_they_were(tmp_path):
    bitsandbytes, tokenizer = pytest.importorskip("bitsandbytes"), make_tokenizer("bpe")
    config = make_model(tokenizer).config
    config.update({"hidden_size": 64, "intermediate_size": 64, "head_dim": 32})
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=quantization, device_map="cpu")
    layers = {part: part.weight.clone() for part in model.modules() if isinstance(part, bitsandbytes.nn.Linear4bit)}
    for layer in layers:
        assert hasattr(layer, "support_avx512bf16_for_cpu")
        layer.support_avx512bf16_for_cpu = True  # As on a CPU that has those instructions.
    extension = extend(TEXTS, tokenizer, model, compress=12)
    assert extension.bits_per_byte_after < extension.bits_per_byte_before
    assert layers and all(torch.equal(layer.weight, weight) for layer, weight in layers.items())


@pytest.mark.parametrize("kind", ["gpt2", "opt", "gpt_neox", "llama"])
@pytest.mark.heavy
def test_a_float16_model_is_fitted_under_bfloat16_autocast(kind, monkeypatch):
    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda device: True)
    tokenizer = make_tokenizer("bpe")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), bos_token_id=2, eos_token_id=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).half()
    extension = extend(TEXTS, tokenizer, model, compress=12)
    assert extension.bits_per_byte_after < extension.bits_per_byte_before
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("make", [lambda: torch.nn.Linear(48, 64), lambda: Conv1D(64, 48)])
def test_autocast_keeps_no_copy_of_a_weight_and_gives_its_usual_gradient(make, dtype, monkeypatch):
    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda device: True)
    layer, inputs = make().to(dtype).requires_grad_(False), torch.randn(1, 3, 48, requires_grad=True)

    def bytes_held_and_gradient():
        with torch.profiler.profile(profile_memory=True) as profile, devices.quick_arithmetic(inputs.device):
            output = layer(inputs)
        held = sum(event.self_cpu_memory_usage for event in profile.events())
        return held, torch.autograd.grad(output.square().sum(), inputs)[0]

    plain = bytes_held_and_gradient()
    with Undo() as undo:
        devices.borrow(layer, undo)
        ours = bytes_held_and_gradient()
    assert ours[0] < 0.15 * layer.weight.nbytes < plain[0] and torch.equal(ours[1], plain[1])


@pytest.mark.heavy
def test_a_model_is_not_fitted_through_kernels_that_have_no_backward_pass():
    class WithKernels(transformers.LlamaForCausalLM):
        """As transformers does it: the call to `train` or `eval` chooses the kernels."""

        use_kernels = True

        def train(self, mode=True):
            norm = torch.nn.Module.train(self, mode).model.norm
            exact = partial(type(norm).forward, norm)
            norm.forward = exact if mode else torch.no_grad()(exact)
            return self

    expected, (tokenizer, model) = fitted(*pair(tied=True)), pair(tied=True)
    model.__class__ = WithKernels
    torch.testing.assert_close(fitted(tokenizer, model.eval()), expected)
    assert not model.training and not model.model.norm(torch.ones(16, requires_grad=True)).requires_grad

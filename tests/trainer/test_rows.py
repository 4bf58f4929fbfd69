"""Trainable rows under an adapter: their type, their copies on other GPUs, and TRL's fused loss. On a GPU if any."""

import copy
import sys

import pytest
import torch
import transformers
from datasets import Dataset
from helpers import CLEAN, LOSSY, make_args, make_model, make_tokenizer
from peft import LoraConfig, get_peft_model
from pretend_devices import PretendDevices
from trainer.routes import Route, loading_for, save_bases

from vocab_extender import VocabExtender, VocabExtenderError, extend
from vocab_extender._utils import peft_internals
from vocab_extender._utils.undo import Undo
from vocab_extender.trainer import fused_head

pytestmark = pytest.mark.filterwarnings("ignore")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def lora(**settings):
    return LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", **settings)


def with_rows(tied=True, **settings):
    tokenizer = make_tokenizer("bpe")
    extend(LOSSY, tokenizer, model := get_peft_model(make_model(tokenizer, tied), lora(**settings)))
    return model


def rows_of(model):
    return next(parameter for name, parameter in model.named_parameters() if peft_internals.TRAINED_ROWS in name)


def qlora_run(folder, dtype, with_callback):
    """The share of the end of turn's entries that moved, and how its log-probability changed."""
    trl, route = pytest.importorskip("trl"), Route("SFT", "one", "QLoRA", dtype, "tied")
    save_bases(folder, route)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", **loading_for(route, DEVICE))
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # That kernel is for inference only.
    torch.manual_seed(0)
    model, data = get_peft_model(model, lora()), Dataset.from_dict({"text": [f"{text}<end>" for text in CLEAN]})
    end, start = (
        extend(data, tokenizer, model, special_tokens="<end>").new_tokens[0].id,
        rows_of(model).detach().clone(),
    )
    settings = {"learning_rate": 2e-4, "max_steps": 60, "bf16": dtype == "bfloat16", "use_cpu": DEVICE == "cpu"}
    args, callbacks = make_args(folder, trl.SFTConfig, **settings), [VocabExtender()] * with_callback

    def log_chance():
        prompts = (torch.tensor([ids], device=DEVICE) for ids in tokenizer(CLEAN).input_ids)
        return sum(model.eval()(ids).logits[0, -1].float().log_softmax(0)[end].item() for ids in prompts) / len(CLEAN)

    before = log_chance()
    trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer, callbacks=callbacks).train()
    gain = log_chance() - before
    return float((rows_of(model) != start.to(rows_of(model))).float().mean()), gain


@pytest.mark.slow
@pytest.mark.parametrize("with_callback", [True, False])
def test_rows_learn_under_qlora_in_bfloat16_as_in_float32(with_callback, tmp_path):
    pytest.importorskip("bitsandbytes")
    (moved, gain), (_, expected) = (qlora_run(tmp_path / name, name, with_callback) for name in ("bfloat16", "float32"))
    assert moved == 1 and gain == pytest.approx(expected, rel=0.1) and abs(expected) > 0.05


@pytest.mark.parametrize("tied", [True, False])
def test_each_copy_of_data_parallel_uses_its_own_device(tied, monkeypatch):
    def broadcast(tensors, devices, *_, **__):
        return [[tensor.to(f"cuda:{device}") for tensor in tensors] for device in devices]

    monkeypatch.setattr(sys.modules["torch.nn.parallel.replicate"], "_broadcast_coalesced_reshape", broadcast)
    model = with_rows(tied)
    ids = torch.tensor([[5, 6, model.config.vocab_size - 1]])
    (expected,) = torch.autograd.grad(model(ids).logits.square().sum(), rows_of(model))
    with PretendDevices() as devices:
        second = torch.nn.parallel.replicate(model, [0, 1])[1]
        loss = second(ids.to("cuda:1")).logits.square().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, rows_of(model))[0], expected)
    assert devices.used == {"cuda:1"}


def test_a_copy_of_the_model_trains_its_own_rows():
    model = with_rows().bfloat16()
    twin = copy.deepcopy(model).train()
    assert (rows_of(model).dtype, rows_of(twin).dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("more", [None, "score_ids"], ids=["our way", "an argument that we do not know"])
def test_the_fused_loss_gives_the_gradients_of_the_plain_one_and_leaves_the_head_alone(tied, more, monkeypatch):
    utils = pytest.importorskip("trl.trainer.utils")
    if not hasattr(utils, "add_fused_lm_head"):
        pytest.skip("This TRL has no fused head")
    monkeypatch.setattr(fused_head, "TILE_TOKENS", 5)
    monkeypatch.setattr(fused_head, "TILE_ROWS", 2)
    model = with_rows(tied, init_lora_weights=False).to(DEVICE)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data += torch.randn_like(parameter)
    head = model.lm_head.original_module.weight
    ids, frozen = torch.arange(len(head) - 12, len(head), device=DEVICE)[None], head.clone()
    scores = (model(ids).logits[:, :-1] / 0.7).log_softmax(-1)
    loss = scores.gather(2, ids[:, 1:, None]).sum() - (scores.exp() * scores).sum()
    loss += scores[..., -1].sum() if more else 0
    utils.add_fused_lm_head(model.get_base_model(), temperature=0.7, outputs=("log_probs", "entropy"))
    fused_head.avoid_head_copies(model, Undo())
    with torch.profiler.profile(profile_memory=True, record_shapes=True) as profile:
        fused = model(
            ids,
            labels=ids,
            fused_lm_head=True,
            **{more: torch.full_like(ids[..., None], len(head) - 1)} if more else {},
        )
        with model.disable_adapter():  # As DPO runs its reference between the two passes.
            model(ids, labels=ids, fused_lm_head=True)
        total = fused.log_probs.sum() + fused.entropy.sum() + (fused.score_log_probs.sum() if more else 0)
        gradients = torch.autograd.grad(total, trained)
    torch.testing.assert_close(gradients, torch.autograd.grad(loss, trained), atol=1e-4, rtol=1e-4)
    whole_gradients = [e for e in profile.events() if e.name == "aten::zero_" and e.input_shapes[0] == list(head.shape)]
    assert torch.equal(head, frozen) and bool(whole_gradients) == bool(more)


def test_a_peft_that_adds_rows_in_another_way_is_named(monkeypatch):
    monkeypatch.setattr("peft.utils.other.set_additional_trainable_modules", lambda model, config: None)
    with pytest.raises(VocabExtenderError, match=r"Versions 0\.18\.1 to"):
        with_rows()

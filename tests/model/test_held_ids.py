"""Ids and sizes under names that no list has, in configs, processors and the user's own modules."""

import runpy
import string
from pathlib import Path

import pytest
import torch
import transformers
from helpers import make_model
from tokenizers import Tokenizer, models, pre_tokenizers

from vocab_extender import VocabExtenderError, extend, trim
from vocab_extender.cli.app import app

sweep = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/architectures.py"))
pytestmark = pytest.mark.filterwarnings("ignore")
SIZE = 3001


def large_tokenizer(*last):
    tokens = ["<unk>", "<pad>", "</s>", *string.ascii_lowercase]
    tokens += [f"<{index}>" for index in range(len(tokens), SIZE)] + list(last)
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")


def tiny(name):
    if not hasattr(transformers, name):
        pytest.skip(f"This transformers has no {name}.")
    return sweep["tiny"](getattr(transformers, name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("Molmo3ForConditionalGeneration", "image_patch_id image_low_res_id point_patch_id point_loc_id seg_mask_id"),
        ("MiniCPMV4_7ForConditionalGeneration", "newline_id slice_start_id"),
    ],
)
def test_a_configs_ids_mean_the_same_tokens_after_a_trim(name, fields):
    model, tokenizer = tiny(name), large_tokenizer()
    model.config.text_config.vocab_size = SIZE
    named = dict(zip(fields.split(), [2900, 2500, 198, 2950, 2999], strict=False))
    model.config.update(named)
    model = type(model)(model.config).eval()
    before = model(input_ids=torch.tensor([[5, 9, 14]])).logits
    old_ids = list(trim(["a b c"], tokenizer, model).old_ids)
    assert len(tokenizer) < SIZE // 4
    for result in model, sweep["reloaded"](model):
        assert {f: tokenizer.convert_ids_to_tokens(getattr(result.config, f)) for f in named} == {
            field: f"<{index}>" for field, index in named.items()
        }
        after = result(input_ids=torch.tensor([[5, 9, 14]])).logits
        torch.testing.assert_close(after[..., : len(old_ids)], before[..., old_ids])


def test_a_low_id_stays_since_it_may_be_a_layers_or_a_tokens():
    tokenizer = large_tokenizer()
    model = make_model(tokenizer)
    model.config.update({"newline_id": 198, "target_layer_ids": [40, 50]})
    trim(["a b c"], tokenizer, model)
    assert (model.config.newline_id, model.config.target_layer_ids) == (198, [40, 50])
    assert tokenizer.convert_ids_to_tokens(198) == "<198>" and len(tokenizer) < SIZE // 4


@pytest.mark.slow
@pytest.mark.parametrize("action", ["extend", "trim"])
@pytest.mark.parametrize("name", ["InklingForCausalLM", "Inkling2ForCausalLM"])
def test_a_size_without_the_padding_follows(name, action, tmp_path):
    """Inkling cuts its logits to that size, and Inkling 2 has a head of that size."""
    config, tokenizer, batch = tiny(name).config, large_tokenizer(), torch.tensor([[5, 9, 14]])
    config.update({"vocab_size": SIZE + 71, "unpadded_vocab_size": SIZE})
    model = getattr(transformers, name)(config).eval()
    before = model(batch).logits
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "in")
    (tmp_path / "a.txt").write_text("a b ž", "utf-8")
    line = [action, tmp_path / "a.txt", "--model", tmp_path / "in", "--output", tmp_path / "out"]
    app(list(map(str, line)), standalone_mode=False)
    outcome = {"extend": extend, "trim": trim}[action](["a b ž"], tokenizer, model)
    old_ids = list(outcome.old_ids if action == "trim" else range(SIZE))
    for result in model, sweep["reloaded"](model), type(model).from_pretrained(tmp_path / "out"):
        after = result(batch).logits
        assert after.shape[-1] == len(tokenizer) != SIZE
        torch.testing.assert_close(after[..., : len(old_ids)], before[..., old_ids])


def test_ids_that_count_from_an_offset_are_refused():
    tokenizer = large_tokenizer()
    model = make_model(tokenizer)
    model.config.image_token_offset = SIZE - 100
    for action in extend, trim:
        with pytest.raises(VocabExtenderError, match="as an image or a sound"):
            action(["a ž"], tokenizer, model)


class Judge(torch.nn.Module):
    def __init__(self, model, name):
        super().__init__()
        self.model, self.name = model, name
        setattr(self, name, 2500)

    def forward(self, input_ids):
        logits = self.model(input_ids).logits[:, -1]
        return logits[:, getattr(self, self.name) % logits.shape[-1]]


@pytest.mark.parametrize("name", ["yes_id", "answer"])
def test_an_id_in_the_users_own_module_follows_or_the_trim_is_refused(name):
    tokenizer = large_tokenizer()
    judge = Judge(make_model(tokenizer), name)
    before = judge(tokenizer("a b", return_tensors="pt").input_ids)
    if name == "answer":
        with pytest.raises(VocabExtenderError, match="gives other results"):
            trim(["a b c"], tokenizer, judge)
    else:
        trim(["a b c"], tokenizer, judge)
    assert (len(tokenizer) == SIZE) == (name == "answer")
    torch.testing.assert_close(judge(tokenizer("a b", return_tensors="pt").input_ids), before)


def test_a_processors_ids_follow_a_trim():
    tokenizer = large_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    processor = transformers.LlavaProcessor(transformers.CLIPImageProcessor(), tokenizer)
    trim(["a b c"], processor, make_model(tokenizer))
    assert processor.image_token_id == tokenizer.convert_tokens_to_ids("<image>") < SIZE


def test_the_answers_of_a_causal_reranker_stay():
    tokenizer = large_tokenizer("yes", "no")
    trim(["a"], tokenizer, make_model(tokenizer))
    assert {"yes", "no"} <= tokenizer.get_vocab().keys() and len(tokenizer) < SIZE // 4

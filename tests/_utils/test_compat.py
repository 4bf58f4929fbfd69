"""Tests of _utils/compat.py, which fail when the library behind it moves."""

import copy
import gzip
import json
from functools import partial

import pyarrow as pa
import pytest
import torch
import transformers
from accelerate import cpu_offload
from datasets import Dataset, IterableDataset, load_dataset
from helpers import make_args, make_model, make_tokenizer, make_trainer
from peft import LoraConfig, get_peft_model
from tokenizers import SentencePieceBPETokenizer, Tokenizer, models, normalizers
from transformers import TrainerCallback

from vocab_extender._utils import compat, peft_internals
from vocab_extender._utils.undo import Undo
from vocab_extender.data.batches import lines_of

DATA = Dataset.from_dict({"text": ["the dog"] * 7})


def test_the_fingerprint_is_the_one_that_map_sets():
    assert compat.fingerprint_of(DATA.map(lambda example: {"c": 1}, new_fingerprint="abc")) == "abc"


def test_only_a_stream_of_tables_reads_tables():
    assert compat.reads_tables(DATA.to_iterable_dataset())
    assert not compat.reads_tables(IterableDataset.from_generator(lambda: iter([{"text": "a"}])))


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
@pytest.mark.parametrize(
    "text", ["a\n\n啲\r\nb\rc\u2028d\x0ce", "\ufeffa\n", "\n", "a\r", "a啲\r\n\n" * 400_000], ids=len
)
def test_our_line_reader_gives_the_rows_of_the_text_builder(tmp_path, name, text):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    stream = load_dataset("text", data_files=[str(tmp_path / name)] * 2, split="train", streaming=True)
    ours = compat.with_line_reader(stream.with_format(None), lines_of)
    assert ours._ex_iterable.generate_tables_fn != stream._ex_iterable.generate_tables_fn
    mine, theirs = (pa.concat_tables(data.with_format("arrow").iter(100_000)) for data in (ours, stream))
    assert mine == theirs


def test_other_streams_keep_their_reader(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb")
    load = partial(load_dataset, "text", data_files=str(tmp_path / "a.txt"), split="train", streaming=True)
    for stream in load(sample_by="document"), load(encoding="latin-1"), load().skip(1), load().map(dict):
        assert compat.with_line_reader(stream, lines_of) is stream


def test_a_wrapper_gives_its_own_backend():
    wrapper = SentencePieceBPETokenizer()
    compat.backend_of(wrapper).add_tokens(["zorb"])
    assert wrapper.get_vocab() == {"zorb": 0}


def test_the_state_of_a_part_is_its_json_and_can_be_put_back():
    part, state = normalizers.Sequence([]), compat.state_of(normalizers.Sequence([normalizers.Lowercase()]))
    compat.set_state(part, state)
    assert json.loads(state)["normalizers"] == [{"type": "Lowercase"}] and part.normalize_str("A") == "a"


@pytest.mark.parametrize("settings", [(1, True), (None, False)])
def test_unigrams_settings_and_text_are_read_from_its_bytes(settings):
    state = compat.state_of(Tokenizer(models.Unigram([("až", -1.0), ("🦊" + "b" * 99, -2.0)], *settings)).model)
    assert compat.unigram_settings(state) == settings and compat.non_ascii_text(state) == "ž🦊"


def test_an_offloaded_layer_is_recognised():
    model = make_model(make_tokenizer("bpe"))
    assert not compat.is_offloaded(model.lm_head) and compat.is_offloaded(cpu_offload(model, "cpu").lm_head)


def test_a_tensor_changes_shape_and_back_while_old_graphs_live():
    weight, graphs = torch.nn.Parameter(torch.ones(2)), []
    graphs.append(weight.sum())
    with Undo() as undo:
        compat.replace_data(weight, torch.ones(3), undo)
        graphs.append(weight.sum())
        graphs[-1].backward()
        assert weight.grad.shape == (3,)
    weight.sum().backward()
    assert weight.grad.shape == (2,)


def test_the_trainer_is_on_the_stack_during_its_events(tmp_path):
    found = []

    class Spy(TrainerCallback):
        def on_init_end(self, *args, **kwargs):
            found.append(compat.calling_trainer(self))

        on_train_begin = on_init_end

    tokenizer = make_tokenizer("bpe")
    trainer = make_trainer(tmp_path, tokenizer, make_model(tokenizer), [tokenizer("a a")], Spy())
    trainer.train()
    assert found == [trainer, trainer]


def test_a_wrapped_method_follows_its_owner_into_a_copy():
    tokenizer = make_tokenizer("bpe")
    compat.wrap_method(tokenizer, "get_vocab", lambda method: len(method()), Undo())
    other = copy.deepcopy(tokenizer)
    other.add_tokens(["zorb"])
    assert other.get_vocab() == tokenizer.get_vocab() + 1


def test_rows_that_are_made_trainable_later_are_as_peft_makes_them():
    def wrapped(**more):
        return get_peft_model(make_model(make_tokenizer("bpe")), LoraConfig(target_modules=["q_proj"], **more))

    ours, theirs = wrapped(), wrapped(trainable_token_indices={"lm_head": [3, 4]})
    assert peft_internals.trainable_rows(ours.lm_head, "default") is None
    peft_internals.wrap_trainable_rows(ours, {"lm_head": [3]}, Undo(), tied=False)
    peft_internals.set_trainable_rows(ours.lm_head, "default", [3, 4])
    assert peft_internals.trainable_rows(ours.lm_head, "default") == peft_internals.trainable_rows(
        theirs.lm_head, "default"
    )
    rows = [
        {n: p.tolist() for n, p in m.named_parameters() if peft_internals.TRAINED_ROWS in n} for m in (ours, theirs)
    ]
    assert rows[0] == rows[1] != {}
    peft_internals.complete_row_wrapper(ours.lm_head, Undo())
    ours.lm_head.token_adapter.trainable_tokens_delta["default"].data += 1
    with ours.disable_adapter():
        assert torch.equal(ours.lm_head.weight, theirs.lm_head.weight)
    assert ours.lm_head.bias is None and not torch.equal(ours.lm_head.weight, theirs.lm_head.weight)


def test_trl_prepares_text_as_its_trainer_did(tmp_path):
    trl = pytest.importorskip("trl")

    class Spy(TrainerCallback):
        def on_init_end(self, *args, **kwargs):
            found.append(compat.formatting_func_of(compat.calling_trainer(self)))

    class Subclass(trl.SFTTrainer):
        def _prepare_dataset(self, data, *rest):
            return super()._prepare_dataset(data, *rest)

    tokenizer, args, found = make_tokenizer("bpe"), make_args(tmp_path, trl.SFTConfig, bf16=False), []
    more = {"callbacks": [Spy()], "formatting_func": lambda _: "the dog"}
    trainer = Subclass(make_model(tokenizer), args, None, DATA, None, tokenizer, **more)
    assert found[0]({}) == "the dog"
    assert compat.trl_preparation(trainer)(DATA, args, "train", False)[:] == trainer.train_dataset[:]


def test_a_fingerprint_can_be_set_and_put_back():
    dataset = DATA.map(dict, new_fingerprint="abc")
    with Undo() as undo:
        compat.set_fingerprint(dataset, "xyz", undo)
        derived = dataset.map(dict)._fingerprint
    assert dataset.map(dict)._fingerprint != derived and compat.fingerprint_of(dataset) == "abc"


def test_selected_examples_know_their_stored_rows():
    assert compat.stored_rows(DATA) is None and compat.stored_rows(DATA.select([4, 0, 4])).tolist() == [4, 0, 4]


def test_the_cpu_says_whether_it_has_bfloat16():
    assert compat.has_fast_bfloat16(torch.device("cpu")) in (True, False)
    assert not compat.has_fast_bfloat16(torch.device("meta"))


def test_paths_are_the_same_under_peft_and_torch_compile():
    plain = make_model(make_tokenizer("bpe"))
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], trainable_token_indices=[3])
    wrapped = torch.compile(get_peft_model(copy.deepcopy(plain), config).get_base_model())
    paths = {compat.unwrapped_path(path) for path, module in wrapped.named_modules() if not list(module.children())}
    assert {path for path in paths if "lora_" not in path and "trainable_" not in path} <= dict(
        plain.named_modules()
    ).keys()


def test_clips_way_of_pooling_is_seen_in_its_source():
    modules = transformers.CLIPTextModel(transformers.CLIPTextConfig(num_hidden_layers=0, vocab_size=9)).modules()
    assert any(compat.pools_at_highest_id(type(module).forward) for module in modules)
    assert not compat.pools_at_highest_id(transformers.LlamaModel.forward)


def test_special_tokens_join_those_that_the_tokenizer_lists():
    tokenizer = make_tokenizer("bpe")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<a>"]})
    tokenizer.backend_tokenizer.add_special_tokens(["<b>"])
    compat.list_special_tokens(tokenizer, ["<b>"], Undo(), by_id=False)
    assert {"<a>", "<b>"} <= set(tokenizer.all_special_tokens)


def test_trainable_rows_can_be_taken_off_again():
    config = LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3])
    model = get_peft_model(make_model(make_tokenizer("bpe")), config)
    peft_internals.unwrap_trainable_rows(model)
    assert type(model.get_input_embeddings()) is torch.nn.Embedding

"""Two real processes with different hash seeds, under `accelerate launch`."""

import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import LOSSY, launch, make_model, make_tokenizer
from trainer.test_setups import assert_reloads_and_exports
from transformers import AutoTokenizer

from vocab_extender import extend

DEEPSPEED = Path(sys.prefix, "deepspeed")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    output = launch(Path(__file__).with_name("rank_script.py"), folder)
    return folder, output, [json.loads((folder / f"rank{rank}.json").read_bytes()) for rank in (0, 1)]


def test_every_rank_ends_as_one_process_would_and_trains_the_new_rows(run, tmp_path, monkeypatch):
    folder, _, ranks = run
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    from trainer.rank_script import build

    alone, callback = build(tmp_path)
    assert AutoTokenizer.from_pretrained(folder / "saved").get_vocab() == alone.processing_class.get_vocab()
    for seen in ranks:
        assert seen["report"] == callback.extension.to_dict()
        assert seen["start"] == alone.model.lm_head.weight.tolist()
        assert seen["end"] == ranks[0]["end"] and seen["end"][-1] != seen["start"][-1]


def test_every_rank_has_the_same_fitted_rows_and_first_trains_only_those(run):
    (first, second), size = run[2], len(make_tokenizer("bpe"))
    assert first["fitted"] == second["fitted"] != first["start"] and first["rows_only"] == second["rows_only"]
    assert first["rows_only"][:size] == first["fitted"][:size] and first["rows_only"] != first["fitted"]


def test_only_the_main_process_prints_and_writes(run):
    folder, output, _ = run
    assert output.count("vocab-extender:") == 2  # For two Trainers.
    assert [path.parent.name for path in folder.rglob("vocab_report.json")] == ["out0"]


def test_a_failure_on_one_rank_stops_both_with_its_message(run):
    first, second = (seen["failure"] for seen in run[2])
    assert first == f"Process 1 failed: {second}" and "segmenter failed on row 24" in second


def test_ranks_with_different_data_are_refused(run):
    assert all("same whole dataset" in seen["uneven"] for seen in run[2])


def test_an_extended_model_shards_and_a_sharded_one_is_refused(run):
    assert all(seen["sharded_row_moved"] and "already sharded" in seen["sharded"] for seen in run[2])


def test_fsdp2_trains_the_new_rows_and_resumes_from_a_sharded_checkpoint(tmp_path):
    launch(Path(__file__).with_name("fsdp_script.py"), tmp_path)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_bytes()) for rank in (0, 1))
    assert first == second and len(first) == 4
    for name, (whole, resumed) in first.items():
        assert whole == resumed and whole["sharded"] and whole["start"] not in whole["end"]
        assert all(whole["moved"][-whole["num_new"] :])
        if "lora=True" not in name:  # Under LoRA, the untrained [MASK] row before them trains too.
            assert not any(whole["moved"][: -whole["num_new"]])
        assert len(list((tmp_path / name / "checkpoint-2/pytorch_model_fsdp_0").glob("*.distcp"))) == 2


@pytest.mark.parametrize("way", ["DDP", "FSDP2", "DeepSpeed ZeRO-3"])
def test_a_model_that_was_extended_first_gives_the_same_logits_after_loading_and_export(way, tmp_path):
    if "DeepSpeed" in way and not DEEPSPEED.is_dir():
        pytest.skip("`make test` installs DeepSpeed")
    tokenizer = make_tokenizer("bpe")
    model = make_model(tokenizer, tied=True)
    first = extend(LOSSY, tokenizer, model).new_tokens[0].id
    for part in tokenizer, model:
        part.save_pretrained(tmp_path / "base")
    launch(Path(__file__).with_name("sharded_script.py"), tmp_path, way, path=[DEEPSPEED] if "DeepSpeed" in way else [])
    for name, result in ("lora=False", "lora=False"), ("lora=True", "merged"):
        assert_reloads_and_exports(tmp_path / name, type(model), torch.load(tmp_path / f"{name}.pt"))
        trained = type(model).from_pretrained(tmp_path / result).lm_head.weight
        assert (trained != model.lm_head.weight)[first:].any(dim=1).all()

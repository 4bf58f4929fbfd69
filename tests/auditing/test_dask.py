"""A Dask DataFrame gives what one process gives, on real worker processes."""

import os
import signal
from pathlib import Path

import pytest
from datasets import Dataset
from helpers import CLEAN, LOSSY, make_tokenizer, python, round_trip

from vocab_extender import VocabExtenderError, audit, extend, propose

dd, distributed = pytest.importorskip("dask.dataframe"), pytest.importorskip("distributed")
pd = pytest.importorskip("pandas")
TEXTS = [f"{text} {'ab' * (index % 7)}" if index % 50 else None for index, text in enumerate((CLEAN + LOSSY) * 150)]
COLUMNS = {"text": TEXTS, "id": [f"ø{index}" for index in range(len(TEXTS))], "n": range(len(TEXTS))}
pytestmark = pytest.mark.xdist_group("dask")


def frame():
    return dd.from_pandas(pd.DataFrame(COLUMNS), npartitions=19)


def results(data, **options):
    tokenizer, options = make_tokenizer("unigram"), {"sample_size": 100} | options
    plan = propose(data, tokenizer, compress=5, **options)
    return audit(data, tokenizer, **options).to_dict(), plan, plan.after.to_dict()


@pytest.mark.parametrize("options", [{}, {"max_rows": 333}, {"sample_size": None, "columns": "text"}])
def test_counts_and_plans_equal_those_of_one_process(options):
    assert results(frame(), **options) == results(Dataset.from_dict(COLUMNS), **options)


def test_one_column_of_a_frame_is_read_like_the_frame(tokenizer):
    assert audit(frame().text, tokenizer).to_dict() == audit(frame()[["text"]], tokenizer).to_dict()


def test_empty_partitions_are_no_obstacle(tokenizer):
    data = frame()
    assert extend(data[data.n > 900], tokenizer).before.num_rows == 299 and round_trip(tokenizer, "ñ") == "ñ"


@pytest.mark.parametrize("broken", [0, 7])
def test_a_partition_that_cannot_be_read_is_named(tmp_path, broken):
    frame().to_parquet(tmp_path)
    data = dd.read_parquet(tmp_path)
    (tmp_path / f"part.{broken}.parquet").write_bytes(b"not parquet")
    with pytest.raises(VocabExtenderError, match=f"Partition {broken} of"):
        audit(data, make_tokenizer("bpe"))


@pytest.mark.slow
def test_two_workers_give_the_same_when_one_is_killed_midway(tmp_path):
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    only_here = {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(**settings, **only_here) as cluster, distributed.Client(cluster):
        folder = str(tmp_path)

        def dying(part):
            mark = Path(folder, str(len(os.listdir(folder))))
            if 600 in part.n.values and not mark.touch() and mark.name == "1":  # The first read only counts rows.
                os.kill(os.getpid(), signal.SIGKILL)
            return part

        found = results(frame().map_partitions(dying, meta=frame()._meta))
    assert found == results(Dataset.from_dict(COLUMNS)) and (tmp_path / "2").exists()


@pytest.mark.slow
def test_the_recipe_writes_a_plan(tmp_path):
    frame().to_parquet(tmp_path / "data")
    make_tokenizer("bpe").save_pretrained(tmp_path / "tok")
    recipe = Path(__file__).parents[2] / "recipes/with_dask.py"
    assert "would be added" in python(recipe, "data", "--tokenizer", "tok", "--workers", 1, cwd=tmp_path)
    assert (tmp_path / "plan.json").exists()

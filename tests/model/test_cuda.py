"""These need a GPU, and neither `datasets` nor a download."""

import copy

import pytest
import torch
from helpers import make_model, make_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

from vocab_extender import NewToken
from vocab_extender._utils.undo import all_or_nothing
from vocab_extender.model.edit import ModelEdit
from vocab_extender.planning.plan import RowPlan
from vocab_extender.tokenizer.record import Round

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def grow(model):
    size = model.config.vocab_size
    pieces = [(3, 4, 5), (3, 4, 5), (9,), tuple(range(10, 26)), tuple(range(4, 20))]
    bases = ["spelling", "spelling", "description", "usage", "usage"]
    tokens = [NewToken(f"t{i}", size + i, 1, *start) for i, start in enumerate(zip(pieces, bases, strict=True))]
    with all_or_nothing() as undo:
        plan = RowPlan((Round(tuple(tokens), {}),), size + len(tokens), frozenset(token.id for token in tokens))
        ModelEdit(model, plan).commit(undo)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tied", [True, False])
def test_rows_equal_the_cpus(dtype, tied):
    on_cpu = make_model(make_tokenizer("bpe"), tied).to(dtype)
    on_gpu = copy.deepcopy(on_cpu).cuda()
    grow(on_cpu)
    grow(on_gpu)
    assert all(parameter.is_cuda for parameter in on_gpu.parameters())
    torch.testing.assert_close(on_gpu.state_dict(), on_cpu.state_dict(), check_device=False)


def test_no_matrix_visits_the_host():
    on_host = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            from_gpu = any(torch.is_tensor(item) and item.is_cuda for item in args)
            if from_gpu and torch.is_tensor(result) and not result.is_cuda:
                on_host.append(function)
            return result

    model = make_model(make_tokenizer("bpe")).cuda()
    with Watch():
        grow(model)
        assert not on_host
        model.lm_head.weight.cpu()
    assert on_host, "the watch must notice a copy"

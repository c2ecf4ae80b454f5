"""A model in shared memory stays there, so that every process sees all of each write."""

import ctypes

import pytest
import torch
from torch.nn.utils import prune

import sparsekit as sk

from ...helpers import converted_names, mlp, reasons

X = torch.ones(256)
pytestmark = pytest.mark.filterwarnings("ignore:.*may write to their shared memory")


def elsewhere(model):
    """Its state as another process has it: the same memory, through tensors that no count sees."""
    return {
        name: torch.frombuffer(memory_of(tensor), dtype=tensor.dtype).view(tensor.shape)
        for name, tensor in model.state_dict().items()
    }


def memory_of(tensor):
    assert tensor.is_shared()
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "share",
    [
        lambda model: model.share_memory(),
        lambda model: sk.convert(model).share_memory(),
        lambda model: sk.convert(model.share_memory()),
    ],
)
@pytest.mark.slow
def test_load_updates_every_tensor_in_place(share, dtype, tmp_path):
    sk.save(saved := mlp().to(dtype), tmp_path / "model.safetensors")
    model = share(mlp())
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    other = elsewhere(model)
    sk.load(model, tmp_path / "model.safetensors")
    torch.testing.assert_close(model(X), saved.float()(X))
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == addresses
    torch.testing.assert_close(other, dict(saved.state_dict()), rtol=0, atol=0)


def test_convert_goes_on_seeing_another_processs_writes():
    model = mlp().share_memory()
    other = elsewhere(model)
    with pytest.warns(sk.SparsekitWarning, match="3 of the layers.*copy.deepcopy"):
        sk.convert(model)
    sk.convert(model, rows=4)(X)
    assert "held elsewhere" in model[4].plan(1).reason
    other["4.weight"].zero_()
    assert torch.equal(model(X), model[4].bias)


def test_a_masked_layer_is_left():
    prune.identity((model := mlp())[0], "weight")
    assert converted_names(sk.convert(model.share_memory())) == ["2", "4"]
    assert "shared memory" in reasons(model)["0"]

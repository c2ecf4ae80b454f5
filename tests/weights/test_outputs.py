import pytest
import torch

from sparsekit.weights import outputs

SHAPE = 512, 1024


@pytest.fixture(autouse=True)
def empty_pool(monkeypatch):
    monkeypatch.setattr(outputs, "_kept", [])


@pytest.mark.parametrize(
    "hold", [lambda y: y, lambda y: y[3:], torch.to_dlpack, lambda y: y.untyped_storage()]
)
def test_memory_is_used_again_only_once_nothing_holds_it(hold):
    make = outputs.maker(SHAPE, torch.float32)
    first = make()
    address, held = first.data_ptr(), hold(first)
    del first
    second = make()
    assert second.data_ptr() != address
    del held
    assert make().data_ptr() == address


@pytest.mark.parametrize(
    "change", [torch.Tensor.share_memory_, torch.Tensor.numpy, lambda y: y.resize_(1024, 1024)]
)
def test_a_result_is_an_ordinary_tensor_and_is_not_reused_once_shared_or_resized(change):
    make = outputs.maker(SHAPE, torch.float32)
    change(make())
    y = make()
    assert (y.is_shared(), y.untyped_storage().nbytes(), y._base) == (False, y.nbytes, None)
    assert y.untyped_storage().resizable()


def test_what_is_kept_is_bounded():
    for rows in range(4000, 4012):
        outputs.maker((rows, 1024), torch.float32)()
    assert outputs.MOST_KEPT / 2 < sum(map(len, outputs._kept)) <= outputs.MOST_KEPT

"""Arguments that change after they were read, in each framework whose tensors can change."""

import pytest
import torch

import instride
from support import frameworks
from support.frameworks import ints, randn

pytestmark = pytest.mark.filterwarnings("ignore::instride.LayoutWarning")

F32 = torch.float32


def mutable(params):
    return [param for param in params if not param.values[0][0].is_immutable]


@pytest.fixture(params=mutable(frameworks.ALL))
def fw(request):
    return frameworks.start(request)


@pytest.fixture(params=frameworks.WITH_AUTOGRAD)
def autograd(request):
    return frameworks.start(request)


@pytest.fixture(params=frameworks.only(frameworks.Paddle))
def paddle_driver(request):
    return frameworks.start(request)


def assert_follows(fw, w, change):
    x, weight = (
        fw.put(randn(8, 64, dtype=F32).to(fw.get(w).dtype)),
        instride.quantize_weight(w, "mxfp8"),
    )
    old = fw.get(instride.matmul(x, weight.forward))
    change()
    expected = fw.get(instride.matmul(x, instride.quantize_weight(w, "mxfp8").forward))
    assert not torch.equal(old, expected)
    with pytest.warns(RuntimeWarning, match="call update"):
        assert torch.equal(fw.get(instride.matmul(x, weight)), expected)
    assert torch.equal(fw.get(instride.matmul(x, weight.update().forward)), expected)


def test_a_quantised_weight_follows_its_tensor(fw):
    w = fw.put(randn(64, 48))
    assert_follows(fw, w, lambda: instride.matmul(*fw.put((randn(64, 8), randn(8, 48))), out=w))


def test_an_unchanged_weight_on_the_cpu_is_not_quantised_again(fw, recwarn):
    if fw.on_gpu:
        pytest.skip("CuPy leaves no sign of a write, and PyTorch has its own test")
    x, w = fw.put((randn(8, 48), randn(64, 48)))
    weight = instride.quantize_weight(w, "mxfp8")
    weight.backward.scales = weight.backward.scales * 0
    assert fw.get(instride.matmul(x, weight.T)).abs().max() < 1e-30
    assert not [each for each in recwarn if each.category is RuntimeWarning]


def test_numpy_changes_one_element_of_a_reversed_view():
    fw = frameworks.NumPy(on_gpu=False)
    w = fw.put(randn(64, 96, dtype=F32))[::-1, ::2]
    for place in ((0, 0), (63, 47), (0, 47), (63, 0)):
        assert_follows(fw, w, lambda place=place: w.__setitem__(place, 50.0))


def paddle_writes(paddle):
    def step(x):
        x.stop_gradient = False
        x.sum().backward()
        paddle.optimizer.SGD(1.0, parameters=[x]).step()

    return {
        "scale_": lambda x: x.detach().scale_(2),
        "set_value": lambda x: x.set_value(x.numpy() * 2),
        "copy_": lambda x: x.detach().copy_(x.detach() * 2),
        "step": step,
    }


@pytest.mark.parametrize("write", paddle_writes(None))
def test_paddles_own_writes_to_a_weight(paddle_driver, write):
    paddle = paddle_driver.module
    w = paddle.create_parameter([64, 48], "float32")
    assert_follows(paddle_driver, w, lambda: paddle_writes(paddle)[write](w))


def test_a_window_that_is_a_list(autograd):
    def gradient(changes):
        def attend(q):
            window = [1, 0]
            out = instride.attention(q, q, q, window=window, deterministic=True)
            if changes:
                window[:] = None, None
            return (out,)

        q = autograd.put(randn(1, 16, 2, 64))
        return autograd.get(autograd.gradients(attend, {"q": q}, (q,))["q"])

    assert torch.equal(gradient(True), gradient(False))


@pytest.mark.parametrize("name", ["seqlens_k", "seed"])
@pytest.mark.parametrize("write", ["add_", "set_value", "copy_", "fill_", "item"])
def test_paddle_changes_metadata_before_backward(paddle_driver, name, write):
    fw = paddle_driver
    writes = {
        "add_": lambda x: x.add_(x),
        "set_value": lambda x: x.set_value(x.numpy() * 2),
        "copy_": lambda x: x.copy_(x + x),
        "fill_": lambda x: x.fill_(9),
        "item": lambda x: x.__setitem__(0, 9),
    }

    def gradient(change):
        def attend(q):
            metadata = fw.put({"seqlens_k": ints(5), "seed": ints(3).long()})
            out = instride.attention(q, q, q, dropout=0.5, **metadata)
            change(metadata[name])
            return (out,)

        q = fw.put(randn(1, 16, 2, 8, dtype=F32))
        return fw.get(fw.gradients(attend, {"q": q}, (q,))["q"])

    expected = gradient(lambda _: None)
    try:
        assert torch.equal(gradient(writes[write]), expected)
    except OSError as error:
        assert "changed in place" in str(error)

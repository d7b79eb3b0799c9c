"""A public function's signature must agree with the table of operations."""

import inspect
import traceback

import pytest

import instride
from instride._operation import reorder
from instride._ops.binding import bound


def declared(change):
    """`topk`'s signature, with its list of parameters changed."""

    def topk(): ...

    parameters = dict(inspect.signature(instride.topk).parameters)
    change(parameters)
    topk.__signature__ = inspect.Signature(parameters.values())
    return topk


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda p: p.pop("engine"), "engine"),
        (lambda p: p.update(engine=p["engine"].replace(default="cpu")), "engine"),
        (lambda p: p.update(lengths=p["lengths"].replace(name="sizes")), "sizes"),
    ],
)
def test_a_signature_that_differs_from_the_table_is_refused(change, named):
    with pytest.raises(TypeError, match=f"instride.topk and the table differ in .'{named}'"):
        bound("values", "indices")(declared(change))


def test_a_traceback_shows_the_written_body():
    with pytest.raises(TypeError) as caught:
        instride.topk([1.0], 1)
    assert 'adapter_for(scores, "scores")' in "".join(traceback.format_tb(caught.tb))


def test_reorder():
    assert reorder(("a", "b", "a"), ("b", "c", "a"))(1, 2, 3) == (2, None, 1)
    assert reorder(("a", "b"), ("b",))(1, 2) == (2,)

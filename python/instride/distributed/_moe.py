"""A mixture of experts that are divided between ranks: tokens go to them by all-to-all."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

import instride

from .._torch_arguments import autocast, check_tensor
from ._peers import Peers, untraced


@untraced
def moe(
    x: Tensor,
    w1: Any,
    w2: Any,
    expert_ids: Tensor,
    expert_weights: Tensor | None,
    *,
    group: ProcessGroup | None = None,
    max_tokens: int | None = None,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    activation: str = "swiglu",
    interleave: int | None = None,
    limit: float | None = None,
    precision: str | None = None,
    out: Tensor | None = None,
    engine: str | None = None,
) -> Tensor:
    """Computes `instride.moe` for this rank's tokens, with the experts of all the ranks.

    Every rank of the group calls it with the same types and options, and each runs backward if one
    does. Only T may differ, and it may be 0. The options that are not listed here are those of
    `instride.moe`.

    Args:
        x: (T, H), this rank's tokens.
        w1, w2, b1, b2: This rank's G experts: rank r holds those from r * G on. Their gradients are
            summed over the tokens of all the ranks.
        expert_ids: (T, k). Ids outside [0, n * G) are skipped.
        group: The n ranks that share the experts. The default is all.
        max_tokens: A bound on every rank's T. With it, that many rows go to every rank and the host
            never waits. Without it only the rows that are needed go, and it waits once for their
            number. No token is dropped either way.

    Returns:
        `out`, (T, H).

    Raises:
        What `instride.moe` does, before anything is sent.
    """
    check_tensor("x", x)
    if out is None:
        x, w1, w2 = autocast(x, w1, w2)
    options: dict[str, Any] = {"b1": b1, "b2": b2, "precision": precision, "engine": engine}
    options |= {"activation": activation, "interleave": interleave, "limit": limit}
    instride.explain(instride.moe, x, w1, w2, expert_ids, expert_weights, out=out, **options)
    peers, experts, tokens = Peers(group), w1.shape[0], len(x)

    ids = expert_ids.clamp(-1, peers.size * experts).int()
    travelling = [x] if expert_weights is None else [x, expert_weights]
    if max_tokens is not None:
        _check_bound(max_tokens, tokens)
        if tokens < max_tokens:
            padding = 0, 0, 0, max_tokens - tokens
            ids, travelling = pad(ids, padding, value=-1), [pad(t, padding) for t in travelling]

    route = _Route(peers, ids, experts, exact=max_tokens is None)
    parameters = [w.weight if isinstance(w, instride.QuantizedWeight) else w for w in (w1, w2)]
    rows, *weights = _Dispatch.apply(  # type: ignore[no-untyped-call]
        route, len(travelling), *travelling, *parameters, b1, b2
    )
    if out is not None:
        options["out"] = torch.empty_like(rows)  # Which turns autocast off.
    # Each choice is a token of its own here, so that this call rounds no sum over experts.
    probs = route.of_entries(weights[0]) if weights else None
    rows = instride.moe(rows, w1, w2, route.ids, probs, **options)
    result: Tensor = _Combine.apply(route, rows)  # type: ignore[no-untyped-call]
    if len(result) > tokens:
        result = result[:tokens]
    return result if out is None else out.copy_(result)


def _check_bound(max_tokens: object, tokens: int) -> None:
    if not isinstance(max_tokens, int) or isinstance(max_tokens, bool):
        raise TypeError(f"max_tokens must be an int or None, not {type(max_tokens).__name__}")
    if max_tokens < tokens:
        raise ValueError(f"max_tokens is {max_tokens}, but x has {tokens} tokens")


class _Route:
    """Rows leave in order of rank and then of token. `combine` is the transpose of `dispatch`.

    An entry is one choice of a token that has arrived. Those of this rank's experts come first.
    """

    def __init__(self, peers: Peers, ids: Tensor, experts: int, exact: bool) -> None:
        """`ids` lie in [-1, n * experts], and both ends mean no expert."""
        self.peers = peers
        ranks, (tokens, choices) = peers.size, ids.shape
        owners = ids.T.long() // max(experts, 1) + 1
        entries = owners.new_zeros((ranks + 2, tokens))
        entries = entries.scatter_add_(0, owners, torch.ones_like(owners))[1:-1]
        wanted = entries > 0

        if exact:
            order, places = _compaction(wanted)
            counts = torch.stack([wanted.sum(1), entries.sum(1)], 1)
            self.sent, _, self.received, taken = torch.cat(
                [counts, peers.swap(counts)], 1
            ).T.tolist()
        else:
            order = places = torch.arange(ranks * tokens, device=ids.device)
            self.sent = self.received = [tokens] * ranks
            taken = [tokens * choices] * ranks
        total = sum(self.sent)
        self.tokens = order[:total] % max(tokens, 1)

        # Each token's rows among those that come back. One more, of zeros, fills the gaps.
        self.places = places.view(ranks, tokens).masked_fill(~wanted, total).T
        if choices < ranks:
            self.places = self.places.sort(1).values[:, :choices]

        ids = self.dispatch(ids) - peers.rank * experts
        is_own = (ids >= 0) & (ids < experts)
        order, places = _compaction(is_own)
        self.entries = order[: sum(taken)]
        self.entry_places = places.view_as(ids).masked_fill(~is_own, sum(taken))
        self.ids = self.of_entries(ids)

    def dispatch(self, x: Tensor) -> Tensor:
        return self.peers.exchange(x.index_select(0, self.tokens), self.sent, self.received)

    def combine(self, rows: Tensor) -> Tensor:
        """Gathers and sums in a fixed order, where scattering would need atomics."""
        rows = self.peers.exchange(rows, self.received, self.sent, spare=1)
        return rows[self.places].sum(1)

    def of_entries(self, x: Tensor) -> Tensor:
        """One column, from the k of the rows that have arrived."""
        return x.flatten().index_select(0, self.entries)[:, None]

    def to_entries(self, x: Tensor) -> Tensor:
        """Sends the tokens' rows, and gives each entry its token's."""
        return self.dispatch(x).index_select(0, self.entries // max(self.entry_places.size(1), 1))

    def from_entries(self, rows: Tensor) -> Tensor:
        """The transpose of `to_entries`. Each rank's sum travels in float32."""
        sums = pad(rows, (0, 0, 0, 1))[self.entry_places].sum(1, dtype=torch.float32)
        return self.combine(sums).to(rows.dtype)


def _compaction(kept: Tensor) -> tuple[Tensor, Tensor]:
    """The flat indices with the kept ones first, and each kept element's place among them."""
    kept = kept.flatten()
    return (~kept).to(torch.uint8).argsort(stable=True), kept.cumsum(0) - 1


class _Dispatch(torch.autograd.Function):
    """Sends x, and its weights if `count` is 2. One node gives every rank's backward one order.

    The others are the experts' parameters. They bring a rank into backward's exchanges even if its
    own tokens need no gradient, as the empty tensor of a rank that has none may not.
    """

    @staticmethod
    def forward(ctx: Any, route: _Route, count: int, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.route, ctx.others = route, len(inputs) - count
        return route.to_entries(inputs[0]), *map(route.dispatch, inputs[1:count])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, drows: Tensor, *dweights: Tensor) -> tuple[Tensor | None, ...]:
        dx = ctx.route.from_entries(drows)
        return None, None, dx, *map(ctx.route.combine, dweights), *[None] * ctx.others


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, rows: Tensor) -> Tensor:
        ctx.route = route
        return route.from_entries(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[None, Tensor]:
        return None, ctx.route.to_entries(dout)

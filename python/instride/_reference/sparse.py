"""The plain formulas of the sparse family, in any precision.

A formula takes a run of rows, and the arguments of the public function by name.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .formulas import EXACT, Precision

VALUE_SIZE = 512
BAD_INDEX = -1_999_999_999
_HUGE_LSE = 1024  # From here on, backward takes the softmax again.
_FLOAT32 = torch.finfo(torch.float32).eps
_RUN_ELEMENTS = 1 << 24
_BY_ROW = {
    *("q", "index_q", "q_scales", "weights", "indices", "lengths", "starts", "ends"),
    *("out", "lse", "dout", "dlse", "dscores", "scores"),
}
_SUMS = {"dkv", "dk", "dsinks", "loss"}

Results = dict[str, Tensor]


def of_rows(arguments: Mapping[str, Any], rows: Tensor | slice) -> dict[str, Any]:
    """The arguments of the same call with only these rows."""
    return {n: x[rows] if n in _BY_ROW and x is not None else x for n, x in arguments.items()}


def _bad_limits(arguments: Mapping[str, Any]) -> Tensor:
    """Whether each row's length or range is bad. None is where there is nothing to choose."""
    rows, keys = _rows_and_keys(arguments)
    indices = arguments.get("indices")
    count = len(keys) if indices is None else indices.shape[1]
    starts, ends = arguments.get("starts"), arguments.get("ends")
    ends = arguments.get("lengths") if ends is None else ends
    most = max(count, len(keys))
    starts = rows.new_zeros(len(rows), dtype=torch.int64) if starts is None else starts
    ends = torch.full_like(starts, most) if ends is None else ends
    bad: Tensor = ((starts < 0) | (starts > ends) | (ends > most)) & (count > 0)
    return bad


def _slots(arguments: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Each slot's index, and whether it counts. A row with bad limits has every slot."""
    rows, keys = _rows_and_keys(arguments)
    indices = arguments.get("indices")
    count = len(keys) if indices is None else indices.shape[1]
    slots = torch.arange(count, device=keys.device).expand(len(rows), -1)
    counts = torch.ones_like(slots, dtype=torch.bool)
    for name, keeps in [("starts", torch.ge), ("ends", torch.lt), ("lengths", torch.lt)]:
        if (limit := arguments.get(name)) is not None:
            counts &= keeps(slots, limit[:, None])
    return slots if indices is None else indices.long(), counts | _bad_limits(arguments)[:, None]


def valid_slots(arguments: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Each slot's key, and whether the slot is valid. With no indices, slot j has key j."""
    index, counts = _slots(arguments)
    valid = counts & (index >= 0) & (index < len(_rows_and_keys(arguments)[1]))
    return index.where(valid, 0), valid


def bad_rows(arguments: Mapping[str, Any]) -> Tensor:
    """Whether each row has a bad length, range or index, and so is NaN."""
    index, counts = _slots(arguments)
    return _bad_limits(arguments) | (counts & (index == BAD_INDEX)).any(1)


def reached_keys(arguments: Mapping[str, Any]) -> Tensor:
    """Whether some valid slot names each key."""
    index, valid = valid_slots(arguments)
    count = len(_rows_and_keys(arguments)[1])
    return valid.new_zeros(count + 1).index_fill_(0, index.where(valid, count).flatten(), True)[:-1]


def _rows_and_keys(arguments: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    return arguments["q"], arguments["kv" if "kv" in arguments else "k"]


class _Run:
    """Some rows of a call. With `noise`, a formula gives what float32 leaves open in its results.

    The plain formula can be exact by luck, as where one key makes two equal terms cancel. A kernel
    sums each term apart, recomputes probabilities from a float32 logarithm, and may see either
    sign in a dot product that is within rounding of 0.
    """

    def __init__(self, arguments: Mapping[str, Any], rounded: Precision, rows: int, noise: bool):
        self.rounded, self.all_rows, self.noise = rounded, rows, noise
        self.sum_type = torch.promote_types(rounded.storage, torch.float32)
        self.index, valid = valid_slots(arguments)
        self.hidden = ~valid[:, None]  # Broadcasts to (rows, heads, slots).
        self.bad = bad_rows(arguments)[:, None, None]

    def spoil(self, x: Tensor) -> Tensor:
        """NaN in the bad rows of (rows, heads or 1, anything)."""
        return x.masked_fill(self.bad, math.nan)

    def gather(self, keys: Tensor) -> Tensor:
        """(rows, slots, columns), with zeros in the invalid slots."""
        if not len(keys):
            return keys.new_zeros((*self.index.shape, keys.shape[1]))
        return keys[self.index].masked_fill_(self.hidden.mT, 0)

    def scatter(self, terms: Tensor, keys: int) -> Tensor:
        sums = terms.new_zeros((keys + 1, terms.shape[2]), dtype=torch.float64)
        index = self.index.masked_fill(self.hidden[:, 0], keys)
        return sums.index_add_(0, index.flatten(), terms.flatten(0, 1).double())[:-1]

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return self.rounded(a.to(self.sum_type) @ b.to(self.sum_type))

    def logits(self, q: Tensor, keys: Tensor, scale: float) -> Tensor:
        z = self.rounded(self.dot(self.rounded(q), keys.mT) * scale)
        return z.masked_fill(self.hidden, -math.inf)

    def probabilities(self, z: Tensor, lse: Tensor) -> Tensor:
        """Recomputed from `lse`. Where that is infinite they are 0."""
        p = (z.to(self.sum_type) - lse).exp().clamp(max=1)
        return self.rounded(p).masked_fill(lse.isinf(), 0)


def _scale(scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _norm(x: Tensor) -> Tensor:
    return x.double().square().sum(-1, keepdim=True).sqrt()


def _attention(
    run: _Run, q: Tensor, kv: Tensor, sinks: Any = None, scale: Any = None, **_: Any
) -> Results:
    rounded = run.rounded
    keys = rounded(run.gather(kv))
    z = run.logits(q, keys, _scale(scale, q))
    lse = run.spoil(z.to(run.sum_type).logsumexp(-1, keepdim=True))
    total = lse if sinks is None else lse.logaddexp(rounded(sinks).to(lse.dtype)[:, None])
    p = run.probabilities(z, total)
    if run.noise:
        in_z = _FLOAT32 * (1 + lse.nan_to_num(0, 0, 0).abs())
        return {"out": in_z * p @ keys[..., :VALUE_SIZE].abs(), "lse": in_z[..., 0]}
    return {"out": run.dot(p, keys[..., :VALUE_SIZE]), "lse": rounded(lse[..., 0])}


def _attention_backward(
    run: _Run, dout: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor,
    dlse: Any = None, sinks: Any = None, scale: Any = None, **_: Any,
) -> Results:  # fmt: skip
    rounded, scale = run.rounded, _scale(scale, q)
    q, dout, keys = rounded(q), rounded(dout), rounded(run.gather(kv))
    values, z = keys[..., :VALUE_SIZE], run.logits(q, keys, scale)
    lse = run.spoil(lse.to(run.sum_type).masked_fill(lse == math.inf, -math.inf)[..., None])
    # Logits count from here, since a huge lse has lost the log of the count of keys.
    origin = torch.zeros_like(lse)
    huge = lse.isfinite() & (lse.abs() >= _HUGE_LSE)
    if huge.any():
        origin = origin.where(~huge, z.amax(-1, keepdim=True))
        z = z - origin
        lse = lse.where(~huge, z.logsumexp(-1, keepdim=True))
    total = lse
    if sinks is not None:
        sinks = sinks.to(run.sum_type)[:, None] - origin
        total = total.logaddexp(sinks)
    p = run.probabilities(z, total)
    delta = rounded((dout.to(run.sum_type) * out.to(run.sum_type)).sum(-1, keepdim=True))
    dz = rounded(p * rounded(run.dot(dout, values.mT) - delta))
    pull = torch.zeros_like(dz)
    if dlse is not None:
        pull = rounded(run.probabilities(z, lse) * rounded(dlse)[..., None])
    dz = rounded(rounded(dz + pull) * scale)
    sink_p = None if sinks is None else run.probabilities(sinks, total)
    if run.noise:
        in_p = (_FLOAT32 * (1 + (origin + total).nan_to_num(0, 0, 0).abs())).clamp(max=1)
        in_delta = _FLOAT32 * (_norm(dout) * _norm(out) + delta.abs())
        in_dp = _FLOAT32 * _norm(dout) * _norm(values).mT
        dz = abs(scale) * p * (in_delta + in_dp) + in_p * (dz.abs() + (scale * pull).abs())
        p, delta = in_p * p, -(in_delta + in_p * delta.abs())
        q, dout, keys = q.abs(), dout.abs(), keys.abs()

    terms = run.dot(dz.mT, q)
    terms[..., :VALUE_SIZE] += run.dot(p.mT, dout)
    results = {"dq": run.dot(dz, keys), "dkv": run.scatter(terms, len(kv))}
    if sink_p is not None:
        results["dsinks"] = -rounded(sink_p * delta).double().sum((0, 2))
    return results


def _decoded(x: Tensor) -> Tensor:
    """E4M3 data as bfloat16, which holds them exactly. Other types stay."""
    return x.view(torch.float8_e4m3fn).bfloat16() if x.element_size() == 1 else x


def _checked(scales: Tensor) -> Tensor:
    return scales.masked_fill(scales.signbit(), math.nan)


class _Indexer:
    """The scores of a run's slots, (rows, 1, slots), and their gradients."""

    def __init__(
        self, run: _Run, q: Tensor, k: Tensor, weights: Tensor, scale: float = 1,
        q_scales: Any = None, k_scales: Any = None, **_: Any,
    ) -> None:  # fmt: skip
        rounded = run.rounded
        self.run, self.scale, self.key_count, self.dtype = run, scale, len(k), q.dtype
        self.q, self.keys = rounded(_decoded(q)), rounded(run.gather(_decoded(k)))
        self.weights = rounded(weights)[..., None]
        self.u = run.dot(self.q, self.keys.mT)
        if q_scales is not None:
            self.u = rounded(self.u * rounded(_checked(q_scales))[..., None])
        if k_scales is not None:
            self.u = rounded(self.u * rounded(run.gather(_checked(k_scales)[:, None])).mT)
        scores = rounded(run.dot(self.weights.mT, self.u.relu()) * scale)
        self.scores = run.spoil(scores.masked_fill(run.hidden, -math.inf))

    def in_u(self) -> Tensor:
        return _FLOAT32 * _norm(self.q) * _norm(self.keys).mT

    def in_scores(self) -> Tensor:
        return abs(self.scale) * self.weights.abs().mT @ (_FLOAT32 * self.u.relu())

    def gradients(self, dscores: Tensor) -> Results:
        rounded = self.run.rounded
        dscores = rounded(rounded(dscores.masked_fill(self.run.hidden, 0)) * self.scale)
        m = self.run.spoil(rounded(dscores * self.weights).masked_fill(self.u <= 0, 0))
        return self._products(m, self.q, self.keys, self.run.dot(self.u.relu(), dscores.mT))

    def gradient_noise(self, dscores: Tensor, in_dscores: Tensor) -> Results:
        size, noise = (
            (x.masked_fill(self.run.hidden, 0) * self.scale).abs() for x in (dscores, in_dscores)
        )
        either_sign = (self.u != 0) & (self.u.abs() <= self.in_u())
        m = self.weights.abs() * (noise * (self.u > 0) + size * either_sign)
        # dweights may be float32 and have few elements: a small sample of its terms' roundings.
        roundings = torch.finfo(self.dtype).eps / 2 * _norm(self.u.relu() * size)
        dweights = self.u.relu() @ noise.mT + roundings
        return self._products(m, self.q.abs(), self.keys.abs(), dweights)

    def _products(self, m: Tensor, q: Tensor, keys: Tensor, dweights: Tensor) -> Results:
        dk = self.run.scatter(self.run.dot(m.mT, q), self.key_count)
        return {"dq": self.run.dot(m, keys), "dk": dk, "dweights": self.run.spoil(dweights)[..., 0]}


def _scores(run: _Run, **arguments: Any) -> Results:
    indexer = _Indexer(run, **arguments)
    return {"out": (indexer.in_scores() if run.noise else indexer.scores)[:, 0]}


def _scores_backward(run: _Run, dscores: Tensor, **arguments: Any) -> Results:
    indexer, dscores = _Indexer(run, **arguments), dscores[:, None]
    if run.noise:
        return indexer.gradient_noise(dscores.double(), _FLOAT32 * dscores.double())
    return indexer.gradients(dscores)


def _loss(
    run: _Run, index_q: Tensor, index_k: Tensor, weights: Tensor, q: Tensor, kv: Tensor,
    lse: Tensor, dloss: Any = None, scale: float = 1, attention_scale: Any = None, **_: Any,
) -> Results:  # fmt: skip
    """With `dloss`, the gradients. A row whose target is all zeros adds nothing."""
    rounded, indexer = run.rounded, _Indexer(run, index_q, index_k, weights, scale)
    lse = lse.to(run.sum_type)[..., None]
    z = run.logits(q, rounded(run.gather(kv)), _scale(attention_scale, q))
    z = (z.to(run.sum_type) - lse).masked_fill(lse.isinf(), -math.inf)
    # Any offset gives the same target, and this one keeps its terms in range.
    offset = z.logsumexp((1, 2), keepdim=True) if z.numel() else z.new_zeros(())
    target = rounded(run.probabilities(z, offset).to(run.sum_type).sum(1, keepdim=True))
    total = rounded(target.to(run.sum_type).sum(-1, keepdim=True))
    idle = run.hidden | (total == 0)
    target = rounded(target / total).masked_fill(idle, 0)
    log_p = rounded(indexer.scores.to(run.sum_type).log_softmax(-1)).masked_fill(idle, 0)
    log_target = rounded(target.log()).masked_fill(target == 0, 0)
    p = rounded(log_p.exp()).masked_fill(idle, 0)

    in_logs = None
    if run.noise:
        sizes = lse.nan_to_num(0, 0, 0).abs().mean(1, keepdim=True) + log_p.abs() + log_target.abs()
        in_logs = _FLOAT32 * (1 + sizes) + indexer.in_scores()
    if dloss is None:
        terms = rounded(target * rounded(log_target - log_p))
        terms = (terms if in_logs is None else target * in_logs).double() / run.all_rows
        return {"loss": run.spoil(terms.sum(-1, keepdim=True)).sum(), "loss_terms": terms[:, 0]}
    factor = dloss.reshape(()).to(run.sum_type) / run.all_rows
    dscores = rounded(rounded(p - target) * factor)
    if in_logs is not None:
        return indexer.gradient_noise(dscores, (p + target) * in_logs * factor)
    return indexer.gradients(dscores)


_FORMULAS: dict[str, Callable[..., Results]] = {
    "sparse_attention": _attention,
    "sparse_attention_backward": _attention_backward,
    "indexer_scores": _scores,
    "indexer_scores_backward": _scores_backward,
    "indexer_loss": _loss,
    "indexer_loss_backward": _loss,
}


@torch.no_grad()
def evaluate(
    function: str, arguments: Mapping[str, Any], rounded: Precision = EXACT, noise: bool = False
) -> Results:
    """The results of the public function of this name, and the (T, K) "loss_terms" of a "loss"."""
    q, keys = _rows_and_keys(arguments)
    slots = len(keys) if arguments.get("indices") is None else arguments["indices"].shape[1]
    step = max(1, _RUN_ELEMENTS // max(1, (slots + q.shape[1]) * q.shape[2]))
    parts: dict[str, list[Tensor]] = {}
    for first in range(0, max(len(q), 1), step):
        some = of_rows(arguments, slice(first, first + step))
        for name, x in _FORMULAS[function](_Run(some, rounded, len(q) or 1, noise), **some).items():
            if name in _SUMS and name in parts:
                parts[name][0] += x
            else:
                parts.setdefault(name, []).append(x)
    return {name: rounded(x[0]) if name in _SUMS else torch.cat(x) for name, x in parts.items()}


def topk(scores: Tensor, k: int, starts: Any = None, ends: Any = None) -> tuple[Tensor, Tensor]:
    """(values, indices) of the columns from `starts` up to `ends`, in the order of the indices."""
    limits = {"q": scores, "k": scores.mT, "starts": starts, "ends": ends}
    (_, valid), bad = valid_slots(limits), bad_rows(limits)[:, None]
    # NaN is above +inf, and what takes no part below -inf. Adding 0 turns -0 into 0.
    ranks = (scores.double() + 0).nan_to_num(2e300, 1e300, -1e300).where(valid, -math.inf)
    ranks, order = ranks.sort(descending=True, stable=True)
    end = scores.shape[1]
    indices = order.new_full((len(scores), k), end)
    indices[:, :end] = order[:, :k].masked_fill(ranks[:, :k].isinf(), end).sort().values
    padded = torch.cat([scores, scores.new_full((len(scores), 1), -math.inf)], 1)
    values, indices = padded.gather(1, indices), indices.masked_fill(indices == end, -1)
    return values.masked_fill(bad, math.nan), indices.masked_fill(bad, BAD_INDEX).int()

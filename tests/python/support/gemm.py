"""Makes calls of the GEMM family for an engine, lays them out in memory, and judges them."""

import collections
import copy
import itertools
import math
import random

import torch

import instride
from instride._frameworks.torch.direct import FRAMEWORK
from instride._operation import pack
from instride._reference import check_gemm, gemm_formula
from support.harness import GUARD, NAN, embed, guards_hold, same_bits

# Each form's function, inputs and outputs. The axes are m for rows or tokens, g for groups, h for
# H or K, i for I or N, j for the columns of c, k for a token's choices and e for all choices.
# A name with ? is optional.
_LAYER = "x:mh w1:ghj w2:gih b1?:gj b2?:gh"
_GRADIENTS = "dx:mh dw1:ghj dw2:gih db1?:gj db2?:gh"
_BY_OFFSETS, _BY_IDS = "offsets:g probs?:m", "expert_ids:mk expert_weights?:mk"
_FORMS = {
    "matmul": ("matmul", "a:mh b:hi", "out:mi"),
    "grouped_matmul": ("grouped_matmul", f"a:mh w:ghi bias?:gi {_BY_OFFSETS}", "out:mi"),
    "weight_gradient": ("grouped_matmul", f"a:hm w:mi {_BY_OFFSETS}", "out:ghi dbias?:gi"),
    "glu": ("grouped_glu", f"x:mh w1:ghj b1?:gj {_BY_OFFSETS}", "out:mi c?:mj"),
    "glu_backward": (
        "grouped_glu_backward",
        f"dout:mh w2:gih b2?:gh c:mj {_BY_OFFSETS}",
        "dc:mj a?:mi dprobs?:m",
    ),
    "mlp": ("grouped_mlp", f"{_LAYER} {_BY_OFFSETS}", "out:mh c?:mj"),
    "mlp_backward": (
        "grouped_mlp_backward",
        f"dout:mh {_LAYER} c:mj {_BY_OFFSETS}",
        f"{_GRADIENTS} dprobs?:m",
    ),
    "moe": ("moe", f"{_LAYER} {_BY_IDS}", "out:mh c?:ej"),
    "moe_backward": (
        "moe_backward",
        f"dout:mh {_LAYER} c:ej {_BY_IDS}",
        f"{_GRADIENTS} dexpert_weights?:mk",
    ),
}
FORMS = list(_FORMS)
# Apart from the others, since it is only a matmul with a bias.
_FORMS["linear"] = ("matmul", "a:mh b:hi bias:i", "out:mi")
MATMULS, MLPS, GROUPED = FORMS[:3], FORMS[3:], FORMS[1:]
ACTIVATIONS = ["swiglu", "swiglu_oai", "geglu", "srelu"]

SIDE_INPUTS = {"bias", "b1", "b2", "probs", "expert_weights"}
_OPERANDS = {"a", "b", "w", "x", "w1", "w2", "dout"}
_RETURNED = ["out", "dc", "dx", "dw1", "dw2"]
_NEEDS = {"db1": "b1", "db2": "b2", "dprobs": "probs", "dexpert_weights": "expert_weights"}

TRANSPOSED = {"transposed": True}
UNALIGNED = {"align": 1, "pad": 1, "shift": 1}
STRIDED = {"align": 1, "step": 2}


def _parse(text):
    return dict(word.replace("?", "").split(":") for word in text.split())


def optional_names(form):
    return [word.split("?")[0] for word in " ".join(_FORMS[form][1:]).split() if "?" in word]


def judge_gemm(results, function, arguments, exactly=False, **rule):
    """Small calls are judged on the CPU, where parallel workers do not wait for one another."""
    tensors = [x for x in (*results.values(), *arguments.values()) if torch.is_tensor(x)]
    if sum(x.numel() for x in tensors) <= 1 << 21:
        results = {name: x.cpu() for name, x in results.items()}
        arguments = {n: x.cpu() if torch.is_tensor(x) else x for n, x in arguments.items()}
    if not exactly:
        check_gemm(results, function, **arguments, **rule)
        return
    exact = gemm_formula(function, dtype=torch.float64, **arguments)
    expected = {name: exact[name].to(x.dtype) for name, x in results.items()}
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


class Call:
    """One call with the methods of `harness.Forward`. Its results are a named tuple.

    The groups have `sizes` rows and `rest` rows have none; for `moe` these count entries, which are
    shuffled over tokens with `k` choices. Every tensor has aligned rows, so every engine serves
    it. Padding holds NaN, and so does whatever no group uses, unless `poison` is None.

    `without` names the optional tensors to leave out, or is "all". Probabilities and biases have
    the type `side`, and the outputs that may be wider have the type `sums`. With `whole`, inputs
    are small whole numbers, and a matmul's results must be exact.
    """

    def __init__(
        self, engine, form, sizes, h, i, *, rest=0, k=2, dtype=torch.bfloat16, side=torch.float32,
        sums=None, without=(), whole=False, poison=NAN, guard=256, **options,
    ):  # fmt: skip
        self.engine, self.form, self.whole, self.guard = engine, form, whole, guard
        self.function = getattr(instride, _FORMS[form][0])
        self.routed = form.startswith("moe")
        inputs, outputs = map(_parse, _FORMS[form][1:])
        self.axes = inputs | outputs
        self.operands = [name for name in inputs if name in _OPERANDS]

        absent = set(optional_names(form) if without == "all" else without)
        absent |= {name for name, primal in _NEEDS.items() if primal in absent}
        if form in MATMULS and absent & {"bias", "dbias"} & self.axes.keys():
            absent.add("probs")

        k = k if self.routed else 1
        groups = [g for g, size in enumerate(sizes) for _ in range(size)] + [-1] * rest
        groups += [-1] * (-len(groups) % k)
        if self.routed:
            random.Random(len(groups)).shuffle(groups)
        self._groups = torch.tensor(groups, dtype=torch.int32).view(len(groups) // k, k)
        j = i if options.get("activation") == "srelu" else 2 * i
        self._sizes = {"g": len(sizes), "h": h, "i": i, "j": j, "k": k}
        self._sizes |= {"m": len(self._groups), "e": len(groups)}

        # c has a deviation of 3, so that it passes the usual limits.
        scales = {"w1": 3 / math.sqrt(h or 1), "w2": 1 / math.sqrt(i or 1), "c": 3}
        indices = {
            "offsets": torch.tensor([*itertools.accumulate(sizes)], dtype=torch.int32),
            "expert_ids": self._groups,
        }

        def draw(name, dtype):
            values = engine.host_randn(*self.shape(name)) * scales.get(name, 1)
            return (values.round() if whole else values).to(dtype)

        self._layouts = {"a": TRANSPOSED} if form == "weight_gradient" else {}
        self.arguments = {"engine": engine.name, **options} | dict.fromkeys(inputs)
        for name in (name for name in inputs if name not in absent):
            if name in indices:
                self.give(name, indices[name])
                continue
            values = draw(name, side if name in SIDE_INPUTS else dtype)
            if poison is not None and self.function is not instride.matmul:
                used = self.used_by([g for g, size in enumerate(sizes) if size], name)
                values = values.where(used, poison)
            self.give(name, values)

        sums = sums or dtype
        types = {
            "out": sums if form not in MLPS else dtype,
            "dbias": sums,
            "dw1": sums,
            "dw2": sums,
        }
        types |= dict.fromkeys(["db1", "db2"], torch.promote_types(side, sums))
        types |= dict.fromkeys(["dprobs", "dexpert_weights"], side)
        self._adds = bool(options.get("beta") or options.get("accumulate"))
        self._old = {}
        for name in (name for name in outputs if name not in absent):
            if options.get("beta") or (self._adds and "g" in self.axes[name]):
                self._old[name] = draw(name, types.get(name, dtype)).to(engine.device)
            else:
                nan = torch.full((), NAN, dtype=types.get(name, dtype), device=engine.device)
                self._old[name] = nan.expand(self.shape(name))
        self.output_names = list(self._old)
        self._stand_ins = {name: x.new_empty(x.shape) for name, x in self._old.items()}
        self._results = collections.namedtuple("Results", self.output_names)

    def shape(self, name):
        return tuple(self._sizes[axis] for axis in self.axes[name])

    def tensor_names(self):
        given = [name for name, x in self.arguments.items() if torch.is_tensor(x)]
        return given + self.output_names

    def used_by(self, groups, name):
        """Which elements of a tensor these groups use, as they were made. Broadcasts to it."""
        axes, groups = self.axes[name], torch.tensor(groups, dtype=torch.int32)
        entries = torch.isin(self._groups, groups)
        if axes == "mk":
            return entries
        axis = next(axis for axis in axes if axis in "mge")
        if axis == "m":
            used = entries.any(1)
        elif axis == "g":
            used = torch.isin(torch.arange(self._sizes["g"]), groups)
        else:
            rows = self._groups.where(self._groups >= 0, self._sizes["g"]).flatten().sort().values
            used = torch.isin(rows, groups)
        return used.view([len(used) if other == axis else 1 for other in axes])

    def give(self, name, values):
        """Replaces an input's values and type, and keeps its layout."""
        fill = NAN if values.is_floating_point() else 1
        self.arguments[name] = self._embed(name, values.to(self.engine.device), fill)

    def laid_out(self, **layouts):
        """The same call, with options of `embed` for some tensors.

        One more option, `transposed`, exchanges the places of the last two axes in memory.
        """
        other = copy.copy(self)
        other.arguments, other._layouts = dict(self.arguments), dict(self._layouts)
        for name, layout in layouts.items():
            assert name in self.tensor_names()
            other._layouts[name] = self._layouts.get(name, {}) | layout
            if name not in self.output_names:
                other.give(name, self.arguments[name])
        return other

    def _embed(self, name, values, fill):
        layout = {"align": 8, "guard": self.guard} | self._layouts.get(name, {})
        if layout.pop("transposed", False) and values.dim() > 1:
            axes = [*range(values.dim() - 2), values.dim() - 1, values.dim() - 2]
            layout["order"] = [axes[axis] for axis in layout.get("order") or range(values.dim())]
        return embed(values, fill=fill, **layout)

    def blank_outputs(self):
        """Between guard bands. They hold NaN, or random values if the call adds to them."""
        return {name: self._embed(name, x, GUARD) for name, x in self._old.items()}

    def run(self, **changes):
        """Lets the function allocate the outputs that it returns."""
        returned = [name for name in _RETURNED if name in self._old]
        outputs = {
            name: x.new_empty(x.shape) for name, x in self._old.items() if name not in returned
        }
        values = self.function(**self.arguments | outputs | changes)
        outputs |= zip(returned, values if len(returned) > 1 else [values], strict=True)
        return self._results(**outputs | {n: x for n, x in changes.items() if n in self._old})

    def run_into(self, workspace=None, **changes):
        """Takes every output, and may take a float32 `workspace`, as the C++ API does."""
        if workspace is None:
            self.function(**self.arguments | changes)
        else:
            operation, tensors, options = pack(self.function, self.arguments | changes)
            operation.core.run_in(FRAMEWORK, tensors, options, workspace)
        return self._results(*(changes[name] for name in self._old))

    def explain(self, **changes):
        return instride.explain(self.function, **self.arguments | self._stand_ins | changes)

    def judge(self, results):
        results = dict(zip(self._old, results, strict=True))
        assert [x.dtype for x in results.values()] == [x.dtype for x in self._old.values()]
        self._judge(results, self.arguments | (self._old if self._adds else {}))

    def _judge(self, results, arguments):
        judge_gemm(results, self.function, arguments, exactly=self.whole)

    def check(self, **changes):
        """Runs the call, judges its results and their guard bands, and returns them."""
        outputs = self.blank_outputs()
        results = self.run_into(**outputs | changes)
        self.judge(results)
        assert guards_hold(outputs) and self.spares_end_of_c(results)
        return results

    def spares_end_of_c(self, results):
        """Whether `moe` left the blank rows of skipped choices as they were."""
        if self.form != "moe" or "c" not in self._old:
            return True
        return bool(results.c[self._used_rows() :].isnan().all())

    def agree(self, a, b):
        """Whether two runs gave the same bits. `moe` leaves the end of c as it was."""
        if self.form == "moe" and "c" in self._old:
            a, b = ((out, c[..., : self._used_rows(), :]) for out, c in (a, b))
        return same_bits(a, b)

    def gives(self, expected, **changes):
        """Whether a run gives the bits of `expected`, within its guard bands."""
        outputs = self.blank_outputs()
        return self.agree(self.run_into(**outputs | changes), expected) and guards_hold(outputs)

    def _used_rows(self):
        ids = self.arguments["expert_ids"]
        return int(((ids >= 0) & (ids < self._sizes["g"])).sum())

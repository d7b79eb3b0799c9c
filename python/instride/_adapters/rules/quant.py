"""The quantisers. None of their outputs has a gradient."""

from ..._operation import Values
from .rule import Rule


class _Quantize(Rule):
    residuals = 3

    def count_made(self, inputs: Values, options: Values) -> int:
        return 3 if options[0] == "nvfp4" else 2


class _Dequantize(Rule):
    residuals = 1


RULES: dict[str, type[Rule]] = {
    "quantize": _Quantize,
    "dequantize": _Dequantize,
}

// GEMMs, dense and grouped, and the mixture-of-experts (MoE) MLP.
//
// `offsets` is (G,) int32 or int64, on the device: the end of each group. From the first offset
// that falls or lies outside its axis on, the results of every group and row are NaN. Shapes are
// logical, so a weight stored (G, N, K) is passed as its transposed view.
#pragma once

#include <instride/plan.hpp>
#include <instride/quant.hpp>
#include <variant>

namespace instride {

/// The least row stride, in elements, at which the device's fastest engine reads and writes rows of
/// `columns` elements at full speed. Any other stride gives right results too.
Result<std::int64_t> preferred_row_stride(Device device, DType dtype, std::int64_t columns);

/// An operand of a GEMM. A quantised one stands for its values, in the same logical shape, and is
/// fastest when its blocks run along K. It has offsets only where the groups divide K, and they are
/// then the call's own.
using Factor = std::variant<Tensor, Quantized>;

struct MatmulDescription {
  Device device;
  DType dtype = DType::bfloat16;      ///< Of `a` and `b`, or of their values.
  std::optional<Engine> engine = {};  ///< Default: the fastest that serves each call.
  /// Each operand that is not yet quantised is quantised first, in blocks along K that restart at
  /// each group. In `fp8_block` a weight has 128 x 128 blocks. `b` is one, unless the groups divide
  /// K, which needs an 8-bit format.
  std::optional<Format> precision = {};
  /// Batch-invariant: on one engine, the bits of a row do not depend on the other rows or on how
  /// many there are. They are the same on every run without it too.
  bool deterministic = false;
};

/// out = alpha * a * b + beta * out + probs * bias, in one of three forms.
///
///     offsets   a       b          out        bias    dbias   probs
///     absent    (M, K)  (K, N)     (M, N)     (N,)            (M,)
///     of M      (M, K)  (G, K, N)  (M, N)     (G, N)          (M,)    Rows of no group become 0.
///     of K      (M, K)  (K, N)     (G, M, N)          (G, N)  (K,)    A wgrad.
///
/// `out`, `bias`, `dbias` and `probs` are float32 or a's type. With `beta` 0 no output is read.
///
/// Without offsets a plain `a` may be (..., K), with any number of leading axes, and `out` is then
/// (..., N). In each of the two those axes must fold into one of M evenly spaced rows.
struct MatmulTensors {
  Factor a, b;
  Tensor out;
  std::optional<Tensor> offsets = {};
  std::optional<Tensor> bias = {};
  /// Output: `beta` times itself, plus the sum of probs * b over each group's rows. `b` must then
  /// be a `Tensor`.
  std::optional<Tensor> dbias = {};
  std::optional<Tensor> probs = {};  ///< Needs `bias` or `dbias`. Default: 1.
  float alpha = 1;
  float beta = 0;
};

/// With gate x and up y, both clamped to the limit (x from above alone).
enum class Activation : std::uint8_t {
  swiglu,      ///< x * sigmoid(x) * y. No limit by default.
  swiglu_oai,  ///< x * sigmoid(1.702 x) * (y + 1). The default limit is 7.
  geglu,       ///< tanh-GELU(x) * y. Takes no limit.
  srelu,       ///< max(x, 0)^2. Not gated, so that 2I below reads I. Takes no limit.
};

struct MlpDescription {
  Device device;
  DType dtype = DType::bfloat16;
  Activation activation = Activation::swiglu;
  /// Gate and up alternate in runs of this many columns, a divisor of I. Default: two halves.
  std::optional<std::int64_t> interleave = {};
  std::optional<float> limit = {};
  std::optional<Engine> engine = {};
  /// As in `MatmulDescription`, for every GEMM. The activations and the gradient of c are rounded
  /// to `dtype` before they are quantised. A backward needs an 8-bit format.
  std::optional<Format> precision = {};
  bool deterministic = false;  ///< As in `MatmulDescription`.
};

/// c = x * w1 + b1;  out = probs * (activation(c) * w2 + b2), with each row's own group.
///
/// Exactly one of `offsets` and `expert_ids` is given. With `expert_ids` a row of `x` is a token,
/// and its row of `out` is the sum over its experts. `probs` and the biases are float32 or x's
/// type. Backward sums over the other axis of each operand, so it may be given other quantised
/// copies than forward was.
struct MlpTensors {
  Factor x;    ///< (M, H)
  Factor w1;   ///< (G, H, 2I)
  Factor w2;   ///< (G, I, H)
  Tensor out;  ///< (M, H). Backward ignores it.
  std::optional<Tensor> offsets = {};
  std::optional<Tensor> expert_ids =
      {};                            ///< (M, k) int32 or int64. Ids outside [0, G) are skipped.
  std::optional<Tensor> probs = {};  ///< (M,), or (M, k) with `expert_ids`. Default: 1.
  std::optional<Tensor> b1 = {};     ///< (G, 2I)
  std::optional<Tensor> b2 = {};     ///< (G, H)
  /// (M, 2I): written by forward if given, and needed by backward. With `expert_ids` it is (M * k,
  /// 2I), ordered by expert and then by token, and rows past the last are left untouched.
  std::optional<Tensor> c = {};
};

/// Each gradient has the shape and type of its tensor, and is computed only if given.
struct MlpGradients {
  Tensor dout;  ///< Input.
  std::optional<Tensor> dx = {};
  std::optional<Tensor> dprobs = {};
  std::optional<Tensor> dw1 = {};  ///< These four may also be float32.
  std::optional<Tensor> dw2 = {};
  std::optional<Tensor> db1 = {};
  std::optional<Tensor> db2 = {};
  bool accumulate = false;  ///< Adds to those four instead of overwriting them.
};

/// Where a result is also written in an 8-bit format, with the bits that quantising it would give.
struct QuantizedCopies {
  std::optional<Quantized> rows = {};     ///< Blocks along each row.
  std::optional<Quantized> columns = {};  ///< Blocks down each column, with the call's offsets.
};

/// The MLP's first GEMM alone: c = x * w1 + b1;  a = probs * activation(c).
struct GluTensors {
  Factor x, w1;
  Tensor offsets;
  std::optional<Tensor> a = {};  ///< Output, (M, I). It may be absent if there is a copy.
  std::optional<Tensor> c = {};  ///< Output.
  std::optional<Tensor> probs = {};
  std::optional<Tensor> b1 = {};
  QuantizedCopies a_copies = {};
};

/// The first dgrad of the MLP's backward alone: dout * transpose(w2), through the activation.
struct GluBackwardTensors {
  Factor dout, w2;
  Tensor offsets, c;
  std::optional<Tensor> dc = {};      ///< Output. It may be absent if there is a copy.
  std::optional<Tensor> a = {};       ///< Output: the forward's `a` again, for w2's gradient.
  std::optional<Tensor> dprobs = {};  ///< Output.
  std::optional<Tensor> probs = {};
  std::optional<Tensor> b2 = {};  ///< Only `dprobs` depends on it. `dout` must then be a `Tensor`.
  QuantizedCopies dc_copies = {}, a_copies = {};
};

using MatmulPlan = Plan<MatmulDescription, MatmulTensors>;
using MlpPlan = Plan<MlpDescription, MlpTensors>;
using MlpBackwardPlan = Plan<MlpDescription, MlpTensors, MlpGradients>;
using GluPlan = Plan<MlpDescription, GluTensors>;
using GluBackwardPlan = Plan<MlpDescription, GluBackwardTensors>;

}  // namespace instride

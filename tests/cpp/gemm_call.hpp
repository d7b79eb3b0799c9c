// Small valid calls of the GEMM family for tests to change: float32 on the CPU, with every optional
// tensor. Outputs start as `kUntouched`.
#pragma once

#include <instride/gemm.hpp>

#include "memory.hpp"

namespace instride::test {

/// With its last two axes exchanged.
inline Tensor transposed(Tensor tensor) {
  std::swap(tensor.shape[tensor.rank - 2], tensor.shape[tensor.rank - 1]);
  std::swap(tensor.strides[tensor.rank - 2], tensor.strides[tensor.rank - 1]);
  return tensor;
}

/// The same blocks, with the last two axes of the values exchanged.
inline Quantized transposed(Quantized q) {
  q.data = transposed(q.data);
  if (q.scales && q.scale_layout == ScaleLayout::plain) q.scales = transposed(*q.scales);
  if (q.axis == BlockAxis::both) {
    q.length = size_at(q.data, -1);
  } else {
    q.axis = q.axis == BlockAxis::row ? BlockAxis::column : BlockAxis::row;
  }
  return q;
}

inline Tensor& plain(Factor& operand) { return std::get<Tensor>(operand); }
inline const Tensor& plain(const Factor& operand) { return std::get<Tensor>(operand); }

class GemmCall : public Memory {
 public:
  static constexpr std::int64_t kGroups = 3;

  /// Buffers for quantising `x`, untouched.
  Quantized room_for(const Tensor& x, Format format, BlockAxis axis,
                     ScaleLayout layout = ScaleLayout::plain,
                     const std::optional<Tensor>& offsets = {}) {
    Quantized q = *quantized_like(x, format, axis, layout, offsets);
    q.data = untouched_like(q.data);
    q.scales = untouched_like(*q.scales);
    if (q.tensor_scale) q.tensor_scale = untouched_like(*q.tensor_scale);
    return q;
  }

  Quantized quantize(const Tensor& x, Format format, BlockAxis axis,
                     ScaleLayout layout = ScaleLayout::plain,
                     const std::optional<Tensor>& offsets = {}) {
    const Quantized q = room_for(x, format, axis, layout, offsets);
    EXPECT_TRUE(
        succeeded(plan_and_run(QuantDescription{x.device, x.dtype}, QuantizeTensors{x, q})));
    return q;
  }

  /// The second group is empty, and the last fifth of the rows belongs to none.
  Tensor offsets_over(std::int64_t rows) {
    const auto first = static_cast<std::int32_t>(rows / 3);
    return integers({first, first, static_cast<std::int32_t>(rows - rows / 5)});
  }

  Tensor untouched(std::initializer_list<std::int64_t> shape) { return filled(shape, kUntouched); }

  /// In a workspace of the size that the plan asks for, full of NaN.
  template <class Description, class... Tensors>
  Status plan_and_run(const Description& description, const Tensors&... tensors) {
    const auto plan = Plan<Description, Tensors...>::create(description);
    if (!plan.ok()) return plan.status();
    return plan->run(tensors..., garbage(plan->workspace_bytes(tensors...)));
  }
};

enum class Form : std::uint8_t { dense, m_grouped, k_grouped };

class Matmul : public GemmCall {
 public:
  explicit Matmul(Form form, std::int64_t m = 10, std::int64_t k = 6, std::int64_t n = 4) {
    tensors = {.a = random({m, k}), .b = random({k, n}), .out = untouched({m, n})};
    tensors.probs = random({form == Form::k_grouped ? k : m});
    if (form == Form::dense) {
      tensors.bias = random({n});
    } else if (form == Form::m_grouped) {
      tensors.offsets = offsets_over(m);
      tensors.b = random({kGroups, k, n});
      tensors.bias = random({kGroups, n});
    } else {
      tensors.offsets = offsets_over(k);
      tensors.out = untouched({kGroups, m, n});
      tensors.dbias = untouched({kGroups, n});
    }
  }

  Status run() { return plan_and_run(description, tensors); }

  MatmulDescription description{.device = Device::cpu(), .dtype = DType::float32};
  MatmulTensors tensors;
};

enum class Rows : std::uint8_t { grouped, routed };

struct MlpSizes {
  std::int64_t tokens = 10, hidden = 6, width = 4;
  std::int64_t choices = 2;  ///< When routed.
};

class Mlp : public GemmCall {
 public:
  explicit Mlp(Rows rows, MlpSizes sizes = {}, Activation activation = Activation::swiglu) {
    const auto [tokens, hidden, width, choices] = sizes;
    const std::int64_t columns = activation == Activation::srelu ? width : 2 * width;
    description.activation = activation;
    MlpTensors& t = tensors;
    t = {.x = random({tokens, hidden}),
         .w1 = random({kGroups, hidden, columns}),
         .w2 = random({kGroups, width, hidden}),
         .out = untouched({tokens, hidden}),
         .b1 = random({kGroups, columns}),
         .b2 = random({kGroups, hidden})};
    if (rows == Rows::routed) {
      t.expert_ids = zeros({tokens, choices}, DType::int32);
      // From -1 to kGroups, so that some are skipped.
      std::generate_n(static_cast<std::int32_t*>(t.expert_ids->data), tokens * choices,
                      [pick = std::minstd_rand(1)]() mutable {
                        return static_cast<int>(pick() % (kGroups + 2)) - 1;
                      });
      t.probs = random({tokens, choices});
      t.c = untouched({tokens * choices, columns});
    } else {
      t.offsets = offsets_over(tokens);
      t.probs = random({tokens});
      t.c = untouched({tokens, columns});
    }
    gradients = {.dout = random_like(plain(t.x)),
                 .dx = untouched_like(plain(t.x)),
                 .dprobs = untouched_like(*t.probs),
                 .dw1 = untouched_like(plain(t.w1)),
                 .dw2 = untouched_like(plain(t.w2)),
                 .db1 = untouched_like(*t.b1),
                 .db2 = untouched_like(*t.b2)};
    if (rows == Rows::routed) return;
    glu = {t.x, t.w1, *t.offsets, untouched({tokens, width}), t.c, t.probs, t.b1};
    glu_backward = {gradients.dout,
                    t.w2,
                    *t.offsets,
                    *t.c,
                    untouched_like(*t.c),
                    untouched_like(*glu.a),
                    untouched_like(*t.probs),
                    t.probs,
                    t.b2};
  }

  Status run() { return plan_and_run(description, tensors); }
  Status run_backward() { return plan_and_run(description, tensors, gradients); }
  Status run_glu() { return plan_and_run(description, glu); }
  Status run_glu_backward() { return plan_and_run(description, glu_backward); }

  MlpDescription description{.device = Device::cpu(), .dtype = DType::float32};
  MlpTensors tensors;
  MlpGradients gradients;
  // With grouped rows, the single GEMMs on the same inputs and c.
  GluTensors glu;
  GluBackwardTensors glu_backward;
};

}  // namespace instride::test

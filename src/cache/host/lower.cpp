#include "cache/host/lower.hpp"

#include "attention/host/lower.hpp"
#include "cache/host/validate.hpp"
#include "core/layout.hpp"

namespace instride::cache {
namespace {

/// Rank 3 is the varlen form.
Array array_of(const Tensor& tensor) {
  const Operand operand = attention::operand_of(tensor, tensor.rank == 3);
  return {operand, operand.has_aligned_rows(element_bytes(tensor.dtype))};
}

Divisor divisor_of(const Tensor& tensor, int axis) {
  return Divisor(max(size_of(tensor, axis), 1));
}

Transfer transfer_of(const Tensor& source, const Tensor& cache,
                     const std::optional<Tensor>& scale) {
  return {array_of(source), array_of(cache), attention::kv_scale_of(scale), size_of(source, -1)};
}

Part part_of(const AttentionPart& part) {
  return {array_of(part.out), attention::lse_operand_of(part.lse, part.out.rank == 3)};
}

}  // namespace

Append lower(const AppendTensors& tensors) {
  const AppendTensors& t = tensors;
  Append p;
  p.heads = size_of(t.k, -2);
  p.transfers[0] = transfer_of(t.k, t.k_cache, t.k_scale);
  p.transfers[1] = transfer_of(t.v, t.v_cache, t.v_scale);
  if (t.slot_mapping) {
    p.rows = size_of(t.k, -3);
    p.slots = attention::integers_of(t.slot_mapping);
    p.pages.size = divisor_of(t.k_cache, -3);
    p.pages.count = t.k_cache.shape[1] == 0 ? 0 : size_of(t.k_cache, -4);
    return p;
  }
  p.batch = static_cast<int>(batch_of(t));
  p.fresh = attention::side_of(t.k, t.cu_seqlens_q, t.seqlens_q);
  p.rows = p.batch == 0 ? 0 : static_cast<int>(p.fresh.total_rows(p.batch));
  p.dense_rows = divisor_of(t.k, -3);
  const Side keys = t.page_table ? attention::paged_side_of(*t.page_table, t.k_cache, t.seqlens_k)
                                 : attention::side_of(t.k_cache, {}, t.seqlens_k);
  p.lengths = keys.lengths;
  p.room = keys.rows;
  p.pages = attention::pages_of(t.page_table, t.k_cache);
  return p;
}

Merge lower(const MergeTensors& tensors) {
  const Tensor& out = tensors.a.out;
  return {.narrow = narrow_type_of(tensors),
          .head_rows = static_cast<int>(size_at(out, -4) * size_at(out, -3) * size_at(out, -2)),
          .size = size_of(out, -1),
          .heads = divisor_of(out, -2),
          .rows = divisor_of(out, -3),
          .a = part_of(tensors.a),
          .b = part_of(tensors.b),
          .merged = part_of(tensors.merged)};
}

MergeBackward lower(const MergeTensors& tensors, const MergeGradients& gradients) {
  return {.forward = lower(tensors),
          .dout = array_of(gradients.dout),
          .dlse = attention::lse_operand_of(gradients.dlse, gradients.dout.rank == 3),
          .da = part_of(gradients.da),
          .db = part_of(gradients.db)};
}

}  // namespace instride::cache

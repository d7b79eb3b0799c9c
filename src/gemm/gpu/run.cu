#include "gemm/gpu/run.hpp"
#include "gemm/gpu/steps.hpp"

namespace instride::gemm {
namespace {

bool has_tiles(const Product& product, const Groups& groups) {
  return product.rows > 0 && product.columns > 0 &&
         (product.split != Split::depth || groups.count > 0);
}

bool is_unfused(const Product& product, const Glu& glu) {
  return product.epilogue == Epilogue::glu && !can_fuse(glu);
}

/// The engine's part of the workspace. With no workspace only `bytes` means anything.
class Scratch {
 public:
  Scratch(const Program& program, const Tiling& tiling, void* workspace)
      : start_(reinterpret_cast<std::uintptr_t>(workspace)) {
    const Groups& groups = program.groups;
    if (program.routing) counts = take<int>(routing_counts(groups));
    if (groups.offsets.data != nullptr) {
      ends = take<int>(groups.count);
      counters = take<int>(program.product_count);
    }
    if (program.dprobs.target.present()) {
      dprob_parts =
          take<float>(std::int64_t{groups.rows} * ceil_div(program.glu.width, kBlockColumns));
    }
    for (int i = 0; i < program.product_count; ++i) {
      const Product& product = program.product_slots[i];
      if (product.split == Split::rows) tile_ends[i] = take<int>(groups.count + 2);
      if (product.split == Split::none) parts = choose_parts(tiling, product);
      if (parts > 1) {
        // Either side may become the rows.
        results = take<float>(parts * std::int64_t{padded(product.rows)} * padded(product.columns));
      } else if (is_unfused(product, program.glu) && !product.c.present()) {
        results = take<std::uint16_t>(std::int64_t{product.rows} * padded(product.columns));
      }
    }
  }

  /// `results` as matrices of a product's size.
  Matrix results_of(const Product& product, DType dtype) const {
    const std::int64_t row = padded(product.columns);
    return {results, dtype, product.rows, product.columns, parts > 1 ? product.rows * row : 0,
            row,     1};
  }

  std::size_t bytes = 0;
  int *counts = nullptr, *ends = nullptr, *counters = nullptr;
  std::array<int*, 4> tile_ends{};
  float* dprob_parts = nullptr;
  int parts = 1;            ///< Of a product with no groups, which is its program's only one.
  void* results = nullptr;  ///< Of the one product whose epilogue is a kernel of its own.

 private:
  static int padded(int size) { return ceil_div(size, 8) * 8; }

  template <class T>
  T* take(std::int64_t count) {
    auto* piece = reinterpret_cast<T*>(start_ + bytes);
    bytes += ceil_div<std::size_t>(count * sizeof(T), 16) * 16;
    return piece;
  }

  std::uintptr_t start_;
};

class Run {
 public:
  Run(const Program& program, const GpuEngine& engine, const Launch& launch)
      : program_(program),
        engine_(engine),
        queue_{launch, engine.overlaps},
        scratch_(program, engine.tiling, launch.workspace) {}

  Status all_steps() {
    if (program_.routing) INSTRIDE_TRY(route(program_, scratch_.counts, queue_));
    if (program_.groups.offsets.data != nullptr) INSTRIDE_TRY(fill_tables(tables(), queue_));
    bool may_overlap = false, scheduled = program_.groups.offsets.data == nullptr;
    for (int i = 0; i < program_.product_count; ++i) {
      const Product& product = program_.product_slots[i];
      may_overlap = may_overlap && product.independent;
      if (!has_tiles(product, program_.groups)) continue;
      INSTRIDE_TRY(multiply(i, may_overlap, scheduled));
      may_overlap = scheduled = true;
    }
    INSTRIDE_TRY(combine(program_, queue_));
    INSTRIDE_TRY(compute_dprobs(program_, scratch_.dprob_parts, scratch_.ends, queue_));
    for (const BiasGradient& gradient : program_.bias_gradients) {
      INSTRIDE_TRY(compute_bias_gradient(program_, gradient, scratch_.ends, queue_));
    }
    return {};
  }

 private:
  Tables tables() const {
    Tables tables{program_.groups, engine_.tiling, scratch_.ends, program_.product_count, {}};
    for (int i = 0; i < program_.product_count; ++i) {
      const Product& product = program_.product_slots[i];
      tables.products[i] = {scratch_.counters + i, scratch_.tile_ends[i],
                            ceil_div(product.columns, engine_.tiling.columns),
                            unit_of(product, engine_.tiling),
                            product.clears_rest && !is_unfused(product, program_.glu)};
    }
    return tables;
  }

  Status multiply(int index, bool independent, bool scheduled) const {
    const Product product = with_rows_contiguous(program_.product_slots[index]);
    Work work = work_of(product, program_, engine_.tiling, scratch_.parts);
    work.schedule.ends = scratch_.ends;
    work.schedule.tile_ends = scratch_.tile_ends[index];
    if (product.split != Split::none) work.counter = scratch_.counters + index;
    if (program_.dprobs.target.present()) work.finish.dprob_parts = scratch_.dprob_parts;
    work.independent = independent;
    work.scheduled = scheduled;
    if (scratch_.parts == 1 && !is_unfused(product, program_.glu)) {
      return engine_.multiply(work, queue_.launch);
    }

    const Matrix results = scratch_.parts > 1    ? scratch_.results_of(product, DType::float32)
                           : product.c.present() ? product.c
                                                 : scratch_.results_of(product, program_.dtype);
    const Finish finish = std::exchange(work.finish, {});
    work.finish.out = results;
    work.finish.aligned = results.has_aligned_rows();
    INSTRIDE_TRY(engine_.multiply(work, queue_.launch));
    return scratch_.parts > 1
               ? add_parts(results, scratch_.parts, finish, program_.dtype, queue_)
               : activate(results, finish, work.schedule, product.clears_rest, queue_);
  }

  const Program& program_;
  const GpuEngine& engine_;
  const Queue queue_;
  const Scratch scratch_;
};

}  // namespace

std::size_t gpu_workspace_bytes(const Program& program, const Tiling& tiling) {
  return Scratch(program, tiling, nullptr).bytes;
}

Status run_on_gpu(const Program& program, const GpuEngine& engine, const Launch& launch) {
  return Run(program, engine, launch).all_steps();
}

}  // namespace instride::gemm

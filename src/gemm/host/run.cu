#include "core/carver.hpp"
#include "gemm/common/auxiliary_kernels.hpp"
#include "gemm/epilogue/mxfp8_copies.hpp"
#include "gemm/host/run.hpp"
#include "quant/gpu/launchers.hpp"

namespace instride::gemm {
namespace {

bool has_tiles(const Gemm& gemm, const Groups& groups) {
  return gemm.rows > 0 && gemm.columns > 0 && (gemm.grouping != Grouping::k || groups.count > 0);
}

/// The problems that are quantised at one point of a program.
class Quantizations {
 public:
  void add(const std::optional<quant::Problem>& problem) {
    if (problem) problems_[count_++] = &*problem;
  }

  std::span<const quant::Problem* const> all() const { return std::span(problems_).first(count_); }

 private:
  std::array<const quant::Problem*, quant::gpu::kMaxProblems> problems_{};
  std::size_t count_ = 0;
};

static_assert(std::tuple_size_v<decltype(Program::quantizations)> <= quant::gpu::kMaxProblems);

bool makes_nvfp4(const Program& program) {
  const auto is = [](const auto& problem) { return problem && problem->format == Format::nvfp4; };
  // The activations of a forward are the only result that is copied in 4 bits.
  return is(program.quantizations[0]) || is(program.gemm_slots[0].out_copies.rows);
}

/// The engine's part of the workspace. With no workspace only `bytes` means anything.
class Scratch {
 public:
  Scratch(const Program& program, TilingOf tiling, const DeviceFacts& device, void* workspace) {
    Carver carver(workspace);
    const Groups& groups = program.groups;
    if (program.routing) counts = carver.array<int>(routing_counts(groups));
    if (groups.offsets.data != nullptr) {
      ends = carver.array<int>(groups.count);
      faulty = carver.array<bool>(groups.count + 1);
      counters = carver.array<int>(program.gemm_count);
    }
    if (makes_nvfp4(program)) maxima = carver.array<unsigned>(quant::gpu::kMaxProblems);
    if (program.dprobs.target.present()) {
      dprob_parts = carver.array<float>(std::int64_t{groups.rows} *
                                        ceil_div(program.glu.width, kBlockColumns));
    }
    for (int i = 0; i < program.gemm_count; ++i) {
      const Gemm& gemm = program.gemm_slots[i];
      if (gemm.grouping == Grouping::m) tile_ends[i] = carver.array<int>(groups.count + 2);
      if (gemm.grouping == Grouping::none) splits = choose_splits(tiling(gemm, device), gemm);
      if (splits > 1) {
        results = carver.array<float>(splits * result_count(gemm));
      } else if (is_unfused(gemm, program.glu) && !gemm.c.present()) {
        results = carver.array<std::uint16_t>(result_count(gemm));
      }
    }
    bytes = carver.bytes();
  }

  std::size_t bytes = 0;
  int *counts = nullptr, *ends = nullptr, *counters = nullptr;
  bool* faulty = nullptr;
  std::array<int*, 4> tile_ends{};
  unsigned* maxima = nullptr;
  float* dprob_parts = nullptr;
  int splits = 1;           ///< Of a GEMM with no groups, which is its program's only one.
  void* results = nullptr;  ///< Of the one GEMM whose epilogue is a kernel of its own.
};

class Run {
 public:
  Run(const Program& program, const GpuEngine& engine, const Launch& launch)
      : program_(program),
        engine_(engine),
        queue_{launch, engine.overlaps},
        scratch_(program, engine.tiling, launch.device, launch.workspace) {}

  Status all_steps() {
    if (program_.routing) INSTRIDE_TRY(route(program_, scratch_.counts, queue_));
    if (program_.groups.offsets.data != nullptr) {
      INSTRIDE_TRY(fill_tables(tables(), queue_));
      scheduled_ = false;
    } else if (scratch_.maxima != nullptr) {
      INSTRIDE_TRY(
          quant::gpu::clear_maxima(scratch_.maxima, quant::gpu::kMaxProblems, queue_.launch));
    }
    Quantizations inputs;
    for (const auto& problem : program_.quantizations) inputs.add(problem);
    INSTRIDE_TRY(quantize(inputs));
    for (int i = 0; i < program_.gemm_count; ++i) {
      const Gemm& gemm = program_.gemm_slots[i];
      may_overlap_ = may_overlap_ && gemm.independent;
      Quantizations copies;
      INSTRIDE_TRY(prepare_copies(gemm, copies));
      if (has_tiles(gemm, program_.groups)) {
        const bool fused = tiling_of(gemm).copies && can_copy_in_epilogue(gemm, program_);
        INSTRIDE_TRY(multiply(i, fused));
        may_overlap_ = scheduled_ = true;
        if (fused) continue;
      }
      INSTRIDE_TRY(quantize(copies));
    }
    INSTRIDE_TRY(combine(program_, queue_));
    INSTRIDE_TRY(
        compute_dprobs(program_, scratch_.dprob_parts, scratch_.ends, scratch_.faulty, queue_));
    for (const BiasGradient& gradient : program_.bias_gradients) {
      INSTRIDE_TRY(
          compute_bias_gradient(program_, gradient, scratch_.ends, scratch_.faulty, queue_));
    }
    return {};
  }

 private:
  Tables tables() const {
    Tables tables{.groups = program_.groups,
                  .ends = scratch_.ends,
                  .faulty = scratch_.faulty,
                  .group_ends = program_.group_ends,
                  .maxima = scratch_.maxima,
                  .count = program_.gemm_count,
                  .gemms = {},
                  .probs = program_.probs,
                  .prob_scales = program_.prob_scales};
    for (int i = 0; i < program_.gemm_count; ++i) {
      const Gemm& gemm = program_.gemm_slots[i];
      const Tiling tiling = tiling_of(gemm);
      tables.gemms[i] = {scratch_.counters + i,
                         scratch_.tile_ends[i],
                         tiling,
                         ceil_div(gemm.columns, tiling.columns),
                         unit_of(gemm, tiling),
                         gemm.clears_rest && !is_unfused(gemm, program_.glu)};
    }
    return tables;
  }

  Tiling tiling_of(const Gemm& gemm) const { return engine_.tiling(gemm, queue_.launch.device); }

  Status quantize(const Quantizations& problems) {
    if (problems.all().empty()) return {};
    may_overlap_ = false;
    scheduled_ = true;
    unsigned* maxima = scratch_.maxima == nullptr ? nullptr : scratch_.maxima + used_maxima_;
    used_maxima_ += problems.all().size();
    return quant::gpu::quantize_together(problems.all(), maxima, queue_.overlaps, queue_.launch);
  }

  /// Lists a GEMM's copies, and clears the scales among them that belong to no block.
  Status prepare_copies(const Gemm& gemm, Quantizations& problems) const {
    for (const Copies* copies : {&gemm.out_copies, &gemm.activations_copies}) {
      for (const auto* copy : {&copies->rows, &copies->columns}) {
        problems.add(*copy);
        if (*copy && copies->complete && ((*copy)->grouped || (*copy)->packed)) {
          INSTRIDE_TRY(quant::gpu::clear_scales(**copy, queue_.launch));
        }
      }
    }
    return {};
  }

  Status multiply(int index, bool copies) const {
    const Gemm gemm = with_rows_contiguous(program_.gemm_slots[index]);
    Work work = work_of(gemm, program_, tiling_of(gemm), scratch_.splits);
    work.schedule.ends = scratch_.ends;
    work.schedule.faulty = scratch_.faulty;
    work.schedule.tile_ends = scratch_.tile_ends[index];
    if (gemm.grouping != Grouping::none) work.counter = scratch_.counters + index;
    if (program_.dprobs.target.present()) work.epilogue.dprob_parts = scratch_.dprob_parts;
    work.independent = may_overlap_;
    work.scheduled = scheduled_;
    work.copies = copies;
    if (scratch_.splits == 1 && !is_unfused(gemm, program_.glu)) {
      return engine_.multiply(work, gemm, queue_.launch);
    }

    const DType dtype = scratch_.splits > 1 ? DType::float32 : program_.dtype;
    const Matrix results = scratch_.splits == 1 && gemm.c.present()
                               ? gemm.c
                               : results_of(gemm, scratch_.results, dtype, scratch_.splits);
    const EpilogueParams epilogue = std::exchange(work.epilogue, {});
    work.epilogue.out = results;
    if (scratch_.splits == 1) work.epilogue.bias = epilogue.bias;
    work.epilogue.aligned = results.has_aligned_rows();
    INSTRIDE_TRY(engine_.multiply(work, gemm, queue_.launch));
    return scratch_.splits > 1
               ? reduce_splits(results, scratch_.splits, epilogue, program_.dtype, queue_)
               : activate(results, epilogue, work.schedule, gemm.clears_rest, queue_);
  }

  const Program& program_;
  const GpuEngine& engine_;
  const Queue queue_;
  const Scratch scratch_;
  /// What the next GEMM's `Work::independent` and `Work::scheduled` can be.
  bool may_overlap_ = false, scheduled_ = true;
  std::size_t used_maxima_ = 0;  ///< A program in nvfp4 has at most four problems in all.
};

}  // namespace

std::size_t gpu_workspace_bytes(const Program& program, TilingOf tiling,
                                const DeviceFacts& device) {
  return Scratch(program, tiling, device, nullptr).bytes;
}

Status run_on_gpu(const Program& program, const GpuEngine& engine, const Launch& launch) {
  return Run(program, engine, launch).all_steps();
}

}  // namespace instride::gemm

// Launches a program's kernels in order, on either GPU engine.
#include "gemm/epilogue/mxfp8_copies.hpp"
#include "gemm/host/gpu_workspace.hpp"
#include "quant/launchers.hpp"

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

class Run {
 public:
  Run(const ProgramKernels& kernels, const Program& program, const Launch& launch)
      : kernels_(kernels),
        program_(program),
        queue_{launch, kernels.engine == Engine::sm90},
        workspace_(kernels, program, launch.workspace) {}

  Status all_steps() {
    const EvenTables even = even_tables();
    if (program_.routing) INSTRIDE_TRY(route(program_, workspace_.counts, even, queue_));
    if (program_.groups.offsets.data != nullptr) {
      if (even.ends == nullptr) INSTRIDE_TRY(fill_tables(tables(), queue_));
      scheduled_ = false;
    } else if (workspace_.maxima != nullptr) {
      INSTRIDE_TRY(
          quant::gpu::clear_maxima(workspace_.maxima, quant::gpu::kMaxProblems, queue_.launch));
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
        const bool fused = tiling_of(i).copies && can_copy_in_epilogue(gemm, program_);
        INSTRIDE_TRY(multiply(i, fused));
        may_overlap_ = scheduled_ = true;
        if (fused) continue;
      }
      INSTRIDE_TRY(quantize(copies));
    }
    INSTRIDE_TRY(combine(program_, queue_));
    INSTRIDE_TRY(compute_dprobs(program_, workspace_.dprob_partials, workspace_.ends,
                                workspace_.faulty, queue_));
    for (const BiasGradient& gradient : program_.bias_gradients) {
      INSTRIDE_TRY(
          compute_bias_gradient(program_, gradient, workspace_.ends, workspace_.faulty, queue_));
    }
    return {};
  }

 private:
  EvenTables even_tables() const {
    if (!program_.routing || program_.gemm_count != 2 || program_.group_ends != nullptr ||
        program_.prob_scales != nullptr || workspace_.maxima != nullptr) {
      return {};
    }
    for (int i = 0; i < 2; ++i) {
      const Gemm& gemm = program_.gemm_slots[i];
      if (!kernels_.of_gemm[i].kernel->has_even_tiles || gemm.clears_rest ||
          tiling_of(i).max_rows != tiling_of(0).max_rows) {
        return {};
      }
    }
    return {workspace_.ends,
            workspace_.faulty,
            {workspace_.tile_ends[0], workspace_.tile_ends[1]},
            tiling_of(0).max_rows};
  }

  Tables tables() const {
    Tables tables{.groups = program_.groups,
                  .ends = workspace_.ends,
                  .faulty = workspace_.faulty,
                  .group_ends = program_.group_ends,
                  .maxima = workspace_.maxima,
                  .count = program_.gemm_count,
                  .gemms = {},
                  .probs = program_.probs,
                  .prob_scales = program_.prob_scales};
    for (int i = 0; i < program_.gemm_count; ++i) {
      const Gemm& gemm = program_.gemm_slots[i];
      const Tiling& tiling = tiling_of(i);
      tables.gemms[i] = {workspace_.counters + i,
                         workspace_.tile_ends[i],
                         tiling,
                         ceil_div(gemm.columns, tiling.columns),
                         unit_of(gemm, tiling),
                         gemm.clears_rest && !is_unfused(gemm, program_.glu)};
    }
    return tables;
  }

  const Tiling& tiling_of(int index) const { return kernels_.of_gemm[index].config.tiling; }

  Status quantize(const Quantizations& problems) {
    if (problems.all().empty()) return {};
    may_overlap_ = false;
    scheduled_ = true;
    unsigned* maxima = workspace_.maxima == nullptr ? nullptr : workspace_.maxima + used_maxima_;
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
    const RowsContiguous oriented(program_.gemm_slots[index]);
    const Gemm& gemm = *oriented;
    const auto& [kernel, config] = kernels_.of_gemm[index];
    Work work = work_of(gemm, program_, config.tiling, config.splits);
    work.schedule.ends = workspace_.ends;
    work.schedule.faulty = workspace_.faulty;
    work.schedule.tile_ends = workspace_.tile_ends[index];
    if (gemm.grouping != Grouping::none) work.counter = workspace_.counters + index;
    if (program_.dprobs.target.present()) work.epilogue.dprob_partials = workspace_.dprob_partials;
    work.independent = may_overlap_;
    work.scheduled = scheduled_;
    work.copies = copies;
    work.workspace = workspace_.of_kernels;
    if (config.splits == 1 && !is_unfused(gemm, program_.glu)) {
      return kernel->launch({work, gemm, config}, queue_.launch);
    }

    // The GEMM stores its bare results, and a second kernel runs the epilogue.
    const DType dtype = config.splits > 1 ? DType::float32 : program_.dtype;
    const Matrix results = config.splits == 1 && gemm.c.present()
                               ? gemm.c
                               : results_of(gemm, workspace_.results, dtype, config.splits);
    const EpilogueParams epilogue = std::exchange(work.epilogue, {});
    work.epilogue.out = results;
    if (config.splits == 1) work.epilogue.bias = epilogue.bias;
    work.epilogue.aligned = results.has_aligned_rows();
    INSTRIDE_TRY(kernel->launch({work, gemm, config}, queue_.launch));
    return config.splits > 1
               ? reduce_splits(results, config.splits, epilogue, program_.dtype, queue_)
               : activate(results, epilogue, work.schedule, gemm.clears_rest, queue_);
  }

  const ProgramKernels& kernels_;
  const Program& program_;
  const Queue queue_;
  const GpuWorkspace workspace_;
  /// What the next GEMM's `Work::independent` and `Work::scheduled` can be.
  bool may_overlap_ = false, scheduled_ = true;
  std::size_t used_maxima_ = 0;  ///< A program in nvfp4 has at most four problems in all.
};

}  // namespace

Status run_on_gpu(const ProgramKernels& kernels, const Program& program, const Launch& launch) {
  return Run(kernels, program, launch).all_steps();
}

}  // namespace instride::gemm

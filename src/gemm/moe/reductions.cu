// The gradients that are sums over a row or down a group: of the probs, and of a bias. Both add in
// an order that no layout changes.
#include "device/launch.cuh"
#include "gemm/common/access.cuh"
#include "gemm/common/auxiliary_kernels.hpp"

namespace instride::gemm {
namespace {

constexpr int kProbThreads = 128;
constexpr int kBiasChunks = 8, kBiasRows = 64;

struct ProbParams {
  ProbGradient gradient;
  const float* partials;
  int partial_count;
  const int *ends, *row_of_entry;  ///< The second is null with no routing.
  const bool* faulty;
  int groups, entries;
  Divisor choices;
};

/// `Lanes` threads for each entry: a warp if there is a bias to multiply by.
template <class T, int Lanes>
__global__ void __launch_bounds__(kProbThreads)
    dprobs_kernel(const __grid_constant__ ProbParams params) {
  begin_after_previous_kernel();
  const ProbGradient& gradient = params.gradient;
  const int entry = blockIdx.x * (kProbThreads / Lanes) + threadIdx.x / Lanes;
  if (entry >= params.entries) return;
  const int token = params.choices.divide(entry), lane = threadIdx.x % Lanes;
  const int row = params.row_of_entry != nullptr ? params.row_of_entry[entry] : entry;
  float sum = 0;
  if (row >= 0 && params.groups > 0 && row < params.ends[params.groups - 1]) {
#pragma unroll 4
    for (int part = lane; part < params.partial_count; part += Lanes) {
      sum += params.partials[std::int64_t{part} * params.entries + row];
    }
    if constexpr (Lanes > 1) {
      const int group = first_above(params.ends, params.groups, row);
      for (int column = 8 * lane; column < gradient.dout.columns; column += 8 * Lanes) {
        const Chunk<T> dout = load_chunk<T>(gradient.dout, token, column);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (column + i >= gradient.dout.columns) break;
          sum = fmaf(dout[i], read_entry<T>(gradient.b2, group, 0, column + i), sum);
        }
      }
    }
  } else if (params.groups > 0) {
    sum = filling<float>(params.faulty[params.groups])[0];
  }
  sum = warp_sum<Lanes>(sum);
  if (lane == 0)
    write_entry<T>(gradient.target, 0, token, entry - token * params.choices.value(), sum);
}

struct BiasParams {
  BiasGradient gradient;
  Matrix probs;
  const int *ends, *tokens;
  const bool* faulty;
  Divisor group_blocks;
};

/// A block for each group and 64 columns.
template <class T>
__global__ void __launch_bounds__(kBiasChunks* kBiasRows)
    bias_gradient_kernel(const __grid_constant__ BiasParams params) {
  __shared__ float shares[kBiasRows][8 * kBiasChunks + 1];
  begin_after_previous_kernel();
  const BiasGradient& gradient = params.gradient;
  const int group = params.group_blocks.divide(blockIdx.x);
  const int first_column = (blockIdx.x - group * params.group_blocks.value()) * 8 * kBiasChunks;
  const int own_row = threadIdx.x / kBiasChunks, own_column = threadIdx.x % kBiasChunks * 8;
  float sums[8] = {};
  if (first_column + own_column < gradient.target.columns) {
    const int end = params.ends[group];
#pragma unroll 2
    for (int row = (group == 0 ? 0 : params.ends[group - 1]) + own_row; row < end;
         row += kBiasRows) {
      const int source_row = params.tokens != nullptr ? params.tokens[row] : row;
      const Chunk<T> chunk = load_chunk<T>(gradient.source, source_row, first_column + own_column);
      const float prob = read_prob<T>(params.probs, row);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] = fmaf(prob, chunk[i], sums[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) shares[own_row][own_column + i] = sums[i];
  __syncthreads();

  const int column = first_column + threadIdx.x;
  if (threadIdx.x >= 8 * kBiasChunks || column >= gradient.target.columns) return;
  float sum = filling<float>(params.faulty[group])[0];
  for (int row = 0; row < kBiasRows; ++row) sum += shares[row][threadIdx.x];
  if (gradient.beta != 0) {
    sum = fmaf(gradient.beta, read_entry<T>(gradient.target, group, 0, column), sum);
  }
  write_entry<T>(gradient.target, group, 0, column, sum);
}

}  // namespace

Status compute_dprobs(const Program& program, const float* partials, const int* ends,
                      const bool* faulty, const Queue& queue) {
  const Groups& groups = program.groups;
  if (!program.dprobs.target.present() || groups.rows == 0) return {};
  const ProbParams params{program.dprobs,
                          partials,
                          ceil_div(program.glu.width, kBlockColumns),
                          ends,
                          program.routing ? program.routing->row_of_entry : nullptr,
                          faulty,
                          groups.count,
                          groups.rows,
                          Divisor(program.routing ? program.routing->choices : 1)};
  const auto launch = [&]<class T, int Lanes>() {
    const Grid grid{dim3(ceil_div(groups.rows, kProbThreads / Lanes)), kProbThreads, 0,
                    queue.overlaps};
    return launch_kernel<dprobs_kernel<T, Lanes>>(grid, params, queue.launch);
  };
  return with_element_type(program.dtype, [&]<class T>() {
    return program.dprobs.b2.present() ? launch.template operator()<T, 32>()
                                       : launch.template operator()<T, 1>();
  });
}

Status compute_bias_gradient(const Program& program, const BiasGradient& gradient, const int* ends,
                             const bool* faulty, const Queue& queue) {
  const int group_blocks = ceil_div(gradient.target.columns, 8 * kBiasChunks);
  if (!gradient.target.present() || group_blocks == 0 || program.groups.count == 0) return {};
  const BiasParams params{gradient, gradient.weighted ? program.probs : Matrix{},
                          ends,     gradient.gathered ? program.routing->token_of_row : nullptr,
                          faulty,   Divisor(group_blocks)};
  const Grid grid{dim3(program.groups.count * group_blocks), kBiasChunks * kBiasRows, 0,
                  queue.overlaps};
  return with_element_type(program.dtype, [&]<class T>() {
    return launch_kernel<bias_gradient_kernel<T>>(grid, params, queue.launch);
  });
}

}  // namespace instride::gemm

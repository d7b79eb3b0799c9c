// Where the GPU engines' backward keeps what in its workspace.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "attention/common/backward/workspace.hpp"
#include "attention/sm90/backward/dq_accum.hpp"

namespace instride::attention::sm90 {
namespace {

/// Counts the uses of each byte of a workspace.
class Uses {
 public:
  Uses(const void* start, std::size_t bytes)
      : start_(static_cast<const char*>(start)), counts_(bytes) {}

  void add(const void* region, std::size_t bytes, std::size_t alignment) {
    ASSERT_EQ(reinterpret_cast<std::uintptr_t>(region) % alignment, 0U);
    const auto first = static_cast<std::size_t>(static_cast<const char*>(region) - start_);
    for (std::size_t i = 0; i < bytes; ++i) ++counts_.at(first + i);
  }

  template <class T>
  void add_rows(const Operand& operand, const Side& side, int batch, int heads, int columns,
                std::size_t alignment) {
    for (int row = 0; row < side.total_rows(batch); ++row) {
      // A varlen sequence may start at any row.
      const int outer = side.varlen() ? row / 2 : row / side.rows;
      const int within = side.varlen() ? row - outer : row % side.rows;
      for (int head = 0; head < heads; ++head) {
        add(operand.at<T>(outer, within, head), columns * sizeof(T), alignment);
      }
    }
  }

  int most() const { return *std::ranges::max_element(counts_); }

 private:
  const char* start_;
  std::vector<int> counts_;
};

TEST(BackwardScratch, RegionsAreAlignedInsideTheWorkspaceAndShareNoByte) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto pick = [&](int low, int high) {
      return std::uniform_int_distribution<int>(low, high)(random);
    };
    Problem p;
    p.batch = pick(0, 3);
    p.kv_heads = pick(1, 3);
    p.heads = p.kv_heads * pick(1, 3);
    p.head_size = pick(1, 40);
    p.value_size = pick(1, 40);
    p.queries.rows = pick(0, 9);
    p.keys.rows = pick(0, 9);
    if (pick(0, 1) == 1) p.queries.offsets = p.keys.offsets = {&seed, 0, false};
    if (pick(0, 1) == 1) p.bias.data = &seed;
    const BackwardScratch::Wanted wanted{
        .dq_accum_count = std::int64_t{4} * pick(0, 1) * pick(1, 50), .splits = pick(1, 4)};

    const std::size_t bytes = BackwardScratch::carve(p, wanted, nullptr).bytes;
    std::vector<char> memory(bytes + 128);
    char* workspace = memory.data() + std::ptrdiff_t{16} * pick(0, 7);
    const BackwardScratch scratch = BackwardScratch::carve(p, wanted, workspace);
    ASSERT_EQ(scratch.bytes, bytes);
    ASSERT_EQ(scratch.dq_accum != nullptr, wanted.dq_accum_count > 0);

    Uses uses(workspace, bytes);
    uses.add(scratch.counters, BackwardScratch::kPassCounters * sizeof(int), alignof(int));
    uses.add_rows<LseDelta>(scratch.lse_delta, p.queries, p.batch, p.heads, 1, 8);
    if (Operand residuals = scratch.lse_delta; scratch.lse_delta.has_residuals()) {
      residuals.data = scratch.lse_delta.residual_of(residuals.at<LseDelta>(0, 0, 0));
      uses.add_rows<LseDelta>(residuals, p.queries, p.batch, p.heads, 1, 8);
    }
    uses.add(scratch.dq_accum, wanted.dq_accum_count * sizeof(float), 128);
    for (const PartialGradient& partial : {scratch.partial_dk, scratch.partial_dv}) {
      for (int job = 0; job < wanted.splits * partial.runs; ++job) {
        float* first = partial.at(job / partial.runs, 0, 0, 0);
        const Operand run{first + job % partial.runs * partial.run_stride(),
                          DType::float32,
                          {partial.at(0, 1, 0, 0) - partial.data, PartialGradient::kRun,
                           partial.at(0, 0, 0, 1) - partial.data}};
        uses.add_rows<float>(run, p.keys, p.batch, p.kv_heads, PartialGradient::kRun, 64);
      }
    }
    ASSERT_EQ(uses.most(), 1);
  }
}

TEST(DqAccum, VarlenSequencesShareNoBlock) {
  const std::array offsets{3, 3, 67, 68, 200, 256, 321};
  Problem p;
  p.batch = offsets.size() - 1;
  p.head_size = p.value_size = 64;
  p.queries.rows = offsets.back();
  p.heads = 2;
  p.queries.offsets = {offsets.data(), 1, false};
  std::vector<float> memory(DqAccum::of(p, 64).count(p.heads));
  const DqAccum sums = DqAccum::of(p, 64, memory.data());
  std::set<float*> blocks;
  for (int job = 0; job < p.heads * p.batch; ++job) {
    const Sequence sequence = p.queries.sequence(job % p.batch);
    for (int behind = 0; behind < sequence.length; behind += DqAccum::kQueries) {
      float* block =
          sums.block(job / p.batch, sums.first_m_block(job % p.batch, sequence.outer), behind);
      EXPECT_TRUE(blocks.insert(block).second);
      EXPECT_LT(block, memory.data() + memory.size());
    }
  }
}

}  // namespace
}  // namespace instride::attention::sm90

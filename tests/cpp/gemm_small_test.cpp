// Which GEMMs the Hopper engine gives to its small kernel, and in what tiles.
#include <random>

#include "gemm/decode/small.hpp"
#include "gemm_site.hpp"

namespace instride::test {
namespace {

using Tiles = gemm::sm90::small::Plan;

class SmallPlan : public GemmSupport {
 protected:
  MatmulTensors dense(std::int64_t m, std::int64_t n, std::int64_t k) const {
    return {compact({m, k}), compact({k, n}), compact({m, n})};
  }

  std::optional<Tiles> plan(const MatmulTensors& tensors) const {
    const MatmulDescription description{.device = site.device, .precision = precision};
    return Tiles::of(gemm::lower(description, nullptr, tensors).program, site.facts);
  }
};

TEST_F(SmallPlan, TakesSmallProductsAndCutsOnlyALongDepth) {
  EXPECT_EQ(plan(dense(256, 256, 64)).value_or(Tiles{}).splits, 1);
  EXPECT_GT(plan(dense(16, 128, 8192)).value_or(Tiles{}).splits, 1);
  EXPECT_EQ(plan(dense(16, 16, 1 << 18)).value_or(Tiles{}).splits, site.facts.sm_count);
  EXPECT_FALSE(plan(dense(4096, 4096, 64)));
  EXPECT_FALSE(plan(dense(64, 64, 1 << 30)));
}

TEST_F(SmallPlan, LeavesWhatItsKernelCannotDo) {
  const MatmulTensors bare = dense(64, 64, 128);
  MatmulTensors scaled = bare, added = bare, wide = bare, biased = bare, grouped = bare;
  scaled.alpha = 2;
  EXPECT_TRUE(plan(scaled));
  EXPECT_FALSE(plan(dense(64, 64, 0)));

  added.beta = 1;
  wide.out.dtype = DType::float32;
  biased.bias = compact({64});
  grouped.offsets = offsets;
  grouped.b = compact({4, 128, 64});
  for (const MatmulTensors& tensors : {added, wide, biased, grouped}) EXPECT_FALSE(plan(tensors));
  EXPECT_FALSE(Tiles::of(forward(moe(1, 32)).program, site.facts));
  precision = Format::mxfp8;
  EXPECT_FALSE(plan(bare));
}

TEST_F(SmallPlan, AllBlocksRunAtOnceAndThePartsIgnoreTheLayoutOfOut) {
  int served = 0;
  for (unsigned seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto size = [&](unsigned most_bits) {
      const unsigned most = 2U << random() % most_bits;
      return static_cast<int>(random() % most) + 1;
    };
    const int m = size(13), n = size(13), k = size(18);
    site.facts.sm_count = std::array{1, 16, 114, 132}[seed % 4];
    MatmulTensors tensors = dense(m, n, k);
    const std::optional<Tiles> by_rows = plan(tensors);
    tensors.out = transposed(compact({n, m}));
    const std::optional<Tiles> by_columns = plan(tensors);
    ASSERT_EQ(by_rows.has_value(), by_columns.has_value());
    if (!by_rows || !by_columns) continue;
    ++served;
    const int splits = by_rows->splits;
    ASSERT_EQ(by_columns->splits, splits);
    ASSERT_TRUE(!by_rows->in_cluster() || splits == 1 || splits == 2 || splits == 4 || splits == 8);
    ASSERT_LE(splits, ceil_div(k, gemm::kStepK));
    const auto expect_fits = [&](const Tiles& p, int rows, int columns) {
      EXPECT_TRUE((p.rows == 64 || p.rows == 128) && (p.columns == 64 || p.columns == 128));
      EXPECT_LE(ceil_div(rows, p.rows) * ceil_div(columns, p.columns) * splits,
                site.facts.sm_count);
    };
    if (m == 1 || n == 1) continue;  // A vector is stored either way.
    expect_fits(*by_rows, m, n);
    expect_fits(*by_columns, n, m);
  }
  EXPECT_GT(served, 500);
}

}  // namespace
}  // namespace instride::test

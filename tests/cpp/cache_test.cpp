// Appending to a cache and merging partial results: values, odd layouts and bad input.
#include <instride/cache.hpp>

#include "core/elements.hpp"
#include "memory.hpp"
#include "quant/elements.hpp"

namespace instride {
namespace {

using test::Memory;
using test::refused;
using test::succeeded;
using Code = Status::Code;
using Floats = std::vector<float>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

Tensor slice(Tensor tensor, int axis, std::int64_t first, std::int64_t size, int step = 1) {
  tensor.data =
      static_cast<char*>(tensor.data) + first * tensor.strides[axis] * element_bytes(tensor.dtype);
  tensor.shape[axis] = size;
  tensor.strides[axis] *= step;
  return tensor;
}

/// Where the element of this row-major number lies.
std::int64_t index_of(const Tensor& tensor, std::int64_t number) {
  std::int64_t index = 0;
  for (int axis = tensor.rank - 1; axis >= 0; number /= tensor.shape[axis--]) {
    index += number % tensor.shape[axis] * tensor.strides[axis];
  }
  return index;
}

float get(const Tensor& tensor, std::int64_t number) {
  const std::int64_t index = index_of(tensor, number);
  return tensor.dtype == DType::uint8
             ? quant::E4M3::decode(static_cast<const std::uint8_t*>(tensor.data)[index])
             : read_element(tensor.dtype, tensor.data, index);
}

class Cache : public testing::Test {
 protected:
  /// Compact, with values that every type holds exactly.
  Tensor random(std::initializer_list<std::int64_t> shape, DType dtype) {
    const Tensor tensor = memory_.zeros(shape, dtype);
    for (std::int64_t i = 0; i < tensor.shape[0] * tensor.strides[0]; ++i) {
      write_element(dtype, tensor.data, i, static_cast<float>(generator_() % 255) / 16 - 8);
    }
    return tensor;
  }

  Tensor floats(std::initializer_list<std::int64_t> shape, const Floats& values) {
    const Tensor tensor = memory_.zeros(shape);
    std::copy(values.begin(), values.end(), static_cast<float*>(tensor.data));
    return tensor;
  }

  Tensor table(std::int64_t batch, std::initializer_list<std::int32_t> entries) {
    return Tensor::compact(memory_.integers(entries).data, DType::int32, Device::cpu(),
                           {batch, std::ssize(entries) / batch});
  }

  template <class... Tensors>
  static Status run(DType dtype, const Tensors&... tensors) {
    const auto plan = Plan<CacheDescription, Tensors...>::create({Device::cpu(), dtype});
    return plan.ok() ? plan->run(tensors..., {}) : plan.status();
  }

  /// Rows 1 to 6 as three packed sequences, for 4 pages of 2 rows between two guard pages.
  AppendTensors numbered_rows() {
    guarded_ = memory_.zeros({6, 2, 1, 1});
    const Tensor rows = floats({6, 1, 1}, {1, 2, 3, 4, 5, 6});
    return {.k = rows,
            .v = rows,
            .k_cache = slice(guarded_, 0, 1, 4),
            .v_cache = memory_.zeros({4, 2, 1, 1}),
            .seqlens_k = memory_.integers({4, 0, 3}),
            .page_table = table(3, {3, 1, -7, 99, 0, 2}),
            .cu_seqlens_q = memory_.integers({0, 3, 3, 6})};
  }

  Floats appended(const AppendTensors& t) {
    std::fill_n(static_cast<float*>(guarded_.data), 12, 0.0F);
    EXPECT_TRUE(succeeded(run(DType::float32, t)));
    const Floats all = Memory::values(guarded_);
    EXPECT_EQ((Floats{all[0], all[1], all[10], all[11]}), Floats(4, 0));
    return {all.begin() + 2, all.end() - 2};
  }

  Memory memory_;
  Tensor guarded_;
  std::mt19937 generator_{1};
};

TEST_F(Cache, NewRowsBecomeTheLastOfTheirSequence) {
  AppendTensors t = numbered_rows();
  EXPECT_EQ(appended(t), (Floats{4, 5, 2, 3, 6, 0, 0, 1}));
  t.seqlens_q = memory_.integers({1, 0, 2});
  EXPECT_EQ(appended(t), (Floats{0, 4, 0, 1, 5, 0, 0, 0}));
}

TEST_F(Cache, RowsWithoutAPlaceAreDropped) {
  const AppendTensors valid = numbered_rows();
  AppendTensors t = valid;
  t.page_table = table(3, {4, 1, 0, 0, 0, -1});
  EXPECT_EQ(appended(t), (Floats{4, 5, 2, 3, 0, 0, 0, 0}));
  t = valid;
  t.seqlens_k = memory_.integers({6, 9, 1});
  EXPECT_EQ(appended(t), (Floats{6, 0, 0, 1, 0, 0, 0, 0}));
  t.seqlens_k = memory_.integers({INT32_MAX, 0, INT32_MIN});
  EXPECT_EQ(appended(t), Floats(8, 0));
  t = valid;
  t.cu_seqlens_q = memory_.integers({5, INT32_MAX, INT32_MIN, -1});
  Floats spoiled = appended(t);
  EXPECT_TRUE(std::isnan(std::exchange(spoiled[3], 0)));
  EXPECT_EQ(spoiled, Floats(8, 0));
  t.page_table->shape[1] = 0;
  t.cu_seqlens_q = valid.cu_seqlens_q;
  EXPECT_EQ(appended(t), Floats(8, 0));
}

TEST_F(Cache, InterleavedCachesTakeCopiesOrCodes) {
  constexpr int kHeads = 17, kRoom = 5, kNew = 2;
  const int lengths[] = {5, 3};
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
    for (const auto& [e4m3, size, step] :
         {std::tuple{false, 80, 1}, {false, 21, 2}, {true, 80, 1}, {true, 21, 2}}) {
      const Tensor both = memory_.zeros({2, kRoom, kHeads, 160}, e4m3 ? DType::uint8 : dtype);
      AppendTensors t{.k = random({2, kNew, kHeads, size}, dtype),
                      .v = slice(random({2, kNew, kHeads, 80}, dtype), 3, 0, size - 3, step),
                      .k_cache = slice(both, 3, 0, size, step),
                      .v_cache = slice(both, 3, step == 1 ? 80 : 1, size - 3, step),
                      .seqlens_k = memory_.integers({lengths[0], lengths[1]})};
      if (e4m3) t.k_scale = memory_.random({kHeads});
      if (e4m3) t.v_scale = floats({}, {0.013F});
      ASSERT_TRUE(succeeded(run(dtype, t)));

      for (const auto& [rows, cache, scale] :
           {std::tuple{t.k, t.k_cache, t.k_scale}, {t.v, t.v_cache, t.v_scale}}) {
        const std::int64_t columns = rows.shape[3], row_size = kHeads * columns;
        for (std::int64_t i = 0; i < 2 * kRoom * row_size; ++i) {
          const std::int64_t sequence = i / row_size / kRoom;
          const std::int64_t own = i / row_size % kRoom - (lengths[sequence] - kNew);
          float expected = 0;
          if (own >= 0 && own < kNew) {
            expected = get(rows, (sequence * kNew + own) * row_size + i % row_size);
          }
          if (scale) {
            const float scaled = expected / get(*scale, i / columns % kHeads);
            expected = quant::E4M3::decode(quant::E4M3::encode(scaled));
          }
          ASSERT_EQ(get(cache, i), expected) << name(dtype) << e4m3 << size << " at " << i;
        }
      }
    }
  }
}

TEST_F(Cache, BadAppendsAreRefused) {
  const AppendTensors valid = numbered_rows();
  const auto with = [&](auto member, const Tensor& tensor) {
    AppendTensors t = valid;
    t.*member = tensor;
    return run(DType::float32, t);
  };
  using T = AppendTensors;
  EXPECT_TRUE(refused(with(&T::v_cache, valid.k_cache), Code::invalid_value, {"overlaps"}));
  EXPECT_TRUE(refused(with(&T::v, memory_.zeros({5, 1, 1})), Code::invalid_value, {"v has"}));
  EXPECT_TRUE(refused(with(&T::k, memory_.zeros({6})), Code::invalid_value, {"k has", "rank 3"}));
  EXPECT_TRUE(refused(with(&T::v_cache, memory_.zeros({4, 2, 1, 1}, DType::uint8)),
                      Code::invalid_type, {"v_cache"}));
  EXPECT_TRUE(refused(with(&T::k_scale, floats({}, {1})), Code::invalid_value, {"k_scale"}));
  EXPECT_TRUE(refused(with(&T::page_table, table(1, {0})), Code::invalid_value, {"page_table"}));
  EXPECT_TRUE(
      refused(with(&T::seqlens_k, memory_.integers({1})), Code::invalid_value, {"seqlens_k"}));
  EXPECT_EQ(Memory::values(guarded_), Floats(12, 0));
}

TEST_F(Cache, MergeAndItsGradientsFollowTheFormulas) {
  constexpr int kBatch = 2, kRows = 7, kHeads = 3;
  constexpr DType kWide = DType::float32, kBrain = DType::bfloat16, kHalf = DType::float16;
  for (const auto& [a_type, b_type, type] :
       {std::tuple{kWide, kWide, kWide}, {kBrain, kWide, kBrain}, {kHalf, kHalf, kWide}}) {
    for (const auto& [size, step] : {std::pair{136, 1}, {13, 1}, {67, 2}}) {
      const auto part = [&, size = size, step = step](DType dtype) -> AttentionPart {
        return {slice(random({kBatch, kRows, kHeads, 136}, dtype), 3, 0, size, step),
                memory_.random({kBatch, kHeads, kRows})};
      };
      const MergeTensors t{part(a_type), part(b_type), part(type)};
      const MergeGradients g{part(type).out, part(type).lse, part(a_type), part(b_type)};
      ASSERT_TRUE(succeeded(run(type, t)));
      ASSERT_TRUE(succeeded(run(type, t, g)));

      const auto expect = [](const Tensor& tensor, int number, double expected) {
        const double rounding = tensor.dtype == kWide ? 0 : 0x1p-8 * std::fabs(expected);
        EXPECT_NEAR(get(tensor, number), expected, rounding + 4e-6);
      };
      for (int line = 0; line < kBatch * kRows * kHeads; ++line) {
        const int at =
            (line / kHeads / kRows * kHeads + line % kHeads) * kRows + line / kHeads % kRows;
        const double a = std::exp(double{get(t.a.lse, at)}), b = std::exp(double{get(t.b.lse, at)});
        const double wa = a / (a + b), wb = b / (a + b);
        double da = get(*g.dlse, at), db = da;
        for (int i = line * size; i < (line + 1) * size; ++i) {
          const double out = wa * get(t.a.out, i) + wb * get(t.b.out, i), dout = get(g.dout, i);
          expect(t.merged.out, i, out);
          expect(g.da.out, i, wa * dout);
          expect(g.db.out, i, wb * dout);
          da += dout * (get(t.a.out, i) - out);
          db += dout * (get(t.b.out, i) - out);
        }
        expect(t.merged.lse, at, std::log(a + b));
        EXPECT_NEAR(get(g.da.lse, at), wa * da, 2e-4);
        EXPECT_NEAR(get(g.db.lse, at), wb * db, 2e-4);
      }
    }
  }
}

TEST_F(Cache, MergeTakesEmptyPartsAndHugeLogits) {
  const auto part = [&](const Floats& out, const Floats& lse) -> AttentionPart {
    return {floats({6, 1, 1}, out), floats({1, 6}, lse)};
  };
  const Floats stale(6, kNan);
  const MergeTensors t{
      part({kNan, kNan, 2, 2, 2, 2}, {-kInfinity, -kInfinity, kInfinity, kInfinity, 3e38F, 3e38F}),
      part({kNan, 4, 4, 4, 4, 4}, {-kInfinity, 5, 5, kInfinity, 3e38F, -3e38F}),
      part(stale, stale)};
  const MergeGradients g{floats({6, 1, 1}, {kNan, 1, 1, 1, 1, 1}), memory_.filled({1, 6}, 3),
                         part(stale, stale), part(stale, stale)};
  ASSERT_TRUE(succeeded(run(DType::float32, t)));
  ASSERT_TRUE(succeeded(run(DType::float32, t, g)));
  EXPECT_EQ(Memory::values(t.merged.out), (Floats{0, 4, 2, 3, 3, 2}));
  EXPECT_EQ(Memory::values(t.merged.lse),
            (Floats{-kInfinity, 5, kInfinity, kInfinity, 3e38F, 3e38F}));
  EXPECT_EQ(Memory::values(g.da.out), (Floats{0, 0, 1, 0.5, 0.5, 1}));
  EXPECT_EQ(Memory::values(g.db.out), (Floats{0, 1, 0, 0.5, 0.5, 0}));
  EXPECT_EQ(Memory::values(g.da.lse), (Floats{0, 0, 3, 1, 1, 3}));
  EXPECT_EQ(Memory::values(g.db.lse), (Floats{0, 3, 0, 2, 2, 0}));
}

TEST_F(Cache, BadMergesAreRefused) {
  const auto part = [&](DType dtype = DType::float32, std::int64_t rows = 2) -> AttentionPart {
    return {memory_.zeros({2, 3, 4}, dtype), memory_.zeros({3, rows})};
  };
  const DType wide = DType::float32;
  const AttentionPart a = part();
  EXPECT_TRUE(refused(run(wide, MergeTensors{part(DType::bfloat16), part(DType::float16), a}),
                      Code::invalid_type, {"b.out"}));
  EXPECT_TRUE(
      refused(run(wide, MergeTensors{a, part(wide, 3), part()}), Code::invalid_value, {"b.lse"}));
  EXPECT_TRUE(refused(run(wide, MergeTensors{a, part(), a}), Code::invalid_value, {"overlaps"}));
  EXPECT_TRUE(refused(
      run(wide, MergeTensors{a, a, a}, MergeGradients{a.out, {}, part(DType::float16), part()}),
      Code::invalid_type, {"da.out"}));
}

}  // namespace
}  // namespace instride

// Attention over pages and E4M3 caches, observed on the cpu engine.
#include <cmath>
#include <numeric>

#include "attention/cpu/scratch.hpp"
#include "attention/cpu/task_scheduler.hpp"
#include "attention/host/lower.hpp"
#include "call.hpp"
#include "quant/elements.hpp"

namespace instride::test {
namespace {

using attention::Pages;

template <class T>
T& element(const Tensor& tensor, std::initializer_list<std::int64_t> index) {
  return static_cast<T*>(tensor.data)[std::inner_product(index.begin(), index.end(),
                                                         tensor.strides.begin(), std::int64_t{0})];
}

/// Entry `index` of the first axis, which stays.
Tensor entry_of(Tensor tensor, std::int64_t index) {
  tensor.data =
      static_cast<char*>(tensor.data) + index * tensor.strides[0] * element_bytes(tensor.dtype);
  tensor.shape[0] = 1;
  return tensor;
}

/// Moves the keys of a dense call with `seqlens_k` into pages, in falling order. Unused slots hold
/// NaN, and unused entries name no page. With `transposed`, a page's rows are its innermost axis.
void paginate(Call& call, std::int64_t size, bool transposed) {
  AttentionTensors& t = call.tensors;
  const std::int64_t batch = t.k.shape[0];
  const std::int64_t entries = ceil_div(t.k.shape[1], size);
  t.page_table = call.zeros({batch, entries}, DType::int64);
  std::fill_n(static_cast<std::int64_t*>(t.page_table->data), batch * entries, INT64_MIN);
  for (Tensor* dense : {&t.k, &t.v}) {
    Tensor pages = call.filled({batch * entries, size, 2, 8}, NAN);
    if (transposed) pages.strides = {size * 16, 1, size * 8, size};
    for (std::int64_t b = 0; b < batch; ++b) {
      for (std::int64_t key = 0; key < element<std::int32_t>(*t.seqlens_k, {b}); ++key) {
        const std::int64_t page = batch * entries - 1 - (key / size * batch + b);
        element<std::int64_t>(*t.page_table, {b, key / size}) = page;
        for (int i = 0; i < 16; ++i) {
          element<float>(pages, {page, key % size, i / 8, i % 8}) =
              element<float>(*dense, {b, key, i / 8, i % 8});
        }
      }
    }
    *dense = pages;
  }
}

Call uneven(std::int64_t queries) {
  Call call(3, queries, 230);
  call.tensors.seqlens_k = call.integers({230, 0, 101});
  call.tensors.sinks = call.random({4});
  call.description.causal = true;
  call.description.window_left = 150;
  return call;
}

/// out and then lse, of a run that starts from untouched ones.
std::vector<float> results(Call& call) {
  call.tensors.out = call.untouched_like(call.tensors.out);
  call.tensors.lse = call.untouched_like(*call.tensors.lse);
  EXPECT_TRUE(succeeded(call.run()));
  std::vector<float> all = Call::values(call.tensors.out);
  for (const float lse : Call::values(*call.tensors.lse)) all.push_back(lse);
  return all;
}

TEST(Pages, PlaceDividesTheKeyAndKnowsAnEntryOfNoPage) {
  const auto place = [](const Pages& pages, int outer, int key) {
    const Pages::Place at = pages.place(outer, key);
    return std::pair(at.outer, at.row);
  };
  EXPECT_EQ(place({}, 3, 70), std::pair(3, 70));

  // Two sequences of three entries, stored by columns.
  const std::array<std::int32_t, 6> narrow{4, 2, -1, 0, 5, 3};
  const std::array<std::int64_t, 6> wide{4, 2, INT64_MIN, 0, std::int64_t{1} << 32, 3};
  const std::array named{4, 2, -1, 0, -1, 3};
  for (const Integers table : {Integers{narrow.data(), 2, false}, Integers{wide.data(), 2, true}}) {
    for (const int size : {1, 3, 16, 1000, attention::kMaxRows / 3}) {
      const Pages pages{.table = table, .batch = 1, .size = Divisor(size), .count = 5};
      for (int i = 0; i < 6; ++i) {
        for (const int row : {0, size / 2, size - 1}) {
          EXPECT_EQ(place(pages, i % 2, i / 2 * size + row), std::pair(named[i], row));
        }
      }
    }
  }
}

TEST(Pages, GiveTheBitsOfTheSameKeysUnpaged) {
  for (const std::int64_t queries : {1, 40}) {
    for (const std::int64_t size : {1, 7, 16, 256}) {
      for (const bool transposed : {false, true}) {
        Call call = uneven(queries);
        const std::vector<float> expected = results(call);
        paginate(call, size, transposed);
        ASSERT_EQ(results(call), expected) << queries << " queries, page size " << size;
      }
    }
  }
}

TEST(Pages, ASequenceHasTheSameBitsAloneAndInAPackedBatch) {
  Call call = uneven(40);
  paginate(call, 16, false);
  const AttentionTensors dense = call.tensors;
  call.tensors.q = Tensor::compact(dense.q.data, DType::float32, Device::cpu(), {120, 4, 8});
  call.tensors.out = call.zeros({120, 4, 8});
  call.tensors.lse.reset();
  call.tensors.cu_seqlens_q = call.integers({0, 40, 80, 120});
  call.tensors.seqlens_q = call.integers({40, 3, 1});
  ASSERT_TRUE(succeeded(call.run()));
  const AttentionTensors packed = call.tensors;

  for (std::int64_t b = 0; b < 3; ++b) {
    call.tensors = dense;
    call.tensors.q = entry_of(dense.q, b);
    call.tensors.q.shape[1] = element<std::int32_t>(*packed.seqlens_q, {b});
    call.tensors.out = call.untouched_like(call.tensors.q);
    call.tensors.lse.reset();
    call.tensors.page_table = entry_of(*dense.page_table, b);
    call.tensors.seqlens_k = entry_of(*dense.seqlens_k, b);
    ASSERT_TRUE(succeeded(call.run()));
    const std::vector<float> alone = Call::values(call.tensors.out);
    EXPECT_TRUE(std::equal(alone.begin(), alone.end(), &element<float>(packed.out, {b * 40}))) << b;
  }
}

/// The number of threads decides only the size of the tasks and who takes them.
TEST(Pages, TheSizeOfTheTasksChangesNoBit) {
  namespace cpu = attention::cpu;
  Call call = uneven(90);
  paginate(call, 16, false);
  const auto in_tasks_of = [&](int size) {
    call.tensors.out = call.untouched_like(call.tensors.out);
    const attention::Problem problem = attention::lower(call.description, call.tensors);
    const std::size_t bytes = cpu::scratch_bytes<cpu::ForwardScratch>(8, 8);
    const Team team(1, call.garbage(Team::workspace_bytes(1, bytes)).data, bytes);
    team.share(cpu::TaskScheduler(problem, cpu::Axis::queries, size),
               [&](const cpu::Task& task, void* scratch) {
                 cpu::baseline::kKernels.out(problem, task, scratch);
               });
    return Call::values(call.tensors.out);
  };
  for (int size = cpu::kMinTaskRows; size < cpu::kMaxTaskRows; size *= 2) {
    EXPECT_EQ(in_tasks_of(size), in_tasks_of(cpu::kMaxTaskRows)) << size;
  }
}

TEST(Pages, DecodingTakesAGroupsHeadsInOneTask) {
  Call call = uneven(1);
  paginate(call, 16, false);
  const attention::Problem problem = attention::lower(call.description, call.tensors);
  attention::cpu::TaskScheduler tasks(problem, attention::cpu::Axis::queries,
                                      attention::cpu::kMinTaskRows);
  std::vector<int> rows;
  while (const auto task = tasks.seek(std::ssize(rows))) rows.push_back(task->count);
  EXPECT_EQ(rows, std::vector(3 * 2, 2));
}

TEST(Pages, LengthsDefaultToTheTablesRoomAndAreNanPastIt) {
  Call call(1, 2, 12);
  call.tensors.seqlens_k = call.integers({12});
  call.tensors.bias = call.random({2, 12});
  const std::vector<float> expected = results(call);
  paginate(call, 4, false);
  call.tensors.seqlens_k = call.integers({13});
  EXPECT_TRUE(std::ranges::all_of(results(call), [](float x) { return std::isnan(x); }));
  call.tensors.seqlens_k.reset();
  EXPECT_EQ(results(call), expected);

  call.tensors.page_table->shape[1] = INT64_MAX;
  call.tensors.page_table->strides[1] = 0;
  EXPECT_EQ(attention::lower(call.description, call.tensors).keys.rows, attention::kMaxRows);
}

TEST(Pages, NoPagesNoSlotsOrNoEntriesHoldOnlyEmptySequences) {
  for (const auto& [pages, size, entries] : {std::array{0, 4, 3}, {5, 0, 3}, {5, 4, 0}}) {
    Call call = Call::packed({0, 2, 6});
    call.tensors.k = call.tensors.v = call.filled({pages, size, 2, 8}, NAN);
    call.tensors.page_table = call.zeros({2, entries}, DType::int32);
    call.tensors.seqlens_k = call.integers({9, 9});
    ASSERT_TRUE(succeeded(call.run()));
    for (const float x : Call::values(call.tensors.out)) ASSERT_TRUE(std::isnan(x));
    call.tensors.seqlens_k = call.integers({0, 0});
    ASSERT_TRUE(succeeded(call.run()));
    EXPECT_EQ(Call::values(call.tensors.out), std::vector<float>(192, 0));
    EXPECT_EQ(Call::values(*call.tensors.lse), std::vector<float>(24, -INFINITY));
  }
}

TEST(E4M3Cache, EveryCodeExpandsExactly) {
  Call call(1, 1, 1);
  call.description.value_head_size = 128;
  call.tensors.k = call.zeros({1, 1, 2, 8}, DType::uint8);
  call.tensors.v = call.zeros({1, 1, 2, 128}, DType::uint8);
  call.tensors.out = call.zeros({1, 1, 4, 128});
  std::iota(&element<std::uint8_t>(call.tensors.v, {}),
            &element<std::uint8_t>(call.tensors.v, {}) + 256, 0);
  ASSERT_TRUE(succeeded(call.run()));
  for (int bits = 0; bits < 256; ++bits) {
    const float value = element<float>(call.tensors.out, {0, 0, bits / 128 * 2, bits % 128});
    const float expected = quant::E4M3::decode(bits);
    EXPECT_TRUE(std::isnan(expected) ? std::isnan(value) : value == expected) << bits;
  }
}

TEST(E4M3Cache, HoldsCodesTimesTheirScales) {
  Call call = uneven(3);
  call.description.softcap = 5;
  paginate(call, 7, true);
  AttentionTensors coded = call.tensors;
  coded.k_scale = call.zeros({2});
  element<float>(*coded.k_scale, {0}) = 0x1p-5F;
  element<float>(*coded.k_scale, {1}) = -2;
  coded.v_scale = call.filled({}, 0.25F);

  // Rounds `values` in place. The scales are powers of two, so both calls round alike.
  const auto encode = [&](const Tensor& values, const Tensor& scales) {
    Tensor quantized = values;
    quantized.dtype = DType::uint8;
    quantized = call.untouched_like(quantized);
    for (std::int64_t i = 0; i < values.shape[0] * values.strides[0]; ++i) {
      const float scale = static_cast<float*>(scales.data)[scales.rank * (i / (7 * 8) % 2)];
      float& value = static_cast<float*>(values.data)[i];
      const std::uint32_t bits = quant::E4M3::encode(value / scale);
      static_cast<std::uint8_t*>(quantized.data)[i] = bits;
      value = quant::E4M3::decode(bits) * scale;
    }
    return quantized;
  };
  coded.k = encode(call.tensors.k, *coded.k_scale);
  coded.v = encode(call.tensors.v, *coded.v_scale);
  const std::vector<float> expected = results(call);
  call.tensors = coded;
  EXPECT_EQ(results(call), expected);
}

TEST(Caches, HaveNoBackward) {
  constexpr auto kUnsupported = Status::Code::unsupported;
  Call paged = uneven(2);
  paginate(paged, 16, false);
  paged.prepare_backward();
  EXPECT_TRUE(refused(paged.run_backward(), kUnsupported, {"page_table", "backward"}));

  Call coded;
  coded.tensors.k = coded.tensors.v = coded.zeros({2, 7, 2, 8}, DType::uint8);
  coded.prepare_backward();
  EXPECT_TRUE(refused(coded.run_backward(), kUnsupported, {"E4M3", "backward"}));
  EXPECT_TRUE(Call::is_untouched(paged.gradients.dq) && Call::is_untouched(coded.gradients.dq));
}

}  // namespace
}  // namespace instride::test

// Counts this program's calls of operator new, on every thread.
#include <atomic>
#include <cstdlib>
#include <instride/quant.hpp>
#include <new>

#include "attention/host/lower.hpp"
#include "attention/host/support.hpp"
#include "c_call.hpp"
#include "call.hpp"
#include "core/checked_call.hpp"
#include "core/threads.hpp"
#include "gemm/host/support.hpp"
#include "gemm_call.hpp"
#include "sparse_call.hpp"

namespace {

std::atomic<int> allocations = 0;

void* counted(std::size_t bytes, std::size_t alignment) {
  ++allocations;
  void* memory = std::aligned_alloc(alignment, (bytes / alignment + 1) * alignment);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

}  // namespace

// The array and nothrow forms call these. Were they inlined, GCC would warn of mismatches.
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  return counted(bytes, alignof(std::max_align_t));
}
[[gnu::noinline]] void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return counted(bytes, static_cast<std::size_t>(alignment));
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }

namespace instride::test {
namespace {

template <class Work>
int allocations_in(const Work& work) {
  const int before = allocations;
  work();
  return allocations - before;
}

TEST(Allocation, NoneInARunThroughTheCApi) {
  Memory memory;
  const Tensor x = memory.random({1, 9, 2, 8});
  const CCall call("attention", {integer("causal", 1), word("engine", "cpu")},
                   {{"q", x}, {"k", x}, {"v", x}, {"out", memory.random_like(x)}});
  std::size_t bytes = 0;
  ASSERT_TRUE(gave(call.bound(bytes), INSTRIDE_OK));
  const Workspace workspace = memory.garbage(bytes);
  instride_status status = call.run(workspace);
  EXPECT_EQ(allocations_in([&] { status = call.run(workspace); }), 0);
  EXPECT_TRUE(gave(status, INSTRIDE_OK));
}

TEST(Allocation, NoneInPlanningAndRunningOnceTheThreadsExist) {
  Call warm_up(4, 256, 256);
  ASSERT_GT(allocations_in([&] { ASSERT_TRUE(succeeded(warm_up.run())); }), 0);

  Call call = Call::packed({0, 100, 700});
  call.tensors.sinks = call.random({4});
  call.tensors.bias = call.random({600, 600});
  call.description.dropout = 0.1F;
  const Workspace workspace = call.workspace(*AttentionPlan::create(call.description));
  Status status;
  const auto plan_and_run = [&] {
    const Result<AttentionPlan> plan = AttentionPlan::create(call.description);
    status = plan->run(call.tensors, {workspace.data, plan->workspace_bytes(call.tensors)});
  };
  EXPECT_EQ(allocations_in(plan_and_run), 0);
  EXPECT_TRUE(succeeded(status));

  call.prepare_backward();
  void* scratch = call.workspace(*AttentionBackwardPlan::create(call.description)).data;
  const auto plan_and_run_backward = [&] {
    const Result<AttentionBackwardPlan> plan = AttentionBackwardPlan::create(call.description);
    status = plan->run(call.tensors, call.gradients,
                       {scratch, plan->workspace_bytes(call.tensors, call.gradients)});
  };
  EXPECT_EQ(allocations_in(plan_and_run_backward), 0);
  EXPECT_TRUE(succeeded(status));
}

TEST(Allocation, NoneInCheckingACallThatNoFasterEngineCouldRun) {
  using Checked = plan::CheckedCall<AttentionDescription, AttentionTensors>;
  const Call call;
  const auto check = [&] { EXPECT_TRUE(Checked::create(call.description, call.tensors).ok()); };
  EXPECT_EQ(allocations_in(check), 0);
}

/// Of planning, sizing the workspace and running.
template <class Description, class... Tensors>
int allocations_in_plan(Memory& memory, const Description& description, const Tensors&... tensors) {
  using Plan = instride::Plan<Description, Tensors...>;
  void* scratch = memory.garbage(Plan::create(description)->workspace_bytes(tensors...)).data;
  Status status;
  const int count = allocations_in([&] {
    const Result<Plan> plan = Plan::create(description);
    status = plan->run(tensors..., {scratch, plan->workspace_bytes(tensors...)});
  });
  EXPECT_TRUE(succeeded(status));
  return count;
}

TEST(Allocation, NoneInAnyGemmOnceTheThreadsExist) {
  share_work(thread_count(), [](int /*worker*/) {});
  for (const Form form : {Form::dense, Form::m_grouped, Form::k_grouped}) {
    Matmul call(form);
    EXPECT_EQ(allocations_in_plan(call, call.description, call.tensors), 0);
  }
  for (const Rows rows : {Rows::grouped, Rows::routed}) {
    Mlp call(rows, {.tokens = 300, .hidden = 96, .width = 80});
    EXPECT_EQ(allocations_in_plan(call, call.description, call.tensors), 0);
    EXPECT_EQ(allocations_in_plan(call, call.description, call.tensors, call.gradients), 0);
    call.description.precision = Format::mxfp8;
    EXPECT_EQ(allocations_in_plan(call, call.description, call.tensors), 0);
    EXPECT_EQ(allocations_in_plan(call, call.description, call.tensors, call.gradients), 0);
  }
  Mlp call(Rows::grouped);
  EXPECT_EQ(allocations_in_plan(call, call.description, call.glu), 0);
  EXPECT_EQ(allocations_in_plan(call, call.description, call.glu_backward), 0);
}

TEST(Allocation, NoneInTheQuantisersOnceTheThreadsExist) {
  share_work(thread_count(), [](int /*worker*/) {});
  Memory memory;
  const Tensor x = memory.random({300, 200});
  const QuantDescription description{Device::cpu(), DType::float32};
  const Quantized q{.axis = BlockAxis::column,
                    .length = 300,
                    .data = memory.zeros({300, 200}, DType::uint8),
                    .scales = memory.zeros({11, 200}, DType::uint8),
                    .offsets = memory.integers({70, 290})};
  EXPECT_EQ(allocations_in_plan(memory, description, QuantizeTensors{x, q}), 0);
  EXPECT_EQ(allocations_in_plan(memory, description, DequantizeTensors{q, x}), 0);
}

TEST(Allocation, NoneInAnySparsePlanOnceTheThreadsExist) {
  share_work(thread_count(), [](int /*worker*/) {});
  SparseCall call;
  const auto count = [&](const auto&... tensors) {
    return allocations_in_plan(call, call.description, tensors...);
  };
  for (int operation = 0; operation <= SparseCall::kLossBackward; ++operation) {
    EXPECT_EQ(call.with(static_cast<SparseCall::Operation>(operation), count), 0) << operation;
  }
}

TEST(Allocation, NoneInChoosingSm90EvenWhenTheChoiceIsRecorded) {
  const std::array targets{90};
  const Site site{Device::cuda(), {.compute_capability = 90}, {targets, {}}};
  const AttentionDescription description{
      .device = site.device, .heads = 8, .kv_heads = 8, .head_size = 64};
  const Tensor all = Tensor::compact(nullptr, DType::bfloat16, site.device, {2, 9, 8, 64});
  std::vector<Choice::Declined> declined;
  const auto choose = [&] {
    const attention::Problem problem = attention::lower(description, {all, all, all, all});
    EXPECT_TRUE(attention::choose(site, description, &problem, &declined).ok());

    // sm90 tries this weight's rows before its columns.
    const Tensor square = Tensor::compact(nullptr, DType::bfloat16, site.device, {64, 64});
    const gemm::Lowered product =
        gemm::lower(MatmulDescription{site.device}, nullptr, {square, transposed(square), square});
    EXPECT_TRUE(gemm::choose(site, {"a", DType::bfloat16, {}}, &product, &declined).ok());
  };
  EXPECT_EQ(allocations_in(choose), 0);
}

}  // namespace
}  // namespace instride::test

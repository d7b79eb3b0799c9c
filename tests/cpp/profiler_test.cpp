// Plays the profiler: NVTX hands its calls to a tool that is linked into the program.
#include "build_config.hpp"
#include "call.hpp"
#include "gemm_call.hpp"
#include "sparse_call.hpp"

#if INSTRIDE_WITH_CUDA

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

namespace {

/// Only the test below listens, so other tests neither allocate here nor race.
thread_local std::vector<std::string>* events = nullptr;

int push(const char* name) {
  if (events != nullptr) events->emplace_back(name);
  return 0;
}

int pop() { return push("end"); }

int attach(NvtxGetExportTableFunc_t export_table) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}

}  // namespace

extern "C" {
NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr = attach;
}

TEST(Profiler, SeesOneRangeForACall) {
  std::vector<std::string> seen;
  events = &seen;
  instride::test::Call call;
  call.prepare_backward();
  EXPECT_TRUE(call.run_backward().ok());
  events = nullptr;
  EXPECT_EQ(seen, (std::vector<std::string>{"instride::attention", "end",
                                            "instride::attention_backward", "end"}));
}

TEST(Profiler, SeesEachProductUnderItsPythonName) {
  using namespace instride::test;
  std::vector<std::string> seen;
  events = &seen;
  EXPECT_TRUE(Matmul(Form::dense).run().ok());
  EXPECT_TRUE(Matmul(Form::m_grouped).run().ok());
  for (const Rows rows : {Rows::grouped, Rows::routed}) {
    Mlp call(rows);
    EXPECT_TRUE(call.run().ok() && call.run_backward().ok());
  }
  Mlp call(Rows::grouped);
  EXPECT_TRUE(call.run_glu().ok() && call.run_glu_backward().ok());
  events = nullptr;

  std::vector<std::string> expected;
  for (const std::string name : {"matmul", "grouped_matmul", "grouped_mlp", "grouped_mlp_backward",
                                 "moe", "moe_backward", "grouped_glu", "grouped_glu_backward"}) {
    expected.insert(expected.end(), {"instride::" + name, "end"});
  }
  EXPECT_EQ(seen, expected);
}

TEST(Profiler, SeesEachSparseCallUnderItsPythonName) {
  using instride::test::SparseCall;
  SparseCall call;
  std::vector<std::string> seen, expected;
  events = &seen;
  int operation = 0;
  for (const std::string name : {"sparse_attention", "sparse_attention_backward", "indexer_scores",
                                 "indexer_scores_backward", "topk", "indexer_topk", "indexer_loss",
                                 "indexer_loss_backward"}) {
    EXPECT_TRUE(call.run(static_cast<SparseCall::Operation>(operation++)).ok());
    expected.insert(expected.end(), {"instride::" + name, "end"});
  }
  events = nullptr;
  EXPECT_EQ(seen, expected);
}

#else

TEST(Profiler, SeesOneRangeForACall) { GTEST_SKIP() << "NVTX comes with the CUDA toolkit"; }

#endif

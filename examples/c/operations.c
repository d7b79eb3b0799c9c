// Runs causal attention and a GEMM through the C API, and checks both.
#include <instride/instride.h>
#include <math.h>

#include "buffers.h"

static void check(instride_status status) {
  if (status != INSTRIDE_OK) stop(instride_last_error());
}

/// Runs a plan whose last argument is its one output, and copies that to `result`.
static void run(const instride_plan* plan, instride_argument* arguments, size_t count,
                uint16_t* result, size_t result_bytes) {
  // The output has no tensor yet, so the explanation gives its shape.
  instride_explanation explanation;
  check(instride_explain(plan, arguments, count, &explanation));
  instride_output* wanted = &explanation.outputs[0];
  size_t bytes = wanted->type_bits / 8;
  for (int axis = 0; axis < wanted->ndim; ++axis) bytes *= (size_t)wanted->shape[axis];
  if (bytes != result_bytes) stop("the output has an unexpected size");

  const DLTensor out = view(allocate(bytes), wanted->ndim, wanted->shape, NULL);
  void* workspace = allocate(explanation.workspace_bytes);
  arguments[count - 1].tensor = &out;
  check(instride_run(plan, arguments, count, workspace, explanation.workspace_bytes, stream));
  arguments[count - 1].tensor = NULL;
  copy(result, out.data, bytes);
  release(workspace);
  release(out.data);
  printf("engine %s, ", explanation.engine);
}

/// A few roundings to bfloat16's 8 bits.
static void expect_close(uint16_t found, double exact) {
  if (!(fabs(to_float(found) - exact) <= (1 + fabs(exact)) / 128)) stop("a result is wrong");
}

static void attention(void) {
  enum { kTokens = 40, kHeads = 2, kSize = 64 };
  static uint16_t qkv[kTokens][3][kHeads][kSize], out[kTokens][kHeads][kSize];

  // q, k and v are slices of one fused buffer.
  void* fused = random_buffer((uint16_t*)qkv, sizeof qkv / sizeof(uint16_t));
  int64_t shape[] = {1, kTokens, kHeads, kSize}, strides[] = {0, 3 * kHeads * kSize, kSize, 1};
  DLTensor q = view(fused, 4, shape, strides), k = q, v = q;
  k.byte_offset = sizeof qkv[0][0];
  v.byte_offset = 2 * sizeof qkv[0][0];

  const instride_option causal = {.name = "causal", .kind = INSTRIDE_INTEGER, .integer = 1};
  instride_plan* plan = NULL;
  check(instride_plan_create("attention", &causal, 1, &plan));
  instride_argument arguments[] = {
      {"q", &q, NULL}, {"k", &k, NULL}, {"v", &v, NULL}, {"out", NULL, NULL}};
  run(plan, arguments, 4, (uint16_t*)out, sizeof out);
  instride_plan_destroy(plan);
  release(fused);

  for (int row = 0; row < kTokens; ++row) {
    for (int head = 0; head < kHeads; ++head) {
      double total = 0, sums[kSize] = {0};
      for (int key = 0; key <= row; ++key) {
        double logit = 0;
        for (int i = 0; i < kSize; ++i) {
          logit += to_float(qkv[row][0][head][i]) * to_float(qkv[key][1][head][i]);
        }
        const double weight = exp(logit / sqrt(kSize));
        total += weight;
        for (int i = 0; i < kSize; ++i) sums[i] += weight * to_float(qkv[key][2][head][i]);
      }
      for (int i = 0; i < kSize; ++i) expect_close(out[row][head][i], sums[i] / total);
    }
  }
  puts("attention is right");
}

static void matmul(void) {
  enum { kRows = 24, kDepth = 64, kColumns = 48 };
  static uint16_t x[kRows][kDepth], weight[kColumns][kDepth], out[kRows][kColumns];

  // The weight is stored (N, K), and passed as its transposed view.
  int64_t a_shape[] = {kRows, kDepth}, b_shape[] = {kDepth, kColumns}, b_strides[] = {1, kDepth};
  const DLTensor a = view(random_buffer((uint16_t*)x, kRows * kDepth), 2, a_shape, NULL);
  const DLTensor b =
      view(random_buffer((uint16_t*)weight, kColumns * kDepth), 2, b_shape, b_strides);

  const instride_option alpha = {.name = "alpha", .kind = INSTRIDE_REAL, .real = 0.5};
  instride_plan* plan = NULL;
  check(instride_plan_create("matmul", &alpha, 1, &plan));
  instride_argument arguments[] = {{"a", &a, NULL}, {"b", &b, NULL}, {"out", NULL, NULL}};
  run(plan, arguments, 3, (uint16_t*)out, sizeof out);
  instride_plan_destroy(plan);
  release(a.data);
  release(b.data);

  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < kColumns; ++column) {
      double sum = 0;
      for (int i = 0; i < kDepth; ++i) sum += to_float(x[row][i]) * to_float(weight[column][i]);
      expect_close(out[row][column], sum / 2);
    }
  }
  puts("matmul is right");
}

int main(void) {
  open_device();
  attention();
  matmul();
  return 0;
}

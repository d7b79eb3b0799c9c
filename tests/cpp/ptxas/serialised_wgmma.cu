// Must be refused: it touches an accumulator while the product is in flight.
#include <cstdint>

__global__ void serialised_wgmma(float* out, std::uint64_t a, std::uint64_t b, int steps) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  for (int step = 0; step < steps; ++step) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0,%1,%2,%3}, %4, %5, 1, 1, 1, 0, 0;"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "l"(a), "l"(b));
    d[0] *= out[step];
  }
  asm volatile("wgmma.commit_group.sync.aligned;");
  asm volatile("wgmma.wait_group.sync.aligned 0;");
  *out = d[0] + d[1] + d[2] + d[3];
}

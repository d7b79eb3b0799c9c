// Attention's named kernels, fastest first. host/choose.cpp picks among these rows, and the
// *.typed.cu files compile them. docs/kernels.md gives the reasons for the tiles.
#pragma once

namespace instride::attention {

struct TileShape {
  int m = 0, n = 0;  ///< Resident rows, and streamed ones in a step.
};

/// It serves heads up to its sizes, and loads their missing columns as zeros.
struct NamedKernel {
  const char* name;
  int head_size = 0, value_size = 0;
  TileShape tile = {};  ///< In backward, of the pass for dK and dV.
  unsigned traits = 0;
  TileShape dq_tile = tile;

  constexpr bool has(unsigned trait) const { return (traits & trait) != 0; }
};

namespace table {

inline constexpr unsigned kGeneral = 1;  ///< Has the code of every option on the scores.
inline constexpr unsigned kKvCache = 2;  ///< Reads a paged or E4M3 KV cache, and nothing else.
inline constexpr unsigned kE4m3 = 4;     ///< Reads E4M3, and nothing else.
inline constexpr unsigned kShort = 8;    ///< The next row, with fewer rows in a tile.
inline constexpr unsigned kFused = 16;   ///< One pass, which adds to dQ atomically.
inline constexpr unsigned kPaired = 32;  ///< dK and dV take a warpgroup each.
inline constexpr unsigned kMla = 64;     ///< Reads v from k's tile, and serves its own sizes alone.

/// A consumer warpgroup owns 64 rows. There are three where 160 registers hold the accumulators,
/// and a step is the widest whose S and P fit beside O without spills.
inline constexpr NamedKernel kSm90Forward[] = {
    {"attention_fwd_d64_m128", 64, 64, {128, 128}, kShort},
    {"attention_fwd_d64", 64, 64, {192, 96}},
    {"attention_fwd_d80", 80, 80, {192, 96}},
    {"attention_fwd_d96", 96, 96, {192, 80}},
    {"attention_fwd_d128_m128", 128, 128, {128, 128}, kShort},
    {"attention_fwd_d128", 128, 128, {192, 64}},
    {"attention_fwd_d192_v128", 192, 128, {128, 128}},
    {"attention_fwd_d160", 160, 160, {128, 96}},
    {"attention_fwd_d192", 192, 192, {128, 96}},
    {"attention_fwd_d256", 256, 256, {128, 80}},
    {"attention_fwd_d64_general", 64, 64, {192, 64}, kGeneral},
    {"attention_fwd_d128_general", 128, 128, {128, 64}, kGeneral},
    {"attention_fwd_d256_general", 256, 256, {128, 64}, kGeneral},
    {"attention_fwd_d64_kvcache", 64, 64, {192, 96}, kKvCache},
    {"attention_fwd_d128_kvcache", 128, 128, {192, 64}, kKvCache},
    {"attention_fwd_d256_kvcache", 256, 256, {128, 64}, kKvCache},
    {"attention_fwd_d128_kvcache_general", 128, 128, {128, 64}, kKvCache | kGeneral},
    {"attention_fwd_d256_kvcache_general", 256, 256, {128, 64}, kKvCache | kGeneral},
};

/// A warp owns 32 rows where its registers allow: each load of K and V from shared memory then
/// serves twice.
inline constexpr NamedKernel kSm80Forward[] = {
    {"attention_fwd_d64", 64, 64, {128, 128}},
    {"attention_fwd_d96", 96, 96, {128, 64}},
    {"attention_fwd_d128", 128, 128, {128, 64}},
    {"attention_fwd_d192_v128", 192, 128, {64, 64}},
    {"attention_fwd_d256", 256, 256, {64, 64}},
    {"attention_fwd_d64_general", 64, 64, {64, 64}, kGeneral},
    {"attention_fwd_d128_general", 128, 128, {64, 64}, kGeneral},
    {"attention_fwd_d256_general", 256, 256, {64, 64}, kGeneral},
    {"attention_fwd_d512_general", 512, 512, {64, 16}, kGeneral},
    {"attention_fwd_d576_v512_general", 576, 512, {64, 16}, kGeneral},
    {"attention_fwd_d64_kvcache", 64, 64, {128, 128}, kKvCache},
    {"attention_fwd_d128_kvcache", 128, 128, {128, 64}, kKvCache},
    {"attention_fwd_d256_kvcache", 256, 256, {64, 64}, kKvCache},
    {"attention_fwd_d128_kvcache_general", 128, 128, {64, 64}, kKvCache | kGeneral},
    {"attention_fwd_d256_kvcache_general", 256, 256, {64, 64}, kKvCache | kGeneral},
    {"attention_fwd_d512_kvcache_general", 512, 512, {64, 16}, kKvCache | kGeneral},
    {"attention_fwd_d576_v512_kvcache_general", 576, 512, {64, 16}, kKvCache | kGeneral},
};

/// For both GPU engines. Each takes any scale and softcap. The general ones also take the other
/// options, and unaligned rows of k and v.
inline constexpr NamedKernel kDecode[] = {
    {"attention_decode_d64", 64, 64, {32, 32}},
    {"attention_decode_d128", 128, 128, {32, 16}},
    {"attention_decode_d256", 256, 256, {16, 16}},
    {"attention_decode_d256_general", 256, 256, {16, 16}, kGeneral},
    {"attention_decode_d64_e4m3", 64, 64, {32, 32}, kE4m3},
    {"attention_decode_d128_e4m3", 128, 128, {32, 32}, kE4m3},
    {"attention_decode_d256_e4m3", 256, 256, {16, 16}, kE4m3},
    {"attention_decode_d256_e4m3_general", 256, 256, {16, 16}, kE4m3 | kGeneral},
};

/// Each takes decode's place, for every sequence of a call. The general ones also read E4M3.
inline constexpr NamedKernel kSm90Mla[] = {
    {"attention_mla_d320_v256", 320, 256, {64, 64}, kMla},
    {"attention_mla_d576_v512", 576, 512, {64, 64}, kMla},
    {"attention_mla_d320_v256_general", 320, 256, {64, 64}, kMla | kGeneral},
    {"attention_mla_d576_v512_general", 576, 512, {64, 64}, kMla | kGeneral},
};

/// A pass takes three consumers where 160 registers hold its accumulators, and then the widest step
/// that they and shared memory allow.
inline constexpr NamedKernel kSm90Backward[] = {
    {"attention_bwd_d64_fused", 64, 64, {128, 128}, kFused},
    {"attention_bwd_d64", 64, 64, {192, 64}, 0, {192, 96}},
    {"attention_bwd_d128_fused", 128, 128, {128, 64}, kFused},
    {"attention_bwd_d80", 80, 80, {128, 96}, 0, {192, 64}},
    {"attention_bwd_d96", 96, 96, {128, 96}, 0, {192, 64}},
    {"attention_bwd_d128", 128, 128, {128, 64}, 0, {192, 64}},
    {"attention_bwd_d192_v128", 192, 128, {128, 48}, 0, {128, 64}},
    {"attention_bwd_d160", 160, 160, {128, 48}, 0, {128, 64}},
    {"attention_bwd_d192_paired", 192, 192, {64, 64}, kPaired, {128, 64}},
    {"attention_bwd_d256_paired", 256, 256, {64, 64}, kPaired, {128, 48}},
    {"attention_bwd_d64_fused_general", 64, 64, {128, 128}, kFused | kGeneral},
    {"attention_bwd_d64_general", 64, 64, {128, 64}, kGeneral},
    {"attention_bwd_d128_fused_general", 128, 128, {128, 64}, kFused | kGeneral},
    {"attention_bwd_d128_general", 128, 128, {128, 48}, kGeneral, {128, 64}},
    {"attention_bwd_d256_paired_general", 256, 256, {64, 64}, kPaired | kGeneral, {128, 32}},
};

inline constexpr NamedKernel kSm80Backward[] = {
    {"attention_bwd_d64", 64, 64, {64, 64}},
    {"attention_bwd_d128", 128, 128, {64, 32}},
    {"attention_bwd_d128_general", 128, 128, {64, 32}, kGeneral},
    {"attention_bwd_d256_general", 256, 256, {64, 16}, kGeneral},
    {"attention_bwd_d512_general", 512, 512, {32, 16}, kGeneral},
};

/// Around the passes, at any head size. The first two are for sm90 alone.
inline constexpr NamedKernel kReduceDkv[] = {{"attention_bwd_reduce_dkv"}};
inline constexpr NamedKernel kInlinePreprocess[] = {{"attention_bwd_inline_preprocess"}};
inline constexpr NamedKernel kPreprocess[] = {{"attention_bwd_preprocess"}};

inline constexpr NamedKernel kCpuForward[] = {{"attention_fwd", 576, 512}};
inline constexpr NamedKernel kCpuBackward[] = {{"attention_bwd", 512, 512}};

}  // namespace table
}  // namespace instride::attention

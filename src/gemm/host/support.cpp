#include "gemm/host/support.hpp"

#include <limits>
#include <tuple>

#include "core/tensor.hpp"
#include "gemm/host/sm90_operands.hpp"

namespace instride::gemm {
namespace {

constexpr std::array<Support, 3> kTable{{
    {.engine = Engine::sm90,
     .takes_float32 = false,
     .has_gpu_limits = true,
     .max_aligned_stride = sm90::kMaxStride,
     .preferred_row_bytes = sm90::kPreferredRowBytes},
    {.engine = Engine::sm80,
     .takes_float32 = false,
     .has_gpu_limits = true,
     .max_aligned_stride = std::nullopt,
     .preferred_row_bytes = sm80::kPreferredRowBytes},
    {.engine = Engine::cpu,
     .takes_float32 = true,
     .has_gpu_limits = false,
     .max_aligned_stride = std::nullopt,
     .preferred_row_bytes = cpu::kPreferredRowBytes},
}};

constexpr int kMaxGpuTiles = 1 << 30;

bool takes(const Support& support, const Request& request, Decline decline) {
  return support.takes_float32 || is_16_bit(request.tensor, request.dtype, decline);
}

/// The other half of what a workspace may span is more than any engine's own part.
bool holds_intermediates(const Lowered& call, Decline decline) {
  constexpr std::size_t kMaxBytes = kMaxSpanBytes / 2;
  return call.intermediate_bytes <= kMaxBytes ||
         decline("the intermediates take ", call.intermediate_bytes,
                 " bytes of workspace; the limit is ", kMaxBytes);
}

/// Of quantisations that share a launch, which has a block for each tile.
template <class... Problems>
bool counts_copies(Decline decline, const Problems&... copies) {
  constexpr std::int64_t kMaxTiles = std::numeric_limits<int>::max();
  const std::int64_t tiles = (std::int64_t{copies ? max(copies->tiles, 1) : 0} + ...);
  return tiles <= kMaxTiles || decline("the quantised copies have ", tiles,
                                       " tiles of 128 by 128 together; the limit is ", kMaxTiles);
}

/// The GEMMs' tiles do not bound this when tokens have no choices.
bool counts_combination(const Matrix& target, Decline decline) {
  const std::int64_t runs = std::int64_t{target.rows} * ceil_div(target.columns, 64);
  return runs <= kMaxGpuTiles ||
         decline("x has ", target.rows, " tokens of size ", target.columns,
                 "; tokens * ceil(size / 64) may be at most ", kMaxGpuTiles);
}

bool counts(const Support& support, const Program& program, Decline decline) {
  if (!support.has_gpu_limits) return true;
  const int groups = program.groups.count;
  if (program.routing && groups > kMaxGpuExperts) {
    return decline("w1 has ", groups, " experts; with expert_ids the limit is ", kMaxGpuExperts);
  }
  for (const Gemm& gemm : program.gemms()) {
    const double tiles = max_gpu_tiles(gemm, program.groups);
    if (tiles > kMaxGpuTiles) {
      return decline("the GEMM of ", gemm.a_name, " and ", gemm.b_name, " has up to ",
                     static_cast<std::uint64_t>(std::min(tiles, 0x1p63)),
                     " tiles of 64 by 64; the limit is ", kMaxGpuTiles);
    }
    const Copies &out = gemm.out_copies, &activations = gemm.activations_copies;
    if (!counts_copies(decline, out.rows, out.columns, activations.rows, activations.columns)) {
      return false;
    }
  }
  const auto counts_all = [&](const auto&... copies) { return counts_copies(decline, copies...); };
  return std::apply(counts_all, program.quantizations) &&
         counts_combination(program.combination.target, decline);
}

bool has_room(const Support& support, const Lowered& call, Decline decline) {
  return counts(support, call.program, decline) && holds_intermediates(call, decline);
}

bool addresses(const Support& support, const Lowered& call, Decline decline) {
  return !support.max_aligned_stride ||
         sm90_takes_operands(call, *support.max_aligned_stride, decline);
}

}  // namespace

std::span<const Support> support_table() { return kTable; }

std::string summary(const Support& support) {
  return text("GEMMs and the MLP: bfloat16, float16", support.takes_float32 ? ", float32" : "",
              "; ",
              support.max_aligned_stride
                  ? "operands with 16-byte-aligned rows or columns, plain or quantised along K"
                  : "plain or quantised operands in any layout");
}

Result<const Support*> choose(const Site& site, const Request& request, const Lowered* call,
                              std::vector<Choice::Declined>* declined) {
  const auto serves = [&](const Support& support, Decline decline) {
    return takes(support, request, decline) &&
           (call == nullptr ||
            (has_room(support, *call, decline) && addresses(support, *call, decline)));
  };
  return choose_engine(support_table(), site, request.engine, serves, declined);
}

std::size_t largest_workspace(const Site& site, const Request& request, const Lowered& call) {
  const auto may_serve = [&](const Support& support, Decline decline) {
    return takes(support, request, decline) && has_room(support, call, decline);
  };
  const auto bytes_of = [&](const Support& support) {
    const ProgramKernels kernels = choose_kernels(support.engine, call.program, site, nullptr);
    return call.intermediate_bytes + workspace_bytes(kernels, call.program, site.facts);
  };
  return largest_among(support_table(), site, request.engine, may_serve, bytes_of);
}

Result<std::int64_t> preferred_row_stride(const Site& site, DType dtype, std::int64_t columns) {
  // The type is no reason to decline: every engine writes float32.
  const auto fastest = choose_engine(support_table(), site, std::nullopt, nullptr);
  if (!fastest.ok()) return fastest.status();
  const std::int64_t multiple = ceil_div((*fastest)->preferred_row_bytes, element_bytes(dtype));
  return ceil_div(columns, multiple) * multiple;
}

}  // namespace instride::gemm

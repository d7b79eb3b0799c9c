// Products with a quantised b, and a that is 16-bit or quantised too. Elements are expanded to 16
// bits on the way to wgmma.
//
// Warp roles. Blocks run in pairs, one a multiprocessor, until the tiles run out. In warpgroup 0
// one warp loads a, one thread claims tiles, and one warp loads b. Warpgroup 1 expands a, or
// gathers it. Warpgroups 2 and 3 each expand 64 columns of b into registers and multiply, and they
// run the epilogue.
//
// Tiles. A pair takes up to 256 rows by 256 columns, and each block half of the columns. The
// product is computed transposed. Codes come a step of 128 or 256 at a time, and a in 16 bits 64 at
// a time.
//
// Barriers. A full and an empty barrier for each slot of the tile feed, and for each stage of three
// rings: b's codes, a's codes, and a in 16 bits. Unless a is gathered, each block fills half of a
// stage of the last for both, and it is empty once both have read it. A named barrier for both
// pieces, and one for each.
#pragma once

#include "gemm/sm90/dequant/gguf_dequantizer.cuh"
#include "gemm/sm90/dequant/producers.cuh"
#include "gemm/sm90/k_step.cuh"

namespace instride::gemm::sm90::expanding {

template <class T, bool Gguf>
class Multiplier {
 public:
  static constexpr bool kCopies = !Gguf, kTransposed = true;

  INSTRIDE_DEVICE Multiplier(const Params& params, Storage<T>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE void run() {
    const float factor = factor_of(params_);
    PipelineState<TileFeed::kSlots> tile_cursor;
    for (Tile tile; (tile = shared_.tiles.warp_take(tile_cursor)).rows != 0;) {
      Sums sums = {};
      multiply(sums, tile);
      SumsFinisher<T, Params, Multiplier>{params_, tile, shared_.pieces[warp_ / 4], warp_ / 4,
                                          *this}
          .finish(sums, lacks_scales(tile) ? quant::float_of(quant::kNanBits) : factor);
    }
    wait_for_bulk_reads();
  }

  INSTRIDE_DEVICE void meet() const { device::named_sync<32 * kProductWarps>(); }

  INSTRIDE_DEVICE SumsPlace place_of(const Tile& tile, int half, int lane) const {
    return {own_block(tile),
            {16 * warp_ + line_of(lane, 0), 16 * warp_ + line_of(lane, 1)},
            128 * half};
  }

  INSTRIDE_DEVICE void stage(const Fragment<T, 128>& half) const {
    const int lane = unhoisted(lane_index()) & 31;
#pragma unroll
    for (int slice = 0; slice < half.kSlices; ++slice) {
      auto& narrow = shared_.pieces[slice / 4].narrow;
      const auto& words = half.slices[slice];
      if (!params_.work.b.depth_outer) {
        store_matrices<true>(block_address<Role::a_m_major>(narrow, slice % 4 * 16, warp_), words);
        continue;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto* chunk = narrow.bytes + narrow.offset(lane % 4 * 2 + i % 2, 2 * warp_ + lane / 16) +
                      (slice % 4 * 16 + i / 2 * 8) * kPanelRowBytes;
        reinterpret_cast<std::uint32_t*>(chunk)[lane / 4 % 4] =
            __byte_perm(words[i / 2 * 2], words[i / 2 * 2 + 1], i % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
  }

  INSTRIDE_DEVICE void stage_wide(const Sums& sums, int /*round*/) const {
    const int lane = unhoisted(lane_index()) & 31;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int line = line_of(lane, half);
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        // The permutation of a row's columns is the same in all of a thread's rows.
        float* own = &shared_.pieces[which].wide_at(lane % 4 * 2, 16 * warp_ + line);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          own[sums->column_step(i) * kBlockColumns] = sums[0].at(half, 16 * which + i);
        }
      }
    }
  }

  INSTRIDE_DEVICE void move_on(Sums& sums, int /*round*/) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int own = i / 16 * 32 + i % 16;
      sums[0].values[own] = std::exchange(
          sums[0].values[own + 16],
          std::exchange(sums[1].values[own], std::exchange(sums[1].values[own + 16], 0.0F)));
    }
  }

 private:
  /// Of the warp's 16 columns of b: the one in a `half` of a lane's sums.
  INSTRIDE_DEVICE int line_of(int lane, int half) const {
    return params_.work.b.depth_outer ? lane / 4 * 2 + half : lane / 4 + 8 * half;
  }

  /// The loaders give zeros for such scales.
  INSTRIDE_DEVICE bool lacks_scales(const Tile& tile) const {
    const auto lacks = [&](const QuantizedSide& side) {
      return side.may_lack_scales && side.codes.lacks_scales(side.stretch_of(tile));
    };
    return !Gguf && (lacks(params_.a_side) || lacks(params_.b_side));
  }

  /// A branch in the loop costs as much as twenty instructions, so each case has a loop of its own.
  INSTRIDE_DEVICE void multiply(Sums& sums, const Tile& tile) {
    const Range steps = steps_of(params_.work.schedule, tile);
    if (steps.size() == 0) return;
    quant::with_decoder(params_.b_side.codes.format, [&]<class Decoder>() INSTRIDE_INLINED {
      if constexpr (Gguf && quant::is_gguf(Decoder::kFormat)) {
        multiply<GgufExpander<T, Decoder>>(sums, tile.rows, steps);
      } else if constexpr (!Gguf && !quant::is_gguf(Decoder::kFormat)) {
        if (params_.work.b.depth_outer) {
          multiply<BExpander<T, Decoder, true>>(sums, tile.rows, steps);
        } else {
          multiply<BExpander<T, Decoder, false>>(sums, tile.rows, steps);
        }
      }
    });
  }

  /// Below 192 rows expanding takes longer than multiplying, so few widths are enough there.
  template <class Source>
  INSTRIDE_DEVICE void multiply(Sums& sums, int rows, Range steps) {
    if (params_.work.a.depth_outer) return take_steps<Source, 256, true>(sums, steps);
    if (rows > 224) return take_steps<Source, 256>(sums, steps);
    if (rows > 192) return take_steps<Source, 224>(sums, steps);
    if (rows > 128) return take_steps<Source, 192>(sums, steps);
    if (rows > 32) return take_steps<Source, 128>(sums, steps);
    take_steps<Source, 32>(sums, steps);
  }

  /// Each 32 of the depth is expanded while the 32 before are multiplied.
  template <class Source, int Rows, bool TransposedA = false>
  INSTRIDE_DEVICE void take_steps(Sums& sums, Range steps) {
    constexpr int kStages = b_stages_of(Source::kFormat);
    constexpr int kStageBytes = b_stage_bytes_of(Source::kFormat);
    Source source(warp_, unhoisted(threadIdx.x) % 32);
    const int readers = params_.a_source == Params::Source::gathered ? 1 : 2;
    unsigned turn = steps.begin * Source::kQuarters;
    const auto begin_step = [&] {
      shared_.b_ring.wait(b_cursor_);
      source.begin_step(shared_.b + b_cursor_.stage() * kStageBytes, turn / Source::kQuarters);
    };
    const auto multiply = [&]<int Half>(const Fragment<T, 32>& b) {
      const Tile64<T>* a = shared_.a[a_cursor_.stage()].squares;
      start_k_step<min(Rows, 128), Rows - 128, false, TransposedA, T, 2 * Half, 2>(
          sums, {&b, &b}, {a, a + 2}, true);
    };
    const auto finish = [&] {
      wgmma_wait<0>(sums[0], sums[1]);
      shared_.a_ring.warp_release_in_cluster(a_cursor_, readers);
      a_cursor_.advance_within(params_.a_stages);
    };
    begin_step();
    Fragment<T, 32> first = source.template expand<0>(0);
    // Whether there is another turn.
    const auto take_turn = [&](unsigned quarter) INSTRIDE_INLINED {
      shared_.a_ring.wait(a_cursor_);
      multiply.template operator()<0>(first);
      multiply.template operator()<1>(source.template expand<1>(quarter));
      ++turn;
      if ((quarter + 1) % Source::kQuarters == 0) {
        shared_.b_ring.warp_release_in_cluster(b_cursor_, 1);
        b_cursor_.advance_within(kStages);
        if (turn == steps.end * Source::kQuarters) return finish(), false;
        begin_step();
      }
      wgmma_wait<1>();
      first = source.template expand<0>(quarter + 1);
      // Were a product in flight here, ptxas would keep its registers for every loop at once.
      return finish(), true;
    };
    // A long block is far cheaper to take apart where the compiler knows the places.
#pragma unroll 1
    for (;;) {
      if constexpr (Source::kQuarters == 4) {
        take_turn(0), take_turn(1), take_turn(2);
        if (!take_turn(3)) return;
      } else if (!take_turn(turn)) {
        return;
      }
    }
  }

  const Params& params_;
  Storage<T>& shared_;
  const int warp_;
  PipelineState<kAStages> a_cursor_;
  PipelineState<kMostBStages> b_cursor_;
};

/// GGUF's formats have a kernel of their own, as the time to compile grows faster than a kernel
/// does.
template <class T, bool Gguf>
__global__ void __cluster_dims__(2) __launch_bounds__(4 * kWarpgroupThreads, 1)
    product_kernel(const __grid_constant__ Params params) {
  constexpr int kAtLaunch = 128, kLoaderRegisters = 48, kExpanderRegisters = 64;
  constexpr int kMultiplierRegisters = (4 * kAtLaunch - kLoaderRegisters - kExpanderRegisters) / 2;
  using Source = Params::Source;
  auto& shared = shared_storage<Storage<T>>();
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.initialize(params);
  if (threadIdx.x == 32 && params.a_source != Source::gathered) prefetch_tensor_map(params.a);
  if (threadIdx.x == 64) prefetch_tensor_map(params.b);
  const Tile first = begin_pair(params.work, warp);

  if (warp < 4) {
    set_registers<kLoaderRegisters, kAtLaunch>();
    if (warp == 1) {
      claim_tiles(params.work, shared.tiles, first);
    } else if (warp == 2) {
      load_b_codes(
          params, shared.tiles, shared.b_ring, params.b_stages,
          [&](PipelineState<kMostBStages> at) {
            return shared_address(shared.b_slabs(params, at));
          },
          [&](PipelineState<kMostBStages> at) {
            return shared.b_scales(params, at).words[0] + lane_index();
          });
    } else if (params.a_source == Source::quantized && warp == 0) {
      load_a_codes(params, shared);
    } else if (params.a_source == Source::plain && warp == 0) {
      load_plain_a(params, shared);
    }
  } else if (warp < 8) {
    set_registers<kExpanderRegisters, kAtLaunch>();
    if (params.a_source == Source::quantized) expand_a(params, shared, warp - 4);
    if (params.a_source == Source::gathered) gather_a(params, shared);
  } else {
    set_registers<kMultiplierRegisters, kAtLaunch>();
    Multiplier<T, Gguf>(params, shared, warp - 8).run();
  }
}

template <class T, bool Gguf>
Status multiply(const Work& work, const Product& product, const Launch& launch) {
  using Source = Params::Source;
  Params params{};
  params.work = work;
  params.a_source = product.a_codes            ? Source::quantized
                    : work.a.tokens != nullptr ? Source::gathered
                                               : Source::plain;
  params.a_box = work.a.depth_outer ? 64 : 32;
  if (!product.a_codes) INSTRIDE_TRY(map_operand(params.a, work.a, work, params.a_box));
  INSTRIDE_TRY(set_sides(params, product));
  if (work.copies) {
    params.targets[0] = CopyTargets::of(product.out_copies);
    params.targets[1] = CopyTargets::of(product.activations_copies);
  }
  params.a_stages = product.a_codes ? kAStages - 1 : kAStages;
  params.b_stages = b_stages_of(params.b_side.codes.format);
  params.b_stage_bytes = b_stage_bytes_of(params.b_side.codes.format);
  INSTRIDE_TRY(map_out(params));
  return launch_pairs<product_kernel<T, Gguf>, Storage<T>>(4, params, launch);
}

}  // namespace instride::gemm::sm90::expanding

// The dequantising kernel: b is quantised, and a is 16-bit (weight-only) or quantised too. Elements
// become 16-bit on the way to wgmma. docs/gemm-kernels.md gives the reasons.
//
// Warp roles. Persistent clusters of two blocks, a block to an SM. In warpgroup 0 one warp produces
// a, one thread is the tile scheduler, and one warp produces b. Warpgroup 1 dequantises a, or
// gathers it. Warpgroups 2 and 3 are the consumers: each dequantises 64 columns of b into
// registers, issues wgmma and runs the epilogue.
//
// Tiles. A cluster takes up to 256 rows by 256 columns, and each block half of the columns. The
// GEMM is computed transposed. Quantised data come a step of 128 or 256 at a time, and a in 16 bits
// 64 at a time.
//
// Barriers. A full and an empty barrier for each slot of the tile scheduler, and for each stage of
// three pipelines: b's quants, a's quants, and a in 16 bits. Unless a is gathered, each block fills
// half of a stage of the last for both, and it is empty once both have read it. A named barrier for
// both subtiles, and one for each.
#pragma once

#include "gemm/sm90/dequant/gguf_dequantizer.cuh"
#include "gemm/sm90/dequant/int4_dequantizer.cuh"
#include "gemm/sm90/dequant/producers.cuh"
#include "gemm/sm90/k_step.cuh"

namespace instride::gemm::sm90::dequant {

template <class Traits>
inline constexpr int kKernelOf = kernel_of(Traits::kFormat);

template <class T, int Kernel>
class Consumer {
 public:
  static constexpr bool kCopies = Kernel == kScaledKernel, kTransposed = true;

  INSTRIDE_DEVICE Consumer(const Params& params, Storage<T>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE void run() {
    PipelineState<TileScheduler::kSlots> tile_state;
    for (Tile tile; (tile = shared_.tiles.warp_take(tile_state)).rows != 0;) {
      Accumulators acc = {};
      multiply(acc, tile);
      ConsumerEpilogue<T, Params, Consumer>{params_, tile, shared_.subtiles[warp_ / 4], warp_ / 4,
                                            *this}
          .run(acc, lacks_scales(tile) ? quant::float_of(quant::kNanBits) : scale_of(tile));
    }
    wait_for_bulk_reads();
  }

  INSTRIDE_DEVICE void sync() const { device::named_sync<32 * kConsumerWarps>(); }

  INSTRIDE_DEVICE AccumulatorPlace place_of(const Tile& tile, int half, int lane) const {
    return {own_block(tile),
            {16 * warp_ + line_of(lane, 0), 16 * warp_ + line_of(lane, 1)},
            128 * half};
  }

  INSTRIDE_DEVICE void stage(const Fragment<T, 128>& half) const {
    const int lane = unhoisted(lane_index()) & 31;
#pragma unroll
    for (int slice = 0; slice < half.kSlices; ++slice) {
      auto& narrow = shared_.subtiles[slice / 4].narrow;
      const auto& words = half.slices[slice];
      if (!params_.work.b.mn_major) {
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

  INSTRIDE_DEVICE void stage_wide(const Accumulators& acc, int /*round*/) const {
    const int lane = unhoisted(lane_index()) & 31;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int line = line_of(lane, half);
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        // The permutation of a row's columns is the same in all of a thread's rows.
        float* own = &shared_.subtiles[which].wide_at(lane % 4 * 2, 16 * warp_ + line);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          own[acc->column_step(i) * kBlockColumns] = acc[0].at(half, 16 * which + i);
        }
      }
    }
  }

  INSTRIDE_DEVICE void move_on(Accumulators& acc, int /*round*/) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int own = i / 16 * 32 + i % 16;
      acc[0].values[own] = std::exchange(
          acc[0].values[own + 16],
          std::exchange(acc[1].values[own], std::exchange(acc[1].values[own + 16], 0.0F)));
    }
  }

 private:
  /// Of the warp's 16 columns of b: the one in a `half` of a lane's accumulators.
  INSTRIDE_DEVICE int line_of(int lane, int half) const {
    return params_.work.b.mn_major ? lane / 4 * 2 + half : lane / 4 + 8 * half;
  }

  /// The GEMM's alpha under nvfp4's tensor scales. A warp's lines have the same one.
  INSTRIDE_DEVICE float scale_of(const Tile& tile) const {
    const EpilogueParams& epilogue = params_.work.epilogue;
    const QuantizedSource& b = params_.b_quant;
    const float scale = params_.a_quant.problem.tensor_scale.applied_to(epilogue.alpha, 0, 0);
    if (Kernel != kScaledKernel || b.problem.tensor_scale.data == nullptr || tile.steps == 0)
      return scale;
    const int line = epilogue.b_column(own_block(tile), warp_ / 4) + warp_ % 4 * 16;
    return b.problem.tensor_scale.applied_to(scale, b.by_group ? tile.group : 0, line);
  }

  /// The producers give zeros for such scales.
  INSTRIDE_DEVICE bool lacks_scales(const Tile& tile) const {
    const auto lacks = [&](const QuantizedSource& side) {
      return side.may_lack_scales && side.problem.lacks_scales(side.segment_of(tile));
    };
    return Kernel == kScaledKernel && (lacks(params_.a_quant) || lacks(params_.b_quant));
  }

  /// A branch in the loop costs as much as twenty instructions, so each case has a loop of its own.
  INSTRIDE_DEVICE void multiply(Accumulators& acc, const Tile& tile) {
    const Range steps = steps_of(params_.work.schedule, tile);
    if (steps.size() == 0) return;
    quant::with_format(params_.b_quant.problem.format, [&]<class Traits>() INSTRIDE_INLINED {
      const bool across = params_.work.b.mn_major;
      if constexpr (kKernelOf<Traits> != Kernel) {
        return;
      } else if constexpr (Traits::kIsGguf) {
        multiply<GgufDequantizer<T, Traits>>(acc, tile.rows, steps);
      } else if constexpr (Traits::kPacksLines) {
        multiply<Int4Dequantizer<T, Traits, true>>(acc, tile.rows, steps);
      } else if constexpr (Traits::kIsInt4) {
        across ? multiply<Int4Dequantizer<T, Traits, true>>(acc, tile.rows, steps)
               : multiply<Int4Dequantizer<T, Traits, false>>(acc, tile.rows, steps);
      } else {
        across ? multiply<BDequantizer<T, Traits, true>>(acc, tile.rows, steps)
               : multiply<BDequantizer<T, Traits, false>>(acc, tile.rows, steps);
      }
    });
  }

  /// Below 192 rows dequantising takes longer than multiplying, so few widths are enough there.
  template <class Source>
  INSTRIDE_DEVICE void multiply(Accumulators& acc, int rows, Range steps) {
    if constexpr (is_lean(Kernel)) {
      rows > 192 ? main_loop<Source, 256>(acc, steps) : main_loop<Source, 192>(acc, steps);
    } else {
      if (params_.work.a.mn_major) return main_loop<Source, 256, true>(acc, steps);
      if (rows > 224) return main_loop<Source, 256>(acc, steps);
      if (rows > 192) return main_loop<Source, 224>(acc, steps);
      if (rows > 128) return main_loop<Source, 192>(acc, steps);
      if (Kernel != kScaledKernel || rows > 32) return main_loop<Source, 128>(acc, steps);
      if constexpr (Kernel == kScaledKernel) main_loop<Source, 32>(acc, steps);
    }
  }

  /// Each 32 of K is dequantised while the 32 before are multiplied.
  template <class Source, int Rows, bool MMajorA = false>
  INSTRIDE_DEVICE void main_loop(Accumulators& acc, Range steps) {
    constexpr int kStages = b_stages_of(Source::kFormat);
    constexpr int kStageBytes = b_stage_bytes_of(Source::kFormat);
    Source source(warp_, unhoisted(threadIdx.x) % 32);
    const int readers = params_.a_source == Params::Source::gathered ? 1 : 2;
    unsigned iteration = steps.begin * Source::kQuarters;
    const auto begin_step = [&] {
      shared_.b_pipeline.wait(b_state_);
      source.begin_step(shared_.b + b_state_.stage() * kStageBytes, iteration / Source::kQuarters);
    };
    const auto multiply = [&]<int Half>(const Fragment<T, 32>& b) {
      const Tile64<T>* a = shared_.a[a_state_.stage()].panels;
      start_k_step<min(Rows, 128), Rows - 128, false, MMajorA, T, 2 * Half, 2>(acc, {&b, &b},
                                                                               {a, a + 2}, true);
    };
    const auto end_iteration = [&] {
      wgmma_wait<0>(acc[0], acc[1]);
      shared_.a_pipeline.warp_release_in_cluster(a_state_, readers);
      a_state_.advance_within(params_.a_stages);
    };
    begin_step();
    Fragment<T, 32> first = source.template dequantize<0>(0);
    // Whether there is another iteration, each being 64 of K.
    const auto iterate = [&](unsigned quarter) INSTRIDE_INLINED {
      // Wait for a. Issue the first 32 of K, dequantise the second under it, and issue that.
      shared_.a_pipeline.wait(a_state_);
      multiply.template operator()<0>(first);
      multiply.template operator()<1>(source.template dequantize<1>(quarter));
      ++iteration;
      // At the end of b's stage, release it and wait for the next.
      if ((quarter + 1) % Source::kQuarters == 0) {
        shared_.b_pipeline.warp_release_in_cluster(b_state_, 1);
        b_state_.advance_within(kStages);
        if (iteration == steps.end * Source::kQuarters) return end_iteration(), false;
        begin_step();
      }
      // Dequantise the next iteration's first 32 under the second wgmma.
      wgmma_wait<1>();
      first = source.template dequantize<0>(quarter + 1);
      // Were a wgmma in flight here, ptxas would keep its registers for every loop at once.
      return end_iteration(), true;
    };
    // A long block is far cheaper to take apart where the compiler knows the places.
#pragma unroll 1
    for (;;) {
      if constexpr (Source::kQuarters == 4) {
        iterate(0), iterate(1), iterate(2);
        if (!iterate(3)) return;
      } else if (!iterate(iteration)) {
        return;
      }
    }
  }

  const Params& params_;
  Storage<T>& shared_;
  const int warp_;
  PipelineState<kAStages> a_state_;
  PipelineState<kMaxBStages> b_state_;
};

template <class T, int Kernel>
__global__ void __cluster_dims__(2) __launch_bounds__(4 * kWarpgroupThreads, 1)
    gemm_kernel(const __grid_constant__ Params params) {
  constexpr int kAtLaunch = 128, kProducerRegisters = 48, kDequantRegisters = 64;
  constexpr int kConsumerRegisters = (4 * kAtLaunch - kProducerRegisters - kDequantRegisters) / 2;
  using Source = Params::Source;
  auto& shared = shared_storage<Storage<T>>();
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.initialize(params);
  if (threadIdx.x == 32 && params.a_source != Source::gathered) prefetch_tensor_map(params.a);
  if (threadIdx.x == 64) prefetch_tensor_map(params.b);
  const Tile first = begin_cluster(params.work, warp);

  if (warp < 4) {
    set_registers<kProducerRegisters, kAtLaunch>();
    if (warp == 1) {
      schedule_tiles(params.work, shared.tiles, first);
    } else if (warp == 2) {
      if (Kernel == kIntegerKernel ||
          (Kernel == kScaledKernel && params.b_quant.problem.converts_scales())) {
        load_b<ConvertingScaleLoader>(params, shared);
      } else {
        load_b<ScaleLoader>(params, shared);
      }
    } else if (!is_lean(Kernel) && params.a_source == Source::quantized && warp == 0) {
      load_quantized_a(params, shared);
    } else if (params.a_source == Source::plain && warp == 0) {
      load_plain_a(params, shared);
    }
  } else if (warp < 8) {
    set_registers<kDequantRegisters, kAtLaunch>();
    if constexpr (!is_lean(Kernel)) {
      if (params.a_source == Source::quantized) dequantize_a(params, shared, warp - 4);
    }
    if (params.a_source == Source::gathered) gather_a(params, shared);
  } else {
    set_registers<kConsumerRegisters, kAtLaunch>();
    Consumer<T, Kernel>(params, shared, warp - 8).run();
  }
}

template <class T, int Kernel>
Status launch_gemm(const Work& work, const Gemm& gemm, const Launch& launch) {
  using Source = Params::Source;
  Params params{};
  params.work = work;
  params.a_source = gemm.a_quant               ? Source::quantized
                    : work.a.tokens != nullptr ? Source::gathered
                                               : Source::plain;
  params.a_box = work.a.mn_major ? 64 : 32;
  if (!gemm.a_quant) INSTRIDE_TRY(map_operand(params.a, work.a, work, params.a_box));
  INSTRIDE_TRY(set_sources(params, gemm));
  if (work.copies) {
    params.targets[0] = CopyTargets::of(gemm.out_copies);
    params.targets[1] = CopyTargets::of(gemm.activations_copies);
  }
  params.a_stages = gemm.a_quant ? kAStages - 1 : kAStages;
  params.b_stages = b_stages_of(params.b_quant.problem.format);
  params.b_stage_bytes = b_stage_bytes_of(params.b_quant.problem.format);
  INSTRIDE_TRY(map_out(params));
  return launch_clusters<gemm_kernel<T, Kernel>, Storage<T>>(4, params, launch);
}

}  // namespace instride::gemm::sm90::dequant

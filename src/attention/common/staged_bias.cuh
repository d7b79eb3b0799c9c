// A warp's rows of the bias for one step, copied to shared memory a step ahead.
//
// A line is a run of real keys for one real query. It is copied in whole 16-byte chunks, and so
// starts at the same offset in its first chunk as it does in global memory.
//
// A bias that all queries share, such as a padding mask, has only two values a lane for a step.
// Those are read into registers instead, and as a rule they do nothing or mask.
#pragma once

#include "attention/common/row_format.cuh"
#include "device/copy.cuh"

namespace instride::attention {

template <int Keys, bool Transposed>
struct alignas(16) SharedBias {
  static constexpr int kLines = Transposed ? Keys : 16, kRun = Transposed ? 16 : Keys;
  static constexpr int kPitch = 2 * kRun + 16;

  unsigned char bytes[kLines * kPitch];

  /// Copies the chunks that hold `count` bytes from `source`, `Lanes` lanes to a line.
  template <int Lanes>
  INSTRIDE_DEVICE void copy_line(int line, const char* source, int count) {
    const int skew = skew_of(source);
#pragma unroll
    for (int first = 0; first < kPitch; first += 16 * Lanes) {
      const int own = first + lane_index() % Lanes * 16;
      if (own < skew + count) {
        copy_async(shared_address(bytes) + line * kPitch + own, source - skew + own);
      }
    }
  }

  static INSTRIDE_DEVICE int skew_of(const char* source) {
    return static_cast<int>(reinterpret_cast<std::uintptr_t>(source) % 16);
  }
};

enum class BiasStaging { none, lines, padding };

/// Where a step's bias lies, if it is staged. Other steps read the bias from global memory.
struct StagedBias {
  BiasStaging form = BiasStaging::none;
  const unsigned char* bytes = nullptr;
  /// The skews of the thread's two lines, or if transposed that of the first and the step to the
  /// next. With `padding`, the bits of the lane's two values.
  int words[2] = {};

  /// `packs_heads` says that a warp's rows may be of several heads.
  static BiasStaging form_for(const Bias& bias, bool packs_heads) {
    if (!bias.present()) return BiasStaging::none;
    if (bias.stride[kQuery] == 0 && (bias.stride[kHead] == 0 || !packs_heads))
      return BiasStaging::padding;
    // The start of a line's first chunk is then inside the tensor too. One line for all the queries
    // is better read through L1.
    const bool in_chunks = bias.dtype != DType::float32 && bias.stride[kKey] == 1 &&
                           reinterpret_cast<std::uintptr_t>(bias.data) % 16 == 0 &&
                           bias.stride[kQuery] > 0 &&
                           (bias.stride[kBatch] | bias.stride[kHead]) >= 0;
    return in_chunks ? BiasStaging::lines : BiasStaging::none;
  }

  template <class Stored, int Keys, bool Transposed>
  INSTRIDE_DEVICE Stored at(int half, int entry) const {
    using Scores = Accumulator<Keys>;
    constexpr int kPitch = SharedBias<Keys, Transposed>::kPitch;
    if constexpr (Transposed) {
      const int skew = (words[0] + Scores::column(entry % 4) * words[1]) & 15;
      return reinterpret_cast<const Stored*>(bytes + Scores::column(entry) * kPitch +
                                             skew)[Scores::row(half)];
    } else {
      return reinterpret_cast<const Stored*>(bytes + Scores::row(half) * kPitch +
                                             words[half])[Scores::column(entry)];
    }
  }
};

}  // namespace instride::attention

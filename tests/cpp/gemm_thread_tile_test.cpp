// The index arithmetic with which GPU kernels make and read a program's quantised operands, against
// what the `cpu` engine leaves in the same workspace.
#include "gemm/host/lower.hpp"
#include "gemm/sm80/dequant/thread_tile.hpp"
#include "gemm_call.hpp"
#include "quant/gpu/batch.hpp"
#include "quant_thread_tiles.hpp"

namespace instride::gemm {
namespace {

using namespace test;
using quant::kVector;
using quant::Problem;

/// A call that has run on the CPU.
struct Finished {
  template <class Description, class... Tensors>
  Finished(Memory& memory, const Description& description, const Tensors&... tensors) {
    const auto plan = *Plan<Description, Tensors...>::create(description);
    workspace = memory.garbage(plan.workspace_bytes(tensors...));
    EXPECT_TRUE(succeeded(plan.run(tensors..., workspace)));
    program = lower(description, workspace.data, tensors...).program;
  }

  Workspace workspace;
  Program program;
};

Mlp mlp_without_biases(Rows rows) {
  Mlp call(rows, {.tokens = 230, .hidden = 144, .width = 72});
  call.tensors.b1 = call.tensors.b2 = call.gradients.db1 = call.gradients.db2 = std::nullopt;
  EXPECT_TRUE(succeeded(call.run()));
  return call;
}

/// Of the elements that GEMMs read, with the zeros that pad a group.
std::vector<float> used_values(const Problem& p) {
  std::vector<float> values;
  for (int number = 0; number < p.tiles; ++number) {
    const quant::Tile tile = p.tile(number);
    const int end = p.padded ? tile.positions.end : tile.zero_position;
    for (int line = tile.lines.begin; line < tile.zero_line; ++line) {
      for (int position = tile.positions.begin; position < end; ++position) {
        values.push_back(quant::dequantized({p, tile.segment, line, position}));
      }
    }
  }
  return values;
}

/// Quantises again as one launch would, into other memory. Gives the number of crossed problems.
int check_batch(const Finished& call) {
  const auto* original = static_cast<const std::uint8_t*>(call.workspace.data);
  std::vector<std::uint8_t> copy(call.workspace.bytes, 0xff);
  std::vector<const Problem*> list;
  for (const auto& problem : call.program.quantizations) {
    if (problem) list.push_back(&*problem);
  }
  quant::gpu::Batch<quant::gpu::kMaxProblems> batch(list, nullptr);
  for (Problem& p : std::span(batch.problems).first(list.size())) {
    for (void** data : {&p.data.data, &p.scales.data}) {
      *data = &copy.at(static_cast<const std::uint8_t*>(*data) - original);
    }
  }
  for (int block = 0; block < batch.blocks(); ++block) {
    const auto own = batch.share(block);
    const Problem& p = batch.problems[own.problem];
    quant::with_encoder(p.format, [&]<class Encoder>() {
      quant::quantize_by_thread_tiles<Encoder>(p, p.tile(own.tile));
      if (!batch.crossed[own.problem]) return;
      const Problem& rows = batch.problems[own.problem - 1];
      quant::quantize_by_thread_tiles<Encoder>(rows, rows.crossing(p.tile(own.tile)));
    });
  }
  for (std::size_t i = 0; i < list.size(); ++i) {
    EXPECT_FALSE(used_values(*list[i]).empty());
    EXPECT_TRUE(used_values(batch.problems[i]) == used_values(*list[i])) << i;
  }
  const auto agrees = [](int made, int expected) { return made == expected || made == 0xff; };
  EXPECT_TRUE(std::equal(copy.begin(), copy.end(), original, agrees));
  return static_cast<int>(std::ranges::count(batch.crossed, true));
}

TEST(QuantizerBatch, MakesTheCopiesOfAStep) {
  for (const Rows rows : {Rows::grouped, Rows::routed}) {
    for (const Format format : {Format::mxfp8, Format::fp8_block, Format::nvfp4}) {
      SCOPED_TRACE(name(format));
      Mlp call = mlp_without_biases(rows);
      call.description.precision = format;
      EXPECT_EQ(check_batch({call, call.description, call.tensors}), 0);
      if (format == Format::nvfp4) continue;
      EXPECT_EQ(check_batch({call, call.description, call.tensors, call.gradients}), 1);
      // The same with the tokens stored by columns, and w1 the other way round.
      call.gradients.dout = transposed(call.random({144, 230}));
      call.tensors.w1 = transposed(call.random({Mlp::kGroups, 144, 144}));
      EXPECT_EQ(check_batch({call, call.description, call.tensors, call.gradients}), 1);
    }
  }
}

/// The `sm80` kernel's tiles, with float32 panels.
class Tiles {
 public:
  int whole_tiles = 0, other_tiles = 0;

  void check(const Program& program) {
    for (const Gemm& gemm : program.gemms()) {
      if (gemm.epilogue_kind != Epilogue::glu_backward) check(program, *RowsContiguous(gemm));
    }
  }

 private:
  using Panels = std::array<std::array<float, kStepK>, 128>;  ///< By line and K.

  void check(const Program& program, const Gemm& gemm) {
    const Tiling tiling = sm80::tiling(gemm, {.sm_count = 1});
    sm80::DequantWork work(work_of(gemm, program, tiling, 1), gemm);
    std::vector<int> ends, tile_ends;
    for (int group = 0, end = 0, tiles = 0; group < program.groups.count; ++group) {
      const int begin =
          std::exchange(end, program.groups.offsets.read_clamped(group, end, program.groups.rows));
      ends.push_back(end);
      tile_ends.push_back(tiles += ceil_div(end - begin, sm80::kRows));
    }
    if (!ends.empty()) tile_ends.insert(tile_ends.end(), {int{tile_ends.back()}, sm80::kRows});
    const auto faulty = std::make_unique<bool[]>(ends.size() + 1);
    work.schedule.faulty = faulty.get();
    work.schedule.ends = ends.data();
    work.schedule.tile_ends = tile_ends.data();
    for (int number = 0; number < work.schedule.bound(); ++number) {
      const Tile tile = work.schedule.tile(number);
      if (tile.rows > 0) check(work, tile, gemm.epilogue_kind == Epilogue::glu ? gemm.c : gemm.out);
    }
  }

  void check(const sm80::DequantWork& work, const Tile& tile, const Matrix& expected) {
    const sm80::OperandTile a = sm80::a_tile_of(work, tile), b = sm80::b_tile_of(work, tile);
    std::vector<Panels> left, right;
    for (int step = 0; step < tile.steps; ++step) {
      left.push_back(load(work.a_quant, a, step * kStepK));
      right.push_back(load(work.b_quant, b, step * kStepK));
    }
    // Each row and each column is in some of these results.
    for (int row = 0; row < tile.rows; ++row) {
      for (int own = row % 7; own < 128; own += 7) {
        const int column = (own < 64 ? b.first_line : b.second_line) + own % 64;
        if (column >= b.line_end) continue;
        double sum = 0, size = 0;
        for (int i = 0; i < tile.steps * kStepK; ++i) {
          const double term = double{left[i / 64][row][i % 64]} * right[i / 64][own][i % 64];
          sum += term;
          size += std::abs(term);
        }
        ASSERT_NEAR(sum, *expected.at<float>(tile.group, tile.first_row + row, column),
                    1e-5 * size);
      }
    }
  }

  Panels load(const sm80::DequantSource& source, const sm80::OperandTile& side, int k) {
    Panels panels{};
    if (!source.present) return plain_panels(side, k);
    const quant::Segment segment = sm80::ThreadTile::segment_of(source, side.tile);
    const float divisor =
        quant::has_tensor_scale(source.problem.format) ? *source.problem.tensor_scale.data : 1;
    for (int thread = 0; thread < 128; ++thread) {
      const sm80::ThreadTile thread_tile(source, segment, side, k, thread);
      if (thread_tile.rows() > 0) ++(thread_tile.is_whole() ? whole_tiles : other_tiles);
      for (int row = 0; row < thread_tile.rows(); ++row) {
        float values[kVector];
        read(source, thread_tile, row, values);
        for (int i = 0; i < kVector; ++i) {
          int line = sm80::ThreadTile::row_of(thread) + row,
              along = kVector * sm80::ThreadTile::chunk_of(thread) + i;
          if (side.operand.mn_major) std::swap(line, along);
          panels[64 * sm80::ThreadTile::panel_of(thread) + line][along] = values[i] / divisor;
        }
      }
    }
    return panels;
  }

  static void read(const sm80::DequantSource& source, const sm80::ThreadTile& thread_tile, int row,
                   float (&values)[kVector]) {
    for (int i = 0; i < kVector && !thread_tile.is_whole(); ++i)
      values[i] = thread_tile.value(row, i);
    if (!thread_tile.is_whole()) return;
    quant::with_format(source.problem.format, [&]<class Traits>() {
      if constexpr (Traits::kIsGguf) {
        thread_tile.dequantize_gguf<Traits>(thread_tile.block(row), values);
      } else if constexpr (!Traits::kIsInt4) {
        constexpr int kBits = Traits::Element::kBits;
        sm80::Fetched fetched{};
        thread_tile.fetch(fetched);
        const std::uint64_t quants = source.lengthwise ? fetched.quants<kBits, true>(row)
                                                       : fetched.quants<kBits, false>(row);
        for (int i = 0; i < kVector; ++i) {
          values[i] = Traits::Element::decode(quants >> kBits * i & ((1U << kBits) - 1)) *
                      Traits::ScaleType::decode(
                          fetched.scale<typename Traits::Scale>(source.lengthwise ? row : i));
        }
      }
    });
  }

  static Panels plain_panels(const sm80::OperandTile& side, int k) {
    const Operand& operand = side.operand;
    Panels panels{};
    for (int own = 0; own < 128; ++own) {
      const int line = (own < 64 ? side.first_line : side.second_line) + own % 64;
      for (int i = 0; line < side.line_end && i < min(kStepK, side.k_end - k); ++i) {
        const int outer = operand.mn_major ? side.tile.k_origin + k + i : line;
        panels[own][i] = *operand.matrix.at<float>(
            side.tile.group, operand.tokens != nullptr ? operand.tokens[outer] : outer,
            operand.mn_major ? line : k + i);
      }
    }
    return panels;
  }
};

Matmul bare_matmul(Form form, std::int64_t m, std::int64_t k, std::int64_t n) {
  Matmul call(form, m, k, n);
  call.tensors.bias = call.tensors.dbias = call.tensors.probs = std::nullopt;
  return call;
}

TEST(AmpereThreadTiles, ReadEveryBlockAxisAndLayout) {
  Tiles tiles;
  for (const Form form : {Form::dense, Form::m_grouped, Form::k_grouped}) {
    for (int i = 0; i < 5 * 3 * 2 * 2 * 2; ++i) {
      SCOPED_TRACE(i);
      const auto format = static_cast<Format>(i / 24);
      const auto axis = static_cast<BlockAxis>(i / 8 % 3);
      const auto layout = static_cast<ScaleLayout>(i / 4 % 2);
      const bool turned = i % 2 == 1, ragged = i / 2 % 2 == 1;
      Matmul call = ragged ? bare_matmul(form, 21, 139, 13) : bare_matmul(form, 136, 144, 136);
      if (!quantized_like(plain(call.tensors.a), format, axis, layout).ok()) continue;
      for (Factor* operand : {&call.tensors.a, &call.tensors.b}) {
        const Tensor x = turned ? transposed(plain(*operand)) : plain(*operand);
        const bool is_a = operand == &call.tensors.a;
        const bool restarts = form == Form::k_grouped && i < 48 &&
                              axis == (is_a != turned ? BlockAxis::row : BlockAxis::column);
        const Quantized q =
            call.quantize(x, format, axis, layout, restarts ? call.tensors.offsets : std::nullopt);
        *operand = turned ? transposed(q) : q;
      }
      tiles.check(Finished(call, call.description, call.tensors).program);
    }
  }
  EXPECT_GT(tiles.whole_tiles, tiles.other_tiles);
  EXPECT_GT(tiles.other_tiles, 0);
}

TEST(AmpereThreadTiles, ReadGguf) {
  std::mt19937 random(1);
  for (std::size_t i = 0; i < quant::kFormats.size() * 4; ++i) {
    const auto format = static_cast<Format>(i / 4);
    if (!quant::is_gguf(format)) continue;
    const bool odd = i % 2 == 1, along_k = i / 2 % 2 == 0;
    SCOPED_TRACE(i);
    Matmul call = bare_matmul(Form::m_grouped, 9, along_k ? 512 : 21, along_k ? 21 : 512);
    const std::int64_t bytes = quant::line_bytes(format, 512), count = Matmul::kGroups * 21 * bytes;
    auto* first = static_cast<std::uint8_t*>(call.garbage(count + 1).data) + (odd ? 1 : 0);
    // Without this bit at odd places every float16 is finite.
    for (int j = 0; j < count; ++j) first[j] = random() & (j % 2 == 0 ? 0xff : 0xbf);
    // MXFP4's scale is one byte, and its blocks are read at any address.
    const int size = quant::info_of(format).block.bytes;
    const bool is_mxfp4 = format == Format::gguf_mxfp4;
    for (int j = 0; j < count && is_mxfp4; j += size) first[j] = 120 + random() % 16;
    const Quantized q{
        format, BlockAxis::row, 512,
        Tensor::compact(first, DType::uint8, Device::cpu(), {Matmul::kGroups, 21, bytes})};
    call.tensors.b = along_k ? transposed(q) : q;
    Tiles tiles;
    tiles.check(Finished(call, call.description, call.tensors).program);
    EXPECT_EQ(tiles.whole_tiles == 0, odd && !is_mxfp4);
    EXPECT_EQ(tiles.other_tiles == 0, !odd || is_mxfp4);
  }
}

TEST(AmpereThreadTiles, ReadTheCopiesOfAStepWhole) {
  for (const Format format : {Format::mxfp8, Format::fp8_block}) {
    Mlp call = mlp_without_biases(Rows::routed);
    call.description.precision = format;
    Tiles tiles;
    tiles.check(Finished(call, call.description, call.tensors).program);
    tiles.check(Finished(call, call.description, call.tensors, call.gradients).program);
    EXPECT_GT(tiles.whole_tiles, 0);
    EXPECT_EQ(tiles.other_tiles, 0);
  }
}

TEST(AmpereThreadTiles, GatherQuantisedTokens) {
  for (const BlockAxis axis : {BlockAxis::row, BlockAxis::column}) {
    Mlp call = mlp_without_biases(Rows::routed);
    call.tensors.x = call.quantize(plain(call.tensors.x), Format::mxfp4, axis);
    Tiles tiles;
    tiles.check(Finished(call, call.description, call.tensors).program);
    tiles.check(Finished(call, call.description, call.tensors, call.gradients).program);
    EXPECT_GT(axis == BlockAxis::row ? tiles.whole_tiles : tiles.other_tiles, 0);
  }
}

}  // namespace
}  // namespace instride::gemm

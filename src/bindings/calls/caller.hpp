// What an operation's body needs from the language that calls it. Python and C each implement it.
#pragma once

#include <instride/core.hpp>
#include <string_view>

namespace instride::calls {

class Call;

/// An argument, an option or a part of one. Only its `Caller` can read it.
struct Value {
  const void* object = nullptr;  ///< Null for None.
  std::uint8_t tag = 0;          ///< The caller's own.

  explicit operator bool() const { return object != nullptr; }
};

using Pair = std::array<Value, 2>;

enum class Access : std::uint8_t { read, write };

/// `quantized` data and scales may have any one-byte type, and `numbers_or_e4m3` may be
/// float8_e4m3fn or uint8. Either is then seen as uint8.
enum class Elements : std::uint8_t { numbers, quantized, numbers_or_e4m3 };

/// Which axis of a GEMM's operand is K. It picks one of a `QuantizedWeight`'s copies.
enum class KAxis : std::uint8_t { before_last, last };

struct QuantizedParts {
  Value format, axis, length, scale_layout, dtype;
  Value data, scales, tensor_scale, offsets;
  Value zeros, group_size;
};

/// A plan with one call's tensors. The methods that give no status throw a `Failure`.
class Work {
 public:
  /// Of the memory that an output gets after `check`.
  static constexpr std::size_t kAlignment = 64;

  virtual Device device() const = 0;
  virtual Choice explain() const = 0;
  virtual std::size_t workspace_bound() const = 0;
  virtual Status run(Workspace workspace, Stream stream) const = 0;

  /// `run` in two halves, between which new outputs get memory, laid out as their prototypes.
  virtual const Choice& check() = 0;
  virtual Status run_checked(Workspace workspace, Stream stream) const = 0;

 protected:
  ~Work() = default;
};

/// Values stay valid while it lives. Errors call a value `name`.
class Caller {
 public:
  virtual Value argument(int slot) const = 0;
  virtual Value option(int slot) const = 0;

  /// Whether to make an optional output that is not given.
  virtual bool wants(int slot, bool by_default) const = 0;

  // These give nothing for a value of another type.
  virtual std::optional<bool> flag(Value value) const = 0;
  virtual std::optional<double> real(Value value, const char* name) const = 0;
  virtual std::optional<std::int64_t> integer(Value value) const = 0;    ///< The nearest int64.
  virtual std::optional<std::uint64_t> low_bits(Value value) const = 0;  ///< Modulo 2^64.
  virtual std::optional<std::string_view> text(Value value) const = 0;

  /// The name of a type, as "float32".
  virtual std::string dtype(Value value, const char* name) const = 0;
  /// `expected` describes the pair in the argument's own words.
  virtual Pair pair(Value value, const char* name, const char* expected) = 0;

  virtual bool is_tensor(Value value) const = 0;
  virtual Tensor view(Value value, const char* name, Access access, Elements elements) = 0;

  /// The quantised matrix that stands for the argument, unless that is to be read as a tensor.
  virtual std::optional<Value> quantized_operand(int slot, KAxis k_axis) = 0;
  virtual QuantizedParts parts(Value quantized, const char* name, Access access) = 0;
  /// The plain tensor, if any, whose layout the gradient of a quantised argument takes.
  virtual Value weight_behind(int slot) = 0;

  /// For dropout beside the argument: an integer, a tensor, or None if nothing is to run.
  virtual Value draw_seed(int slot) = 0;

  // For messages.
  virtual std::string type_of(Value value) const = 0;
  virtual std::string repr_of(Value value) const = 0;

  /// Explains or runs the work, having seen to the call's new outputs.
  virtual void serve(Call& call, Work& work) = 0;

 protected:
  ~Caller() = default;
};

}  // namespace instride::calls

// The table of operations. Python, the C API, XLA and PyTorch's operators all take their names,
// their order of arguments, their defaults and the shapes of their outputs from it.
#pragma once

#include "bindings/calls/options.hpp"
#include "bindings/calls/shapes.hpp"

namespace instride::calls {

inline constexpr int kMaxOutputs = 8, kMaxSlots = 32;

using Names = std::vector<Name>;

template <class T>
std::vector<T> joined(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// An output, and how to make it if the caller gives none. With neither `compact` nor `like` it is
/// never made.
struct Output {
  Name name;
  NewTensor (*compact)(const Shapes&) = nullptr;
  /// If this input is present, the output is its gradient: of its shape and type, and in its layout
  /// if that is dense.
  std::optional<Name> like = {};
  /// If this option is given, it is the output's type.
  std::optional<Name> dtype_option = {};
};

constexpr Output gradient(Name name, Name primal) { return {.name = name, .like = primal}; }

/// An argument that messages from a plan know by another name.
struct Alias {
  std::string_view in_plan, in_call;
};

/// A slot is a position among the outputs and then the inputs, or among the options. The first
/// input decides the device.
struct Operation {
  const char* name;
  /// Reads the call into a plan's description and tensors, and ends with `Call::serve`.
  void (*body)(Call&);
  std::vector<Output> outputs;
  Names inputs;
  std::vector<Option> options;
  std::vector<Alias> aliases = {};
  /// Refuses options that are bad whatever the tensors. `body` would refuse them too.
  void (*check_options)(const Call&) = nullptr;

  int output_count() const { return static_cast<int>(outputs.size()); }
  int slot_count() const { return output_count() + static_cast<int>(inputs.size()); }

  const char* name_of(int slot) const {
    return (slot < output_count() ? outputs[slot].name : inputs[slot - output_count()]).text;
  }

  int slot_of(Name argument) const {
    const auto input = std::ranges::find(inputs, argument);
    if (input == inputs.end()) return position_of(argument, outputs);
    return output_count() + static_cast<int>(input - inputs.begin());
  }

  /// A plan's message, with this operation's names for the arguments.
  std::string reworded(std::string message) const;
};

const std::vector<Operation>& operations();

// Each family's part of it.
std::vector<Operation> attention_operations();
std::vector<Operation> cache_operations();
std::vector<Operation> gemm_operations();
std::vector<Operation> quant_operations();
std::vector<Operation> sparse_operations();

}  // namespace instride::calls

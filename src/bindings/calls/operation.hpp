// The table of operations, which Python and the C API both serve.
#pragma once

#include "bindings/calls/options.hpp"

namespace instride::calls {

inline constexpr int kMaxOutputs = 8, kMaxSlots = 24;

using Names = std::vector<const char*>;

template <class T>
std::vector<T> joined(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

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
  Names outputs, inputs;
  std::vector<Option> options;
  std::vector<Alias> aliases = {};
  /// Refuses options that are bad whatever the tensors. `body` would refuse them too.
  void (*check_options)(const Call&) = nullptr;
  std::uint32_t coded_slots = 0;  ///< A bit for each slot that holds `Elements::codes`.

  int output_count() const { return static_cast<int>(outputs.size()); }
  int slot_count() const { return output_count() + static_cast<int>(inputs.size()); }

  const char* name_of(int slot) const {
    return slot < output_count() ? outputs[slot] : inputs[slot - output_count()];
  }

  /// A plan's message, with this operation's names for the arguments.
  std::string reworded(std::string message) const;
};

const std::vector<Operation>& operations();

// Each family's part of it.
std::vector<Operation> attention_operations();
std::vector<Operation> cache_operations();
std::vector<Operation> product_operations();
std::vector<Operation> quant_operations();
std::vector<Operation> sparse_operations();

}  // namespace instride::calls

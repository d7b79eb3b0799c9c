// One call through the C API: it reads named arguments, and never makes an output.
#pragma once

#include <bitset>
#include <functional>

#include "bindings/c/plan.hpp"
#include "bindings/calls/call.hpp"

namespace instride::c {

using calls::Value;

class Request final : public calls::Caller {
 public:
  /// What a function of the API does with the call, once that has been read.
  using Finish = std::function<void(const calls::Call&, calls::Work&)>;

  /// `runs` is false if the call only asks, and then needs neither outputs nor a seed.
  Request(const instride_plan& plan, std::span<const instride_argument> arguments, bool runs,
          Finish finish);
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;

  Value argument(int slot) const override { return arguments_.at(slot); }
  Value option(int slot) const override { return slot == seed_slot_ ? seed_ : plan_.option(slot); }
  bool wants(int slot, bool /*by_default*/) const override { return named_[slot]; }

  std::optional<bool> flag(Value value) const override;
  std::optional<double> real(Value value, const char* name) const override;
  std::optional<std::int64_t> integer(Value value) const override;
  std::optional<std::uint64_t> low_bits(Value value) const override { return integer(value); }
  std::optional<std::string_view> text(Value value) const override;
  std::string dtype(Value value, const char* name) const override;
  calls::Pair pair(Value value, const char* name, const char* expected) override;

  bool is_tensor(Value value) const override { return holds(value, Tag::tensor); }
  Tensor view(Value value, const char* name, calls::Access access,
              calls::Elements elements) override;

  std::optional<Value> quantized_operand(int slot, calls::KAxis k_axis) override;
  calls::QuantizedParts parts(Value quantized, const char* name, calls::Access access) override;
  Value weight_behind(int /*slot*/) override { return {}; }
  Value draw_seed(int slot) override;

  std::string type_of(Value value) const override;
  std::string repr_of(Value value) const override;

  /// First makes the outputs that are not given row-major, or refuses them if the call runs.
  void serve(calls::Call& call, calls::Work& work) override;

 private:
  void bind(const instride_argument& argument);
  bool bind_slot(std::string_view name, Value value);
  bool bind_copy(std::string_view name, Value value);
  bool bind_seed(std::string_view name, Value value);

  const instride_plan& plan_;
  const calls::Operation& operation_;
  bool runs_;
  Finish finish_;
  std::array<Value, calls::kMaxSlots> arguments_;
  std::bitset<calls::kMaxSlots> named_;
  std::array<calls::Pair, calls::kMaxOutputs> copies_;
  int seed_slot_ = -1;  ///< Of the option, if a tensor stands in for it.
  Value seed_;
};

}  // namespace instride::c

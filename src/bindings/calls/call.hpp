// What every operation's body shares: reading arguments, and describing new outputs.
#pragma once

#include <bitset>
#include <tuple>

#include "bindings/calls/failure.hpp"
#include "bindings/calls/operation.hpp"
#include "core/checked_call.hpp"
#include "core/text.hpp"

namespace instride::calls {

/// One call of an operation. Its methods throw a `Failure`, or whatever its caller throws.
class Call final : public Shapes {
 public:
  /// An output to be made.
  struct Pending {
    Tensor* tensor = nullptr;   ///< The plan's view of it: a prototype until the caller sets it.
    int like_slot = 0;          ///< The input on whose device it goes.
    bool keeps_layout = false;  ///< Whether it has that input's strides, and is not just compact.
    bool any_type = false;  ///< Whether it has rank 0, or neither that input's type nor float32.
    Elements elements = Elements::numbers;
  };

  Call(const Operation& operation, Caller& caller)
      : operation_(operation), caller_(caller), options_(operation.options, caller) {}

  Caller& caller() const { return caller_; }
  const Options& options() const { return options_; }
  int slot_of(Name name) const { return operation_.slot_of(name); }
  const char* name_of(int slot) const { return operation_.name_of(slot); }
  /// Null unless it is given.
  Value argument(Name name) const { return caller_.argument(slot_of(name)); }

  const Tensor& input(Name name, Elements elements = Elements::numbers) {
    return read(slot_of(name), elements);
  }

  /// Leaves `tensor` alone if the input is absent.
  void optional_input(Name name, std::optional<Tensor>& tensor,
                      Elements elements = Elements::numbers);

  /// Lets new outputs take `tensor` for an input that is quantised.
  void stand_for(Name input, const Tensor& tensor, bool lends_layout);

  /// Sets `tensor` to the caller's output. Without one it is a prototype, made as the table says
  /// from the inputs read so far. That has no memory until `serve`, and so must stay where it is.
  void output(Name name, Tensor& tensor, Elements elements = Elements::numbers);

  /// As `output`, if it is given, or is wanted and can be made.
  void optional_output(Name name, std::optional<Tensor>& tensor, bool by_default = false);

  /// As `optional_output`, but that this flag asks for it too.
  void output_if_asked(Name name, std::optional<Tensor>& tensor, Name flag) {
    options_.flag(flag) ? output(name, tensor.emplace()) : optional_output(name, tensor);
  }

  /// Its tensor is null unless the output is to be made.
  const Pending& pending(int slot) const { return pending_.at(slot); }

  bool has(Name input) const override { return inputs_.at(slot_of(input)).has_value(); }
  Shape operator[](Name input) const override;
  Size integer(Name option) const override { return caller_.integer(options_[option]).value_or(0); }
  std::string_view word(Name option) const override {
    return caller_.text(options_[option]).value_or("");
  }

  void check(const Status& status) const {
    if (!status.ok()) fail({status.code(), operation_.reworded(status.message())});
  }

  /// For `Operation::check_options`. The `cpu` engine serves all options that are valid.
  template <class Plan, class Description>
  void check_on_cpu(Description description) const {
    description.engine.reset();
    check(Plan::create(description).status());
  }

  template <class Plan, class Description, class... Tensors>
  void serve(const Description& description, const Tensors&... tensors);

 private:
  const Tensor& read(int slot, Elements elements);

  const Operation& operation_;
  Caller& caller_;
  Options options_;
  std::array<std::optional<Tensor>, kMaxSlots> inputs_;  ///< Those that have been read.
  std::bitset<kMaxSlots> without_layout_;
  std::array<Pending, kMaxOutputs> pending_;
};

template <class Plan, class Description, class... Tensors>
class PlanWork final : public Work {
 public:
  PlanWork(const Call& call, const Plan& plan, const Description& description,
           const Tensors&... tensors)
      : call_(call), plan_(plan), description_(description), tensors_(tensors...) {}

  Device device() const override { return description_.device; }

  Choice explain() const override {
    const Result<Choice> choice = with([&](const auto&... t) { return plan_.explain(t...); });
    call_.check(choice.status());
    return *choice;
  }

  std::size_t workspace_bound() const override {
    return with([&](const auto&... t) { return plan_.workspace_bytes(t...); });
  }

  Status run(Workspace workspace, Stream stream) const override {
    return with([&](const auto&... t) { return plan_.run(t..., workspace, stream); });
  }

  const Choice& check() override {
    checked_ = with([&](const auto&... t) { return Checked::create(description_, t...); });
    call_.check(checked_.status());
    return checked_->choice();
  }

  Status run_checked(Workspace workspace, Stream stream) const override {
    return with(
        [&](const auto&... t) { return checked_->run(description_, t..., workspace, stream); });
  }

 private:
  using Checked = plan::CheckedCall<Description, Tensors...>;
  static_assert(Checked::kAlignment == kAlignment);

  template <class Function>
  auto with(const Function& function) const {
    return std::apply(function, tensors_);
  }

  const Call& call_;
  const Plan& plan_;
  const Description& description_;
  std::tuple<const Tensors&...> tensors_;
  Result<Checked> checked_ = Status();
};

template <class Plan, class Description, class... Tensors>
void Call::serve(const Description& description, const Tensors&... tensors) {
  const Result<Plan> plan = Plan::create(description);
  check(plan.status());
  PlanWork<Plan, Description, Tensors...> work(*this, *plan, description, tensors...);
  caller_.serve(*this, work);
}

}  // namespace instride::calls

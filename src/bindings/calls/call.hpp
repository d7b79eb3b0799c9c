// What every operation's body shares: reading arguments, and describing new outputs.
#pragma once

#include <tuple>

#include "bindings/calls/failure.hpp"
#include "bindings/calls/operation.hpp"
#include "core/checked_call.hpp"
#include "core/text.hpp"

namespace instride::calls {

/// How to make an output that the caller did not give.
struct NewTensor {
  /// A compact tensor on the device of the first input, in its type or in float32.
  static NewTensor compact(Tensor prototype);

  /// As `compact`, in any type.
  static NewTensor typed(const Tensor& prototype);

  /// The gradient of `primal`, which is in `slot`: in its layout if that is dense, else compact.
  static NewTensor like(int slot, const Tensor& primal);

  Tensor prototype;
  int like_slot = -1;
  bool keeps_layout = false;
  bool any_type = false;
};

/// One call of an operation. Its methods throw a `Failure`, or whatever its caller throws.
class Call {
 public:
  /// An output to be made, as its `NewTensor` said.
  struct Pending {
    Tensor* tensor = nullptr;  ///< The plan's view of it: a prototype until the caller sets it.
    int like_slot = -1;
    bool keeps_layout = false;
    bool any_type = false;
  };

  Call(const Operation& operation, Caller& caller)
      : operation_(operation), caller_(caller), options_(operation.options, caller) {}

  Caller& caller() const { return caller_; }
  const Options& options() const { return options_; }
  const char* name_of(int slot) const { return operation_.name_of(slot); }
  bool given(int slot) const { return static_cast<bool>(caller_.argument(slot)); }

  /// Reads `value` as the slot's tensor.
  Tensor view(Value value, int slot, Access access) {
    const bool coded = (operation_.coded_slots >> slot & 1U) != 0;
    return caller_.view(value, name_of(slot), access, coded ? Elements::codes : Elements::numbers);
  }

  Tensor input(int slot) { return view(caller_.argument(slot), slot, Access::read); }

  Tensor input(int slot, Elements elements) {
    return caller_.view(caller_.argument(slot), name_of(slot), Access::read, elements);
  }

  /// Leaves `tensor` alone if the input is absent.
  void optional_input(int slot, std::optional<Tensor>& tensor) {
    if (const Value value = caller_.argument(slot)) tensor = view(value, slot, Access::read);
  }

  /// Whether the output is given or is to be made.
  bool wants(int slot, bool by_default = false) const {
    return given(slot) || caller_.wants(slot, by_default);
  }

  /// Sets `tensor` to the caller's output. Without one it is a prototype with no memory until
  /// `serve` allocates it, and so must stay where it is.
  void output(int slot, Tensor& tensor, const NewTensor& otherwise);

  /// As `output`, for an optional gradient of the input in `primal_slot`.
  void gradient(int slot, std::optional<Tensor>& tensor, int primal_slot,
                const std::optional<Tensor>& primal, bool by_default = false);

  /// The caller's output, if there is one.
  std::optional<Tensor> optional_output(int slot);

  /// Its tensor is null unless the output is to be made.
  const Pending& pending(int slot) const { return pending_.at(slot); }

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
  const Operation& operation_;
  Caller& caller_;
  Options options_;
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

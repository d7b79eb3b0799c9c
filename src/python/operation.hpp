// What every operation's entry point shares: reading packed arguments, allocating, launching.
//
// An operation is a function that reads an `Invocation` into a plan's description and tensors, and
// ends with `serve`.
#pragma once

#include <string_view>

#include "core/checked_call.hpp"
#include "framework.hpp"

namespace instride::python {

class Invocation;

using Names = std::vector<const char*>;

Names joined(Names first, const Names& second);

/// An argument that messages from C++ know by another name.
struct Alias {
  std::string_view cpp, python;
};

/// Arguments arrive in two tuples, since keywords would cost a microsecond a call: the outputs and
/// then the inputs, and the options. A slot is a position in one of them. The first input decides
/// the device.
struct Operation {
  const char* name;
  nb::object (*body)(Invocation&);
  Names outputs, inputs, options;
  std::vector<Alias> aliases = {};
  std::uint32_t coded_slots = 0;  ///< A bit for each slot that holds `Elements::codes`.
};

void bind_operation_class(nb::module_& module);

/// Enters it in the module's `OPERATIONS`.
void bind_operation(nb::module_& module, Operation operation);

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

/// One call from Python.
class Invocation {
 public:
  /// `wanted` is empty, or says of each optional output whether to make it if it is not given.
  /// `workspace` is None, or a float32 vector to use instead of a new one.
  Invocation(const Operation& operation, const Framework& framework, nb::handle tensors,
             nb::handle options, nb::handle wanted, nb::handle workspace, bool only_explains);

  Call& framework_call() { return call_; }
  bool only_explains() const { return only_explains_; }

  nb::handle object(int slot) const { return PyTuple_GetItem(tensors_.ptr(), slot); }
  nb::handle option(int slot) const { return PyTuple_GetItem(options_.ptr(), slot); }
  const char* name_of(int slot) const;
  bool given(int slot) const { return !object(slot).is_none(); }

  Tensor input(int slot) { return view(object(slot), slot, Access::read); }

  Tensor input(int slot, Elements elements) {
    return call_.view(object(slot), name_of(slot), Access::read, elements);
  }

  /// Leaves `tensor` alone if the input is absent.
  void optional_input(int slot, std::optional<Tensor>& tensor) {
    if (given(slot)) tensor = input(slot);
  }

  /// Whether the output is given or is to be made.
  bool wants(int slot, bool by_default = false) const;

  /// Sets `tensor` to the caller's output. Without one it is a prototype with no memory until
  /// `serve` allocates it, and so must stay where it is.
  void output(int slot, Tensor& tensor, const NewTensor& otherwise);

  /// As `output`, for an optional gradient of the input in `primal_slot`.
  void gradient(int slot, std::optional<Tensor>& tensor, int primal_slot,
                const std::optional<Tensor>& primal, bool by_default = false);

  /// An output that is never made.
  std::optional<Tensor> optional_output(int slot);

  /// For a slot whose object is no tensor: new ones are made beside this one, or like it.
  void stand_in(int slot, nb::handle tensor) { stand_ins_.at(slot) = call_.keep(tensor); }

  /// For a tensor that an output holds.
  void will_write(nb::handle tensor) { written_.push_back(nb::borrow(tensor)); }

  void check(const Status& status) const {
    if (!status.ok()) raise_status({status.code(), in_python_words(status.message())});
  }

  /// Returns the outputs, with None for those that are absent; or else the explanation.
  template <class Plan, class Description, class... Tensors>
  nb::object serve(const Description& description, const Tensors&... tensors) {
    const Result<Plan> plan = Plan::create(description);
    check(plan.status());
    if (only_explains_) {
      const Result<Choice> choice = plan->explain(tensors...);
      check(choice.status());
      return explanation(*choice);
    }
    using Checked = plan::CheckedCall<Description, Tensors...>;
    const Result<Checked> checked = Checked::create(description, tensors...);
    check(checked.status());
    warn_of_layouts(checked->choice());
    nb::object outputs = allocate_outputs(Checked::kAlignment);
    const Workspace scratch = workspace(description.device, checked->choice().workspace_bytes);
    Stream stream = call_.stream(description.device);
    Status status;
    {
      // The cpu engine works here, and a launch blocks while the device's queue is full.
      const nb::gil_scoped_release unlocked;
      status = as_foreseen_ ? checked->run(description, tensors..., scratch, stream)
                            : plan->run(tensors..., scratch, stream);
    }
    check(status);
    note_writes();
    return outputs;
  }

 private:
  static constexpr int kMaxOutputs = 8, kMaxSlots = 24;

  struct Pending {
    Tensor* tensor = nullptr;
    int like_slot = -1;
    bool keeps_layout = false;
    bool any_type = false;
  };

  int output_count() const { return static_cast<int>(operation_.outputs.size()); }

  nb::handle tensor_for(int slot) const {
    return stand_ins_.at(slot).is_valid() ? stand_ins_.at(slot) : object(slot);
  }

  Tensor view(nb::handle tensor, int slot, Access access) {
    const bool coded = (operation_.coded_slots >> slot & 1U) != 0;
    return call_.view(tensor, name_of(slot), access, coded ? Elements::codes : Elements::numbers);
  }

  std::string in_python_words(std::string message) const;
  nb::object list_declined(const Choice& choice) const;
  nb::object explanation(const Choice& choice) const;
  void warn_of_layouts(const Choice& choice) const;
  nb::object allocate_outputs(std::size_t alignment);
  Workspace workspace(Device device, std::size_t bytes);
  void note_writes() const;

  const Operation& operation_;
  Call call_;
  nb::handle tensors_, options_, wanted_, workspace_;
  bool only_explains_;
  bool as_foreseen_ = true;  ///< Whether each new output is aligned, and laid out as its prototype.
  std::array<Pending, kMaxOutputs> pending_;
  std::array<nb::handle, kMaxSlots> stand_ins_;
  std::vector<nb::object> written_;
};

}  // namespace instride::python

// Reads and allocates the tensors of any framework, through DLPack and the framework's adapter.
#pragma once

#include <memory>

#include "bindings/calls/caller.hpp"
#include "dlpack.hpp"
#include "errors.hpp"

namespace instride::python {

/// What an adapter tells the extension. `_core.pyi` describes each callable.
struct Framework {
  nb::object tensor_type;
  nb::object empty, empty_float32, empty_typed, empty_like, draw_seed, name_dtype;
  nb::object note_write, storage_offset;     ///< May be None.
  nb::object export_tensor, current_stream;  ///< Used only where `exchange` is null.
  const dlpack::Exchange* exchange = nullptr;
};

using calls::Access;
using calls::Elements;

/// One call's dealings with a framework. Views and workspace stay valid while it lives.
class FrameworkCall {
 public:
  explicit FrameworkCall(const Framework& framework) : framework_(framework) {}

  const Framework& framework() const { return framework_; }

  bool is_tensor(nb::handle object) const;

  /// Errors call the tensor `name`.
  Tensor view(nb::handle object, const char* name, Access access = Access::read,
              Elements elements = Elements::numbers);

  /// Keeps an object alive that the call's own tuples do not hold.
  nb::handle keep(nb::object object);

  /// The name of the framework's object for a type. Errors call it `name`.
  std::string dtype(nb::handle object, const char* name) const;

  /// A new compact tensor on the device of `like`, with the shape of `prototype`, whose type is
  /// float32 or that of `like` unless `any_type`.
  nb::object empty(nb::handle like, const Tensor& prototype, bool any_type) const;

  /// At most one for each call. The framework's allocator orders its reuse on the current stream.
  Workspace workspace(nb::handle like, Device device, std::size_t bytes);

  Stream stream(Device device) const;

 private:
  struct Release {
    void operator()(dlpack::ManagedTensor* tensor) const {
      if (tensor->deleter != nullptr) tensor->deleter(tensor);
    }
  };

  bool views_freed_storage(nb::handle object, const dlpack::Tensor& tensor) const;
  dlpack::Tensor exchanged(nb::handle object) const;
  dlpack::Tensor exported(nb::handle object, const char* name, Access access);

  const Framework& framework_;
  std::vector<nb::object> owners_;
  std::unique_ptr<dlpack::ManagedTensor, Release> workspace_;
};

}  // namespace instride::python

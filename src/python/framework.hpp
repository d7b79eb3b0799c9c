// Reads and allocates the tensors of any framework, through DLPack and the framework's adapter.
#pragma once

#include <memory>

#include "dlpack.hpp"
#include "errors.hpp"

namespace instride::python {

/// What an adapter tells the extension. `_core.pyi` describes each callable.
struct Framework {
  nb::object tensor_type;
  nb::object empty, empty_float32, empty_typed, empty_like, draw_seed, name_dtype;
  nb::object note_write;                     ///< May be None.
  nb::object export_tensor, current_stream;  ///< Used only where `exchange` is null.
  const dlpack::Exchange* exchange = nullptr;
};

void bind_framework(nb::module_& module);

/// `tensor` with compact strides.
Tensor row_major(Tensor tensor);

enum class Access : std::uint8_t { read, write };

/// A tensor of `codes` may have any one-byte type, and one of `numbers_or_e4m3` may be
/// float8_e4m3fn or uint8. Either is then seen as uint8.
enum class Elements : std::uint8_t { numbers, codes, numbers_or_e4m3 };

/// One call's dealings with a framework. Views and workspace stay valid while it lives.
class Call {
 public:
  explicit Call(const Framework& framework) : framework_(framework) {}

  const Framework& framework() const { return framework_; }

  bool is_tensor(nb::handle object) const;

  /// Errors call the tensor `name`.
  Tensor view(nb::handle object, const char* name, Access access = Access::read,
              Elements elements = Elements::numbers);

  /// Keeps a tensor alive that the call's own tuples do not hold.
  nb::handle keep(nb::handle tensor) { return owners_.emplace_back(nb::borrow(tensor)); }

  /// The framework's object for a type. Errors call it `name`.
  DType dtype(nb::handle object, const char* name) const;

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

  dlpack::Tensor exchanged(nb::handle object) const;
  dlpack::Tensor exported(nb::handle object, const char* name, Access access);

  const Framework& framework_;
  std::vector<nb::object> owners_;
  std::unique_ptr<dlpack::ManagedTensor, Release> workspace_;
};

}  // namespace instride::python

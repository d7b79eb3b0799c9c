#include "framework.hpp"

#include "bindings/calls/views.hpp"
#include "module.hpp"

namespace instride::python {
namespace {

using dlpack::TypeCode;

constexpr dlpack::DataType kBfloat16{TypeCode::bfloat, 16, 1};
constexpr dlpack::DataType kFloat32{TypeCode::floating, 32, 1};

std::string attribute_text(nb::handle object, const char* attribute) {
  return nb::str(nb::getattr(object, attribute, nb::str("unknown"))).c_str();
}

std::string describe(const void* object, const char* attribute) {
  return attribute_text(static_cast<const PyObject*>(object), attribute);
}

/// The newest table in the capsule's chain that this code can use, or null.
const dlpack::Exchange* usable_exchange(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::kExchangeCapsule) == 0) return nullptr;
  const auto* exchange = static_cast<const dlpack::Exchange*>(
      PyCapsule_GetPointer(capsule.ptr(), dlpack::kExchangeCapsule));
  while (exchange != nullptr && exchange->version.major != dlpack::kMajorVersion) {
    exchange = exchange->older;
  }
  return exchange != nullptr && exchange->view_object != nullptr ? exchange : nullptr;
}

/// PyTorch follows its message with a C++ stack trace.
std::string first_line(const nb::python_error& error) {
  const std::string text = nb::str(error.value()).c_str();
  return text.substr(0, text.find('\n'));
}

void construct(Framework* self, nb::type_object tensor_type, nb::callable empty,
               nb::callable empty_float32, nb::callable empty_typed, nb::callable empty_like,
               nb::callable draw_seed, nb::callable name_dtype, nb::callable export_tensor,
               nb::object note_write, nb::object storage_offset, nb::object current_stream,
               nb::handle exchange) {
  new (self)
      Framework{std::move(tensor_type),   std::move(empty),          std::move(empty_float32),
                std::move(empty_typed),   std::move(empty_like),     std::move(draw_seed),
                std::move(name_dtype),    std::move(note_write),     std::move(storage_offset),
                std::move(export_tensor), std::move(current_stream), usable_exchange(exchange)};
}

}  // namespace

void bind_framework(nb::module_& module) {
  nb::class_<Framework>(module, "Framework")
      .def("__init__", &construct, nb::arg("tensor_type"), nb::arg("empty"),
           nb::arg("empty_float32"), nb::arg("empty_typed"), nb::arg("empty_like"),
           nb::arg("draw_seed"), nb::arg("name_dtype"), nb::arg("export_tensor"),
           nb::arg("note_write") = nb::none(), nb::arg("storage_offset") = nb::none(),
           nb::arg("current_stream") = nb::none(), nb::arg("exchange") = nb::none());
}

nb::handle FrameworkCall::keep(nb::object object) {
  // Enough for a GEMM of two quantised operands, in one allocation.
  constexpr std::size_t kUsual = 32;
  owners_.reserve(kUsual);
  return owners_.emplace_back(std::move(object));
}

bool FrameworkCall::is_tensor(nb::handle object) const {
  auto* type = reinterpret_cast<PyTypeObject*>(framework_.tensor_type.ptr());
  return PyObject_TypeCheck(object.ptr(), type) != 0;
}

Tensor FrameworkCall::view(nb::handle object, const char* name, Access access, Elements elements) {
  if (!is_tensor(object)) {
    raise_wrong_type(name, "a " + name_of_type(framework_.tensor_type) + " in this call", object);
  }
  dlpack::Tensor source{};
  try {
    source = framework_.exchange != nullptr ? exchanged(object) : exported(object, name, access);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_BufferError) && !error.matches(PyExc_RuntimeError)) throw;
    calls::fail(invalid_type(
        name, " (dtype ", attribute_text(object, "dtype"), ", device ",
        attribute_text(object, "device"),
        ") is not a strided tensor in memory that DLPack can share: ", first_line(error)));
  }
  // The plan refuses null data if it would read or write it.
  if (views_freed_storage(object, source)) source.data = nullptr;
  return calls::to_tensor(source, elements, name, {describe, object.ptr()});
}

/// The address of such a view is only its offset, so most tensors cost one comparison.
bool FrameworkCall::views_freed_storage(nb::handle object, const dlpack::Tensor& tensor) const {
  constexpr std::uintptr_t kLargestStorage = std::uintptr_t{1} << 40U;
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  if (address == 0 || address >= kLargestStorage || framework_.storage_offset.is_none())
    return false;
  const auto offset = nb::cast<std::uintptr_t>(framework_.storage_offset(object));
  return address == offset * tensor.dtype.bits * tensor.dtype.lanes / 8;
}

dlpack::Tensor FrameworkCall::exchanged(nb::handle object) const {
  dlpack::Tensor tensor{};
  if (framework_.exchange->view_object(object.ptr(), &tensor) != 0) throw nb::python_error();
  return tensor;
}

dlpack::Tensor FrameworkCall::exported(nb::handle object, const char* name, Access access) {
  const nb::object result = framework_.export_tensor(object);
  // A capsule that is not marked as consumed frees its tensor when it dies.
  PyObject* capsule = keep(result[0]).ptr();
  dlpack::Tensor tensor{};
  if (PyCapsule_IsValid(capsule, dlpack::kUnversionedCapsule) != 0) {
    tensor =
        *static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule, dlpack::kUnversionedCapsule));
  } else {
    const auto* managed = static_cast<const dlpack::ManagedTensor*>(
        PyCapsule_GetPointer(capsule, dlpack::kVersionedCapsule));
    if (managed == nullptr) throw nb::python_error();
    if (managed->version.major != dlpack::kMajorVersion) {
      calls::fail(unsupported(name, " comes in DLPack version ", managed->version.major,
                              "; only version 1 can be read"));
    }
    if (access == Access::write && (managed->flags & dlpack::kReadOnlyFlag) != 0) {
      calls::fail(invalid_value(name, " is read-only; it must be writable"));
    }
    tensor = managed->tensor;
  }
  if (nb::cast<bool>(result[1])) tensor.dtype = kBfloat16;
  return tensor;
}

std::string FrameworkCall::dtype(nb::handle object, const char* name) const {
  const nb::object word = framework_.name_dtype(object);
  if (word.is_none()) raise_wrong_type(name, "a dtype of this call's framework", object);
  return nb::str(word).c_str();
}

nb::object FrameworkCall::empty(nb::handle like, const Tensor& prototype, bool any_type) const {
  // Sizes go as separate arguments, which PyTorch parses faster than a tuple.
  const nb::object arguments = nb::steal(PyTuple_New(1 + prototype.rank));
  if (!arguments.is_valid()) throw nb::python_error();
  PyTuple_SetItem(arguments.ptr(), 0, like.inc_ref().ptr());
  for (int axis = 0; axis < prototype.rank; ++axis) {
    PyTuple_SetItem(arguments.ptr(), 1 + axis, nb::int_(prototype.shape[axis]).release().ptr());
  }
  nb::object make = prototype.dtype == DType::float32 ? framework_.empty_float32 : framework_.empty;
  if (any_type) make = framework_.empty_typed(name(prototype.dtype));
  nb::object tensor = nb::steal(PyObject_CallObject(make.ptr(), arguments.ptr()));
  if (!tensor.is_valid()) throw nb::python_error();
  return tensor;
}

Workspace FrameworkCall::workspace(nb::handle like, Device device, std::size_t bytes) {
  if (bytes == 0) return {};
  auto floats = static_cast<std::int64_t>((bytes + sizeof(float) - 1) / sizeof(float));
  if (framework_.exchange != nullptr) {
    const bool on_gpu = device.kind == Device::Kind::cuda;
    const auto device_type = on_gpu ? dlpack::DeviceType::cuda : dlpack::DeviceType::cpu;
    dlpack::Tensor prototype{nullptr, device_type, device.index, 1, kFloat32, &floats, nullptr, 0};
    dlpack::ManagedTensor* managed = nullptr;
    // After a failure the slower way below raises the framework's own out-of-memory error.
    const auto ignore_error = [](void*, const char*, const char*) {};
    if (framework_.exchange->allocate(&prototype, &managed, nullptr, ignore_error) == 0) {
      workspace_.reset(managed);
      return {static_cast<char*>(managed->tensor.data) + managed->tensor.byte_offset, bytes};
    }
  }
  const nb::handle buffer = keep(framework_.empty_float32(like, floats));
  return {view(buffer, "workspace", Access::write).data, bytes};
}

Stream FrameworkCall::stream(Device device) const {
  if (device.kind == Device::Kind::cpu) return nullptr;
  void* stream = nullptr;
  if (framework_.exchange != nullptr) {
    if (framework_.exchange->current_stream(dlpack::DeviceType::cuda, device.index, &stream) != 0) {
      throw nb::python_error();
    }
  } else {
    stream = PyLong_AsVoidPtr(framework_.current_stream(device.index).ptr());
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
  }
  return static_cast<Stream>(stream);
}

}  // namespace instride::python

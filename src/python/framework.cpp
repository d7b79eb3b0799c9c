#include "framework.hpp"

#include <algorithm>

namespace instride::python {
namespace {

using dlpack::TypeCode;

constexpr dlpack::DataType kBfloat16{TypeCode::bfloat, 16, 1};
constexpr dlpack::DataType kFloat32{TypeCode::floating, 32, 1};

constexpr std::array<std::pair<dlpack::DataType, DType>, 6> kTypes{{
    {kBfloat16, DType::bfloat16},
    {{TypeCode::floating, 16, 1}, DType::float16},
    {kFloat32, DType::float32},
    {{TypeCode::signed_integer, 32, 1}, DType::int32},
    {{TypeCode::signed_integer, 64, 1}, DType::int64},
    {{TypeCode::boolean, 8, 1}, DType::boolean},
}};

std::string attribute_text(nb::handle object, const char* attribute) {
  return nb::str(nb::getattr(object, attribute, nb::str("unknown"))).c_str();
}

/// By name, since NumPy exports every float8 type as uint8.
bool holds_e4m3(nb::handle object) {
  const std::string dtype = attribute_text(object, "dtype");
  return dtype.ends_with("float8_e4m3fn") || dtype.ends_with("uint8");
}

const char* known_types(Elements elements) {
  if (elements == Elements::codes) {
    return "codes are uint8, int8, a float8 type or pairs of float4, and fp8_block's scales "
           "float32";
  }
  if (elements == Elements::numbers_or_e4m3) {
    return "values are bfloat16, float16 or float32, and E4M3 codes float8_e4m3fn or uint8";
  }
  return "values are bfloat16, float16 or float32, indices int32 or int64, and masks bool";
}

DType to_dtype(dlpack::DataType type, Elements elements, nb::handle object, const char* name) {
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == type) return ours;
  }
  if (elements != Elements::numbers && type.bits * type.lanes == 8 &&
      (elements == Elements::codes || holds_e4m3(object))) {
    return DType::uint8;
  }
  raise_status({Status::Code::invalid_type, std::string(name) + " has dtype " +
                                                attribute_text(object, "dtype") + "; " +
                                                known_types(elements)});
}

Device to_device(const dlpack::Tensor& tensor, nb::handle object, const char* name) {
  switch (tensor.device_type) {
    case dlpack::DeviceType::cpu:
    case dlpack::DeviceType::pinned_host:
      return Device::cpu();
    case dlpack::DeviceType::cuda:
      return Device::cuda(tensor.device_index);
  }
  raise_status({Status::Code::unsupported, std::string(name) + " is on device " +
                                               attribute_text(object, "device") +
                                               "; the engines run on the CPU and on CUDA devices"});
}

Tensor to_tensor(const dlpack::Tensor& source, Elements elements, nb::handle object,
                 const char* name) {
  if (source.rank > Tensor::kMaxRank) {
    raise_status({Status::Code::invalid_value, std::string(name) + " has rank " +
                                                   std::to_string(source.rank) + "; the limit is " +
                                                   std::to_string(Tensor::kMaxRank)});
  }
  Tensor tensor;
  if (source.data != nullptr) tensor.data = static_cast<char*>(source.data) + source.byte_offset;
  tensor.dtype = to_dtype(source.dtype, elements, object, name);
  tensor.device = to_device(source, object, name);
  tensor.rank = source.rank;
  std::copy_n(source.shape, source.rank, tensor.shape.begin());
  if (source.strides == nullptr) return row_major(tensor);
  std::copy_n(source.strides, source.rank, tensor.strides.begin());
  return tensor;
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
               nb::object note_write, nb::object current_stream, nb::handle exchange) {
  new (self)
      Framework{std::move(tensor_type),    std::move(empty),         std::move(empty_float32),
                std::move(empty_typed),    std::move(empty_like),    std::move(draw_seed),
                std::move(name_dtype),     std::move(note_write),    std::move(export_tensor),
                std::move(current_stream), usable_exchange(exchange)};
}

}  // namespace

void bind_framework(nb::module_& module) {
  nb::class_<Framework>(module, "Framework")
      .def("__init__", &construct, nb::arg("tensor_type"), nb::arg("empty"),
           nb::arg("empty_float32"), nb::arg("empty_typed"), nb::arg("empty_like"),
           nb::arg("draw_seed"), nb::arg("name_dtype"), nb::arg("export_tensor"),
           nb::arg("note_write") = nb::none(), nb::arg("current_stream") = nb::none(),
           nb::arg("exchange") = nb::none());
}

Tensor row_major(Tensor tensor) {
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    // Broadcast inputs can imply a shape too large to exist; validation refuses it later.
    if (__builtin_mul_overflow(stride, tensor.shape[axis], &stride)) stride = 0;
  }
  return tensor;
}

bool Call::is_tensor(nb::handle object) const {
  auto* type = reinterpret_cast<PyTypeObject*>(framework_.tensor_type.ptr());
  return PyObject_TypeCheck(object.ptr(), type) != 0;
}

Tensor Call::view(nb::handle object, const char* name, Access access, Elements elements) {
  if (!is_tensor(object)) {
    raise_wrong_type(name, "a " + name_of_type(framework_.tensor_type) + " in this call", object);
  }
  dlpack::Tensor source{};
  try {
    source = framework_.exchange != nullptr ? exchanged(object) : exported(object, name, access);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_BufferError) && !error.matches(PyExc_RuntimeError)) throw;
    raise_status(
        {Status::Code::invalid_type,
         std::string(name) + " (dtype " + attribute_text(object, "dtype") + ", device " +
             attribute_text(object, "device") +
             ") is not a strided tensor in memory that DLPack can share: " + first_line(error)});
  }
  return to_tensor(source, elements, object, name);
}

dlpack::Tensor Call::exchanged(nb::handle object) const {
  dlpack::Tensor tensor{};
  if (framework_.exchange->view_object(object.ptr(), &tensor) != 0) throw nb::python_error();
  return tensor;
}

dlpack::Tensor Call::exported(nb::handle object, const char* name, Access access) {
  const nb::object result = framework_.export_tensor(object);
  // A capsule that is not marked as consumed frees its tensor when it dies.
  PyObject* capsule = owners_.emplace_back(result[0]).ptr();
  dlpack::Tensor tensor{};
  if (PyCapsule_IsValid(capsule, dlpack::kUnversionedCapsule) != 0) {
    tensor =
        *static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule, dlpack::kUnversionedCapsule));
  } else {
    const auto* managed = static_cast<const dlpack::ManagedTensor*>(
        PyCapsule_GetPointer(capsule, dlpack::kVersionedCapsule));
    if (managed == nullptr) throw nb::python_error();
    if (managed->version.major != dlpack::kMajorVersion) {
      raise_status({Status::Code::unsupported, std::string(name) + " comes in DLPack version " +
                                                   std::to_string(managed->version.major) +
                                                   "; only version 1 can be read"});
    }
    if (access == Access::write && (managed->flags & dlpack::kReadOnlyFlag) != 0) {
      raise_status(
          {Status::Code::invalid_value, std::string(name) + " is read-only; it must be writable"});
    }
    tensor = managed->tensor;
  }
  if (nb::cast<bool>(result[1])) tensor.dtype = kBfloat16;
  return tensor;
}

DType Call::dtype(nb::handle object, const char* name) const {
  const nb::object word = framework_.name_dtype(object);
  if (word.is_none()) raise_wrong_type(name, "a dtype of this call's framework", object);
  const std::string text = nb::str(word).c_str();
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
    if (text == instride::name(dtype)) return dtype;
  }
  raise_status({Status::Code::invalid_type,
                std::string(name) + " is " + text + "; values are bfloat16, float16 or float32"});
}

nb::object Call::empty(nb::handle like, const Tensor& prototype, bool any_type) const {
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

Workspace Call::workspace(nb::handle like, Device device, std::size_t bytes) {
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
  const nb::handle buffer = owners_.emplace_back(framework_.empty_float32(like, floats));
  return {view(buffer, "workspace", Access::write).data, bytes};
}

Stream Call::stream(Device device) const {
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

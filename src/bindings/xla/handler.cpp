#include "bindings/xla/handler.hpp"

#include <atomic>
#include <memory>
#include <stdexcept>

#include "bindings/xla/attributes.hpp"
#include "core/device.hpp"

namespace instride::xla {
namespace {

using dlpack::DeviceType;

std::atomic<int> minor_version{1};

ffi::Error* fail(const ffi::CallFrame& frame, ffi::ErrorCode code, const char* message) {
  ffi::NewError error{{offsetof(ffi::NewError, code) + sizeof(code), nullptr}, message, code};
  return frame.api->make_error(&error);
}

ffi::Error* to_error(const ffi::CallFrame& frame, instride_status status) {
  if (status == INSTRIDE_OK) return nullptr;
  ffi::ErrorCode code = ffi::ErrorCode::invalid_argument;
  if (status == INSTRIDE_UNSUPPORTED) code = ffi::ErrorCode::unimplemented;
  if (status == INSTRIDE_DEVICE_ERROR) code = ffi::ErrorCode::internal;
  if (status == INSTRIDE_HOST_ERROR) code = ffi::ErrorCode::resource_exhausted;
  return fail(frame, code, instride_last_error());
}

template <class Answer>
ffi::Error* ask(const ffi::CallFrame& frame, ffi::Error* (*get)(ffi::Question<Answer>*),
                Answer& answer) {
  using Question = ffi::Question<Answer>;
  Question question{{offsetof(Question, answer) + sizeof(Answer), nullptr}, frame.context, {}};
  ffi::Error* error = get(&question);
  answer = question.answer;
  return error;
}

ffi::Error* execute(const ffi::CallFrame& frame, DeviceType device_type) {
  void* stream = nullptr;
  std::int32_t device_index = 0;
  if (device_type == DeviceType::cuda) {
    if (ffi::Error* error = ask(frame, frame.api->get_stream, stream)) return error;
    if (ffi::Error* error = ask(frame, frame.api->get_device, device_index)) return error;
  }
  const Attributes call(frame, device_type, device_index);
  instride_plan* created = nullptr;
  const instride_status status = instride_plan_create(call.operation(), call.options().data(),
                                                      call.options().size(), &created);
  if (status != INSTRIDE_OK) return to_error(frame, status);
  const std::unique_ptr<instride_plan, decltype(&instride_plan_destroy)> plan(
      created, &instride_plan_destroy);
  // XLA can give a result other memory than the operand that it aliases: in a loop, a slice of the
  // loop's own result.
  const Device device =
      device_type == DeviceType::cuda ? Device::cuda(device_index) : Device::cpu();
  for (const auto& [result, operand, bytes] : call.aliases()) {
    if (result == operand || bytes == 0) continue;
    const Status copied = copy_bytes(device, result, operand, bytes, static_cast<Stream>(stream));
    if (!copied.ok()) return fail(frame, ffi::ErrorCode::internal, copied.message().c_str());
  }
  const std::span<std::byte> workspace = call.workspace();
  return to_error(frame, instride_run(plan.get(), call.arguments().data(), call.arguments().size(),
                                      workspace.data(), workspace.size(), stream));
}

ffi::Error* handle(const ffi::CallFrame& frame, DeviceType device_type) {
  ffi::Extension* extension = frame.header.extensions;
  if (extension != nullptr && extension->kind == ffi::ExtensionKind::metadata) {
    ffi::Metadata& metadata = *reinterpret_cast<ffi::MetadataExtension*>(extension)->metadata;
    metadata.version = {{sizeof(ffi::Version), nullptr}, ffi::kMajorVersion, minor_version};
    metadata.traits = device_type == DeviceType::cuda ? ffi::kCapturable : 0;
    return nullptr;
  }
  try {
    return execute(frame, device_type);
  } catch (const std::invalid_argument& error) {
    return fail(frame, ffi::ErrorCode::invalid_argument, error.what());
  } catch (const std::exception& error) {
    return fail(frame, ffi::ErrorCode::resource_exhausted, error.what());
  }
}

}  // namespace

void set_minor_version(int minor) { minor_version = minor; }

ffi::Error* handle_on_cpu(ffi::CallFrame* frame) { return handle(*frame, DeviceType::cpu); }
ffi::Error* handle_on_cuda(ffi::CallFrame* frame) { return handle(*frame, DeviceType::cuda); }

}  // namespace instride::xla

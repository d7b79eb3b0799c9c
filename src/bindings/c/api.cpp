// The functions of the C API. Every exception ends here, as a status and a message.
#include <instride/instride.h>

#include <algorithm>
#include <cfenv>
#include <memory>

#include "bindings/c/request.hpp"
#include "bindings/calls/views.hpp"

namespace instride::c {
namespace {

static_assert(INSTRIDE_MAX_RANK == Tensor::kMaxRank && INSTRIDE_MAX_OUTPUTS == calls::kMaxOutputs);

constexpr instride_status to_c(Status::Code code) { return static_cast<instride_status>(code); }
static_assert(to_c(Status::Code::invalid_value) == INSTRIDE_INVALID_VALUE &&
              to_c(Status::Code::invalid_type) == INSTRIDE_INVALID_TYPE &&
              to_c(Status::Code::unsupported) == INSTRIDE_UNSUPPORTED &&
              to_c(Status::Code::device_error) == INSTRIDE_DEVICE_ERROR);

thread_local std::string error_text, declined_text, kernels_text, declined_kernels_text;
thread_local const char* last_error = "";

instride_status report(instride_status status, const char* message) noexcept {
  try {
    last_error = error_text.assign(message).c_str();
  } catch (const std::exception&) {
    last_error = "the host has no memory for this error's message";
  }
  return status;
}

template <class Body>
instride_status guarded(const Body& body) noexcept {
  try {
    body();
    return INSTRIDE_OK;
  } catch (const calls::Failure& failure) {
    return report(to_c(failure.status().code()), failure.what());
  } catch (const std::exception& error) {
    return report(INSTRIDE_HOST_ERROR, error.what());
  } catch (...) {
    return report(INSTRIDE_HOST_ERROR, "an exception of unknown type");
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) calls::fail(invalid_value(name, " is null"));
  return *pointer;
}

template <class T>
std::span<const T> list_of(const T* first, std::size_t count, const char* name) {
  if (count == 0) return {};
  return {&required(first, name), count};
}

/// A host such as XLA flushes subnormal numbers on its threads. That would change the `cpu`
/// engine's bits, and the threads that the engine starts would keep the setting for good.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&callers_); }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;

 private:
  std::fenv_t callers_{};
};

template <class Finish>
void serve(const instride_plan* plan, const instride_argument* arguments, std::size_t count,
           bool runs, const Finish& finish) {
  // A `std::function` keeps a reference without the heap.
  Request request(required(plan, "plan"), list_of(arguments, count, "arguments"), runs,
                  std::cref(finish));
  calls::Call call(plan->operation(), request);
  plan->operation().body(call);
}

void check_options(const instride_plan& plan) {
  Request request(plan, {}, false, nullptr);
  const calls::Call call(plan.operation(), request);
  call.options().check();
  if (const auto check = plan.operation().check_options) check(call);
}

instride_explanation explain(const calls::Operation& operation, const calls::Call& call,
                             const Choice& choice) {
  declined_text.clear();
  for (const Choice::Declined& entry : choice.declined) {
    declined_text += text(entry.engine, ": ", operation.reworded(entry.reason), "\n");
  }
  instride_explanation result{
      name(choice.engine), declined_text.c_str(), choice.workspace_bytes, 0, {}};
  for (int slot = 0; slot < operation.output_count(); ++slot) {
    const Tensor* tensor = call.pending(slot).tensor;
    if (tensor == nullptr) continue;
    const dlpack::DataType type = calls::to_dlpack(tensor->dtype);
    instride_output& output = result.outputs[result.output_count++];
    output = {call.name_of(slot), name(tensor->dtype), static_cast<std::uint8_t>(type.code),
              type.bits,          tensor->rank,        {}};
    std::copy_n(tensor->shape.begin(), tensor->rank, output.shape);
  }
  return result;
}

instride_kernels list_kernels(const calls::Operation& operation, const Choice& choice) {
  kernels_text.clear();
  for (const std::string& kernel : choice.kernels) kernels_text += kernel + "\n";
  declined_kernels_text.clear();
  for (const Choice::Declined& entry : choice.declined_kernels) {
    declined_kernels_text += text(entry.kernel, ": ", operation.reworded(entry.reason), "\n");
  }
  return {kernels_text.c_str(), declined_kernels_text.c_str()};
}

}  // namespace
}  // namespace instride::c

using namespace instride;
using calls::Call;
using calls::Work;

const char* instride_last_error(void) { return c::last_error; }

instride_status instride_plan_create(const char* operation, const instride_option* options,
                                     size_t option_count, instride_plan** plan) {
  return c::guarded([&] {
    c::required(plan, "plan") = nullptr;
    auto made =
        std::make_unique<instride_plan>(operation, c::list_of(options, option_count, "options"));
    c::check_options(*made);
    *plan = made.release();
  });
}

void instride_plan_destroy(instride_plan* plan) { delete plan; }

instride_status instride_explain(const instride_plan* plan, const instride_argument* arguments,
                                 size_t argument_count, instride_explanation* explanation) {
  return c::guarded([&] {
    instride_explanation& result = c::required(explanation, "explanation");
    c::serve(plan, arguments, argument_count, false, [&](const Call& call, const Work& work) {
      result = c::explain(plan->operation(), call, work.explain());
    });
  });
}

instride_status instride_explain_kernels(const instride_plan* plan,
                                         const instride_argument* arguments, size_t argument_count,
                                         instride_kernels* kernels) {
  return c::guarded([&] {
    instride_kernels& result = c::required(kernels, "kernels");
    c::serve(plan, arguments, argument_count, false, [&](const Call& /*call*/, const Work& work) {
      result = c::list_kernels(plan->operation(), work.explain());
    });
  });
}

instride_status instride_workspace_bound(const instride_plan* plan,
                                         const instride_argument* arguments, size_t argument_count,
                                         size_t* bytes) {
  return c::guarded([&] {
    size_t& result = c::required(bytes, "bytes");
    c::serve(plan, arguments, argument_count, false, [&](const Call& /*call*/, Work& work) {
      work.check();  // The bound alone would be 0 for bad tensors.
      result = work.workspace_bound();
    });
  });
}

instride_status instride_run(const instride_plan* plan, const instride_argument* arguments,
                             size_t argument_count, void* workspace, size_t workspace_bytes,
                             void* stream) {
  const c::DefaultArithmetic arithmetic;
  return c::guarded([&] {
    c::serve(plan, arguments, argument_count, true, [&](const Call& call, const Work& work) {
      call.check(work.run({workspace, workspace_bytes}, static_cast<Stream>(stream)));
    });
  });
}

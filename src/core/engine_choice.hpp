// Picks the fastest engine that serves a call. Each family brings its own table and rules.
#pragma once

#include <algorithm>
#include <instride/core.hpp>
#include <span>

#include "core/launch.hpp"
#include "core/text.hpp"

namespace instride {

/// The compute capabilities that a build holds code for.
struct CudaTargets {
  std::span<const int> sass;
  std::span<const int> ptx;
};

CudaTargets built_targets();

/// "80, 90+PTX", as INSTRIDE_CUDA_ARCHS spells them.
void append(std::string& message, const CudaTargets& targets);

/// Where a call is to run, and with which build.
struct Site {
  Device device;
  DeviceFacts facts;
  CudaTargets targets;
  std::span<const std::string> forced_kernels = {};  ///< See `force_kernels`.
};

Result<Site> site_of(Device device);

/// How a rule says no: `return decline("because ", 3)`. The words are put together only when
/// somebody will read them.
class Decline {
 public:
  Decline(Engine engine, std::vector<Choice::Declined>* record, const char* kernel = "")
      : engine_(engine), record_(record), kernel_(kernel) {}

  template <class... Parts>
  bool operator()(const Parts&... reason) const {
    return layout("", reason...);
  }

  /// For an engine that would serve the call if `operand` were laid out otherwise.
  template <class... Parts>
  bool layout(const char* operand, const Parts&... reason) const {
    if (record_ != nullptr) record_->push_back({engine_, operand, text(reason...), kernel_});
    return false;
  }

  /// For asking a rule without recording its answer.
  Decline silently() const { return {engine_, nullptr}; }

 private:
  Engine engine_;
  std::vector<Choice::Declined>* record_;
  const char* kernel_;
};

/// That `forced`, if set, is an engine.
Status check_engine(std::optional<Engine> forced);

bool is_built(Engine engine, const CudaTargets& targets);

/// Whether the engine is allowed, is built and can execute at the site, whatever the operation.
bool is_available(Engine engine, const Site& site, std::optional<Engine> forced, Decline decline);

/// Whether an engine before this one is available.
bool has_faster_engine(Engine engine, const Site& site, std::optional<Engine> forced);

/// For an engine that computes in 16-bit types alone. `dtype` is that of the tensor `name`.
bool is_16_bit(const char* name, DType dtype, Decline decline);

/// The error for a call that every engine declined.
Status unserved(Device device, std::optional<Engine> forced,
                const std::vector<Choice::Declined>& declined);

/// The first row of `table` whose `engine` is available and for which `serves(row, decline)` holds.
/// `declined`, if given, receives the reasons of the rows before it.
template <class Row, class Serves>
Result<const Row*> choose_engine(std::span<const Row> table, const Site& site,
                                 std::optional<Engine> forced, const Serves& serves,
                                 std::vector<Choice::Declined>* declined) {
  const auto first_to_serve = [&](std::vector<Choice::Declined>* record) -> const Row* {
    for (const Row& row : table) {
      const Decline decline(row.engine, record);
      if (is_available(row.engine, site, forced, decline) && serves(row, decline)) return &row;
    }
    return nullptr;
  };
  if (const Row* row = first_to_serve(declined)) return row;
  std::vector<Choice::Declined> reasons;
  first_to_serve(&reasons);
  return unserved(site.device, forced, reasons);
}

/// For a table whose rows serve every call.
template <class Row>
Result<const Row*> choose_engine(std::span<const Row> table, const Site& site,
                                 std::optional<Engine> forced,
                                 std::vector<Choice::Declined>* declined) {
  const auto any = [](const Row& /*row*/, Decline /*decline*/) { return true; };
  return choose_engine(table, site, forced, any, declined);
}

/// The largest `bytes_of(row)` among the rows that `choose_engine` might pick with `serves`.
template <class Row, class Serves, class BytesOf>
std::size_t largest_among(std::span<const Row> table, const Site& site,
                          std::optional<Engine> forced, const Serves& serves,
                          const BytesOf& bytes_of) {
  std::size_t bytes = 0;
  for (const Row& row : table) {
    const Decline silently(row.engine, nullptr);
    if (is_available(row.engine, site, forced, silently) && serves(row, silently)) {
      bytes = std::max(bytes, bytes_of(row));
    }
  }
  return bytes;
}

}  // namespace instride

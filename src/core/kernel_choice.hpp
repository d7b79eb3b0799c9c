// Picks one of an engine's kernels from an operation's table.
#pragma once

#include "core/engine_choice.hpp"

namespace instride {

/// A row of such a table. An engine's last row serves whatever the others leave.
template <class... Call>
struct Kernel {
  /// Null stands for yes.
  using Rule = bool (*)(const Call&..., const DeviceFacts&, Decline);

  const char* name;
  Engine engine;
  Rule serves = nullptr;  ///< Whether it can compute a call that the engine accepts.
  Rule wins = nullptr;    ///< Whether it should be faster than the rows after it.
  std::size_t (*workspace_bytes)(const Call&..., const DeviceFacts&) = nullptr;  ///< Null for 0.
  Status (*launch)(const Call&..., const Launch&) = nullptr;

  std::size_t workspace_for(const Call&... call, const DeviceFacts& device) const {
    return workspace_bytes == nullptr ? 0 : workspace_bytes(call..., device);
  }
};

/// For tests and tuning: from now on these kernels are chosen wherever they serve, whether or not
/// they win. No call may be running.
void force_kernels(std::vector<std::string> names);

/// The engine's first row that serves the call and wins. `explained`, if given, receives its name
/// and the reasons of the rows before it. A row is a `Kernel`, or has its first four members.
template <class Table, class... Call>
const auto& choose_kernel(const Table& table, Engine engine, const Site& site, Choice* explained,
                          const Call&... call) {
  const auto holds = [&](auto rule, Decline decline) {
    return rule == nullptr || rule(call..., site.facts, decline);
  };
  const auto forced = [&](const auto& row) {
    return row.engine == engine &&
           std::ranges::find(site.forced_kernels, row.name) != site.forced_kernels.end() &&
           holds(row.serves, Decline(engine, nullptr));
  };
  const auto best = [&](const auto& row) {
    const Decline decline(engine, explained ? &explained->declined_kernels : nullptr, row.name);
    return row.engine == engine && holds(row.serves, decline) && holds(row.wins, decline);
  };
  auto row = std::ranges::find_if(table, forced);
  if (row == std::ranges::end(table)) row = std::ranges::find_if(table, best);
  if (explained != nullptr) explained->kernels.emplace_back(row->name);
  return *row;
}

}  // namespace instride

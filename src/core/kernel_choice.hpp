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

inline bool is_forced(const char* kernel, const Site& site) {
  return std::ranges::find(site.forced_kernels, kernel) != site.forced_kernels.end();
}

inline constexpr auto kAlways = [](const auto& /*row*/, Decline /*decline*/) { return true; };

/// The first row for which `serves(row, decline)` and `wins(row, decline)` hold, or null.
/// `explained`, if given, receives its `name` and the reasons of the rows before it.
template <class Table, class Serves, class Wins>
const auto* first_kernel(const Table& table, Engine engine, const Site& site, Choice* explained,
                         const Serves& serves, const Wins& wins) {
  auto row = std::ranges::find_if(table, [&](const auto& each) {
    return is_forced(each.name, site) && serves(each, Decline(engine, nullptr));
  });
  if (row == std::ranges::end(table)) {
    row = std::ranges::find_if(table, [&](const auto& each) {
      const Decline decline(engine, explained ? &explained->declined_kernels : nullptr, each.name);
      return serves(each, decline) && wins(each, decline);
    });
  }
  const auto* chosen = row == std::ranges::end(table) ? nullptr : &*row;
  if (chosen != nullptr && explained != nullptr) explained->kernels.emplace_back(chosen->name);
  return chosen;
}

/// The same among the engine's rows, each of which has the first four members of a `Kernel`.
template <class Table, class... Call>
const auto& choose_kernel(const Table& table, Engine engine, const Site& site, Choice* explained,
                          const Call&... call) {
  const auto serves = [&](const auto& row, Decline decline) {
    return row.engine == engine &&
           (row.serves == nullptr || row.serves(call..., site.facts, decline));
  };
  const auto wins = [&](const auto& row, Decline decline) {
    return row.wins == nullptr || row.wins(call..., site.facts, decline);
  };
  return *first_kernel(table, engine, site, explained, serves, wins);
}

}  // namespace instride

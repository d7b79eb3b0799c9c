// The name of an argument or an option.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace instride::calls {

/// Hashed as it is compiled, so that finding its slot compares only integers.
struct Name {
  consteval Name(const char* literal) : text(literal) {
    for (; *literal != '\0'; ++literal) hash = (hash ^ *literal) * 0x100000001b3;  // FNV-1a.
  }

  friend constexpr bool operator==(Name a, Name b) { return a.hash == b.hash; }

  const char* text;
  std::uint64_t hash = 0xcbf29ce484222325;
};

/// Of the row with this name. Asking for one that the table lacks is a bug.
template <class Rows>
int position_of(Name name, const Rows& rows) {
  const auto found = std::ranges::find(rows, name, [](const auto& row) { return row.name; });
  if (found == rows.end()) throw std::logic_error(std::string("the table has no ") + name.text);
  return static_cast<int>(found - rows.begin());
}

}  // namespace instride::calls

// Converts between Python's scalars and C++'s. Each reader gives nothing for another type.
//
// Tensors are refused even where they could stand for a number: reading one would wait for its
// device.
#pragma once

#include <functional>
#include <string_view>

#include "errors.hpp"

namespace instride::python {

std::optional<bool> to_flag(nb::handle value);

std::optional<double> to_real(nb::handle value, const char* name);

/// An integer beyond int64 becomes the nearest int64.
std::optional<std::int64_t> to_integer(nb::handle value);

/// An integer modulo 2^64.
std::optional<std::uint64_t> to_low_bits(nb::handle value);

/// Empty for a string that UTF-8 cannot hold.
std::optional<std::string_view> to_text(nb::handle value);

template <class Items, class Convert = std::identity>
nb::object to_tuple(const Items& items, const Convert& convert = {}) {
  nb::list list;
  for (const auto& item : items) list.append(std::invoke(convert, item));
  return nb::tuple(list);
}

}  // namespace instride::python

// Converts Python scalars to C++ ones. Each function raises an error that names the option.
//
// Tensors are refused even where they could stand for a number: reading one would wait for its
// device.
#pragma once

#include <instride/quant.hpp>

#include "errors.hpp"

namespace instride::python {

bool to_flag(nb::handle value, const char* name);

double to_real(nb::handle value, const char* name);

std::optional<float> to_optional_float(nb::handle value, const char* name);

/// An integer beyond int64 becomes the nearest int64.
std::optional<std::int64_t> to_optional_integer(nb::handle value, const char* name);

/// An integer that is not negative.
std::int64_t to_count(nb::handle value, const char* name);

/// An integer modulo 2^64, or nothing for a value of another type.
std::optional<std::uint64_t> to_low_bits(nb::handle value);

/// The position of the string `value` among `words`.
int to_choice(nb::handle value, const char* name, std::initializer_list<const char*> words);

std::optional<Engine> to_engine(nb::handle value);

/// In any letter case.
Format to_format(nb::handle value, const char* name);

/// All of a `Quantized` but its tensors.
Quantized to_blocks(nb::handle format, nb::handle axis, nb::handle length, nb::handle scale_layout);

/// That it is a tuple or a list of two. `expected` says so in the option's own words.
void check_pair(nb::handle value, const char* name, const char* expected);

}  // namespace instride::python

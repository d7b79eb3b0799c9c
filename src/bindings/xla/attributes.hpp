// Reads a custom call's attributes and buffers into the structs of the C API.
#pragma once

#include <instride/instride.h>

#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bindings/calls/dlpack.hpp"
#include "bindings/xla/ffi.hpp"

namespace instride::xla {

/// It points into the frame and into itself. Attributes of any other form than handler.hpp gives,
/// or a view that leaves its buffer, throw `std::invalid_argument`.
class Attributes {
 public:
  struct Alias {
    void* result;
    const void* operand;
    std::size_t bytes;
  };

  Attributes(const ffi::CallFrame& frame, dlpack::DeviceType device_type, int device_index);
  Attributes(const Attributes&) = delete;
  Attributes& operator=(const Attributes&) = delete;

  const char* operation() const { return operation_; }
  std::span<const instride_option> options() const { return options_; }
  std::span<const instride_argument> arguments() const { return arguments_; }
  std::span<const Alias> aliases() const { return aliases_; }
  std::span<std::byte> workspace() const;

 private:
  struct Entry;

  const char* keep(std::string_view text) { return texts_.emplace_back(text).c_str(); }
  const ffi::Buffer& buffer(std::int64_t position) const;
  instride_option read_option(const Entry& entry);
  void read_aliases(const Entry& entry);
  const dlpack::Tensor* read_view(const Entry& entry);
  const instride_quantized* read_quantized(const Entry& entry);

  const ffi::CallFrame& frame_;
  dlpack::DeviceType device_type_;
  int device_index_;
  const char* operation_ = "";
  std::vector<instride_option> options_;
  std::vector<instride_argument> arguments_;
  std::vector<Alias> aliases_;
  std::deque<std::string> texts_;
  std::deque<dlpack::Tensor> views_;
  std::deque<instride_quantized> quantized_;
};

}  // namespace instride::xla

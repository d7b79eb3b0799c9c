// How an operation's body gives up. Python raises the status, and the C API returns it.
#pragma once

#include <exception>
#include <instride/core.hpp>

namespace instride::calls {

class Failure : public std::exception {
 public:
  explicit Failure(Status status) : status_(std::move(status)) {}

  const Status& status() const { return status_; }
  const char* what() const noexcept override { return status_.message().c_str(); }

 private:
  Status status_;
};

/// `status` is not ok.
[[noreturn, gnu::cold, gnu::noinline]] inline void fail(Status status) {
  throw Failure(std::move(status));
}

}  // namespace instride::calls

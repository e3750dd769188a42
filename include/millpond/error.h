#pragma once

#include <stdexcept>

namespace millpond {

/// The caller's mistake. The message names the op, the expectation and the value.
class UserError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// A driver, library or device is missing, or has refused a request.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bug in millpond.
class InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

}  // namespace millpond

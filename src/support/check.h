// Raising errors: the user's mistakes, and ours.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <string_view>

#include "millpond/error.h"

namespace millpond {

template <typename... Args>
[[noreturn]] void refuse(std::string_view op, fmt::format_string<Args...> message, Args&&... args) {
  throw UserError(fmt::format("[{}] {}", op, fmt::format(message, std::forward<Args>(args)...)));
}

[[noreturn]] inline void internal_error(const char* file, int line, const char* condition) {
  throw InternalError(fmt::format("Internal error in millpond at {}:{}: {}", file, line, condition));
}

}  // namespace millpond

#define MILLPOND_CHECK(condition) \
  ((condition) ? void() : ::millpond::internal_error(__FILE_NAME__, __LINE__, #condition))
#define MILLPOND_UNREACHABLE() ::millpond::internal_error(__FILE_NAME__, __LINE__, "unreachable")

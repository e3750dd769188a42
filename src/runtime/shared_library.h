#pragma once

#include <dlfcn.h>

#include "support/check.h"

namespace millpond {

/// A driver, opened at run time so that one build works with or without it. It stays loaded.
class SharedLibrary {
 public:
  SharedLibrary(std::initializer_list<const char*> names, std::string_view advice) {
    for (const char* name : names) handle_ = handle_ != nullptr ? handle_ : dlopen(name, RTLD_NOW);
    if (handle_ == nullptr) throw DeviceError(fmt::format("Could not load {}. {}", fmt::join(names, " or "), advice));
  }

  template <typename Function>
  Function* find(const char* name) const {
    void* address = dlsym(handle_, name);
    if (address == nullptr) throw DeviceError(fmt::format("The driver lacks {}. Install a newer one.", name));
    return reinterpret_cast<Function*>(address);
  }

 private:
  void* handle_ = nullptr;
};

}  // namespace millpond

#include <dlfcn.h>
#include <llvm/ExecutionEngine/Orc/Core.h>
#include <llvm/ExecutionEngine/Orc/ExecutorProcessControl.h>
#include <llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h>
#include <sleef.h>

#include "codegen/llvm_backend.h"
#include "support/check.h"

namespace millpond {
namespace {

namespace orc = llvm::orc;

#ifdef __APPLE__
constexpr std::string_view kSymbolPrefix = "_";
#else
constexpr std::string_view kSymbolPrefix;
#endif

void check(llvm::Error error) {
  if (error) throw DeviceError("Could not load a CPU kernel: " + llvm::toString(std::move(error)));
}

template <typename T>
T checked(llvm::Expected<T> result) {
  check(result.takeError());
  return std::move(*result);
}

float widen_half(_Float16 value) { return value; }
_Float16 narrow_to_half(float value) { return static_cast<_Float16>(value); }

/// Gives kernels the few functions that they call: SLEEF's, and those that LLVM assumes of the C library.
class Helpers : public orc::DefinitionGenerator {
 public:
  llvm::Error tryToGenerate(orc::LookupState& /*state*/, orc::LookupKind /*kind*/, orc::JITDylib& library,
                            orc::JITDylibLookupFlags /*flags*/, const orc::SymbolLookupSet& wanted) override {
    orc::SymbolMap found;
    for (const auto& [symbol, flags] : wanted) {
      if (void* address = find((*symbol).substr(kSymbolPrefix.size()).str())) {
        found[symbol] = {orc::ExecutorAddr::fromPtr(address), llvm::JITSymbolFlags::Exported};
      }
    }
    return library.define(orc::absoluteSymbols(std::move(found)));
  }

 private:
  static void* find(const std::string& name) {
    if (name == "__extendhfsf2") return reinterpret_cast<void*>(&widen_half);
    if (name == "__truncsfhf2") return reinterpret_cast<void*>(&narrow_to_half);
    // Naming one of SLEEF's functions keeps the library among those that dlsym searches.
    return name == "Sleef_exp_u10" ? reinterpret_cast<void*>(&Sleef_exp_u10) : dlsym(RTLD_DEFAULT, name.c_str());
  }
};

struct Linker {
  orc::ExecutionSession session{
      checked(orc::SelfExecutorProcessControl::Create(nullptr, std::make_unique<orc::InPlaceTaskDispatcher>()))};
  orc::ObjectLinkingLayer layer{session};
  orc::JITDylib& helpers = session.createBareJITDylib("helpers");
  std::mutex mutex;
  int64_t libraries = 0;

  Linker() { helpers.addGenerator(std::make_unique<Helpers>()); }
};

/// Never destroyed, since other threads may still run kernels while the process exits.
Linker& linker() {
  static Linker& instance = *new Linker;
  return instance;
}

}  // namespace

LinkedObject::LinkedObject(const std::string& object) {
  Linker& jit = linker();
  const std::scoped_lock lock(jit.mutex);
  orc::JITDylib& library = jit.session.createBareJITDylib(std::to_string(jit.libraries++));
  library.addToLinkOrder(jit.helpers);
  check(jit.layer.add(library, llvm::MemoryBuffer::getMemBufferCopy(object)));
  function_ = checked(jit.session.lookup({&library}, fmt::format("{}kernel", kSymbolPrefix)))
                  .getAddress()
                  .toPtr<CpuFunction*>();
  library_ = &library;
}

LinkedObject::~LinkedObject() {
  const std::scoped_lock lock(linker().mutex);
  llvm::consumeError(linker().session.removeJITDylib(*static_cast<orc::JITDylib*>(library_)));
}

}  // namespace millpond

#include "codegen/llvm_backend.h"

#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Pass.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/Transforms/Scalar.h>

#include "codegen/llvm_builder.h"
#include "support/check.h"

namespace millpond {

CpuTarget host_cpu() {
  llvm::InitializeNativeTarget();
  llvm::InitializeNativeTargetAsmPrinter();
  CpuTarget target{.triple = llvm::sys::getProcessTriple(), .cpu = "generic", .registers = 32, .has_fma = true};
  if (!llvm::Triple(target.triple).isX86()) return target;

  const llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
  const char* given = std::getenv("MILLPOND_CPU");
  const std::string most = given != nullptr && *given != 0 ? given : "avx512";
  if (most != "avx512" && most != "avx2" && most != "sse4") refuse("MILLPOND_CPU", "Expected avx512, avx2 or sse4, but got {:?}.", most);
  if (most == "avx512" && features.lookup("avx512bw") && features.lookup("avx512vl") && features.lookup("avx512dq")) {
    return {target.triple, "x86-64-v4", "", 16, 32, true, 1};
  }
  if (most != "sse4" && features.lookup("avx2") && features.lookup("fma") && features.lookup("bmi2")) return {target.triple, "x86-64-v3", "", 8, 16, true, 4};
  return {target.triple, features.lookup("sse4.2") ? "x86-64-v2" : "x86-64"};
}

struct CpuModule::State {
  CpuTarget target;
  llvm::LLVMContext context;
  llvm::Module module{"millpond", context};
};

CpuModule::CpuModule(const Kernel& kernel, const CpuTarget& target) : state_(std::make_unique<State>()) {
  state_->target = target;
  state_->module.setTargetTriple(target.triple);
  emit_function(state_->module, kernel, state_->target);
}

CpuModule::~CpuModule() = default;

std::string CpuModule::text() const {
  std::string text;
  llvm::raw_string_ostream(text) << state_->module;
  return text;
}

std::string CpuModule::generate(bool as_text) {
  const CpuTarget& target = state_->target;
  std::string problem;
  llvm::raw_string_ostream problems(problem);
  const llvm::Target* backend = llvm::TargetRegistry::lookupTarget(target.triple, problem);
  if (backend == nullptr || llvm::verifyModule(state_->module, &problems)) throw InternalError("Internal error in millpond: " + problem);
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  const std::unique_ptr<llvm::TargetMachine> machine(
      backend->createTargetMachine(target.triple, target.cpu, target.features, options, llvm::Reloc::PIC_, llvm::CodeModel::Small, llvm::CodeGenOptLevel::Less));
  state_->module.setDataLayout(machine->createDataLayout());

  // Kernels arrive vectorized, unrolled and simplified, so all that is left is to share and hoist address arithmetic.
  llvm::legacy::PassManager passes;
  passes.add(llvm::createTargetTransformInfoWrapperPass(machine->getTargetIRAnalysis()));
  passes.add(llvm::createEarlyCSEPass());
  passes.add(llvm::createLICMPass());
  passes.add(llvm::createEarlyCSEPass());
  passes.add(llvm::createDeadCodeEliminationPass());
  llvm::SmallString<0> bytes;
  llvm::raw_svector_ostream stream(bytes);
  MILLPOND_CHECK(!machine->addPassesToEmitFile(passes, stream, nullptr, as_text ? llvm::CodeGenFileType::AssemblyFile : llvm::CodeGenFileType::ObjectFile));
  passes.run(state_->module);
  return std::string(bytes);
}

}  // namespace millpond

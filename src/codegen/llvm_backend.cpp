#include "codegen/llvm_backend.h"

#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/Bitcode/BitcodeReader.h>
#include <llvm/Bitcode/BitcodeWriter.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Pass.h>
#include <llvm/Support/CommandLine.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/Transforms/Scalar.h>
#include <llvm/Transforms/Utils.h>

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
  if (most != "avx512" && most != "avx2" && most != "sse4")
    refuse("MILLPOND_CPU", "Expected avx512, avx2 or sse4, but got {:?}.", most);
  if (most == "avx512" && features.lookup("avx512bw") && features.lookup("avx512vl") && features.lookup("avx512dq")) {
    return {target.triple, "x86-64-v4", "", 16, 32, 1, true};
  }
  if (most != "sse4" && features.lookup("avx2") && features.lookup("fma") && features.lookup("bmi2"))
    return {target.triple, "x86-64-v3", "", 8, 16, 4, true};
  return {target.triple, features.lookup("sse4.2") ? "x86-64-v2" : "x86-64"};
}

namespace {

std::string generate(const std::string& bitcode, const CpuTarget& target, llvm::CodeGenFileType form) {
  // On kernels, these passes take a quarter of the time and gain nothing.
  static const char* const skipped[] = {"millpond",     "-enable-misched=false", "-disable-cgp",
                                        "-disable-lsr", "-disable-machine-sink", "-disable-machine-cse"};
  static const bool is_configured = llvm::cl::ParseCommandLineOptions(std::size(skipped), skipped, "", &llvm::errs());
  MILLPOND_CHECK(is_configured);
  llvm::LLVMContext context;
  const std::unique_ptr<llvm::Module> module = llvm::cantFail(llvm::parseBitcodeFile({bitcode, "kernel"}, context));
  std::string problem;
  llvm::raw_string_ostream problems(problem);
  const llvm::Target* backend = llvm::TargetRegistry::lookupTarget(target.triple, problem);
  if (backend == nullptr || llvm::verifyModule(*module, &problems))
    throw InternalError("Internal error in millpond: " + problem);
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  const std::unique_ptr<llvm::TargetMachine> machine(
      backend->createTargetMachine(target.triple, target.cpu, target.features, options, llvm::Reloc::PIC_,
                                   llvm::CodeModel::Small, llvm::CodeGenOptLevel::Less));
  module->setDataLayout(machine->createDataLayout());

  // Kernels arrive vectorized, unrolled and simplified, so all that is left is to share and hoist address arithmetic.
  llvm::legacy::PassManager passes;
  passes.add(llvm::createTargetTransformInfoWrapperPass(machine->getTargetIRAnalysis()));
  passes.add(llvm::createPromoteMemoryToRegisterPass());
  passes.add(llvm::createEarlyCSEPass());
  passes.add(llvm::createLICMPass());
  passes.add(llvm::createEarlyCSEPass());
  passes.add(llvm::createDeadCodeEliminationPass());
  llvm::SmallString<0> bytes;
  llvm::raw_svector_ostream stream(bytes);
  MILLPOND_CHECK(!machine->addPassesToEmitFile(passes, stream, nullptr, form));
  passes.run(*module);
  return std::string(bytes);
}

}  // namespace

std::string to_bitcode(const Kernel& kernel, const CpuTarget& target, const std::unordered_set<Expr>& assumed_numbers) {
  llvm::LLVMContext context;
  llvm::Module module("millpond", context);
  module.setTargetTriple(target.triple);
  emit_function(module, kernel, target, assumed_numbers);
  std::string bitcode;
  llvm::raw_string_ostream stream(bitcode);
  llvm::WriteBitcodeToFile(module, stream);
  return bitcode;
}

std::string to_object(const std::string& bitcode, const CpuTarget& target) {
  return generate(bitcode, target, llvm::CodeGenFileType::ObjectFile);
}
std::string to_assembly(const std::string& bitcode, const CpuTarget& target) {
  return generate(bitcode, target, llvm::CodeGenFileType::AssemblyFile);
}

}  // namespace millpond

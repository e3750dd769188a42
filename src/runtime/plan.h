// A compiled graph, which serves every call that passes its guards, and its launches for one such call.
#pragma once

#include "expr/formula.h"
#include "graph/signature.h"
#include "millpond/millpond.h"
#include "ops/lower.h"
#include "runtime/device.h"

namespace millpond {

class Launches {
 public:
  /// What the caller must allocate: the outputs, then temporaries.
  std::vector<TensorLayout> allocations;
  /// The estimated operations on a CPU.
  double cost = 0;
  /// Of the buffers that its kernels read and write.
  int64_t bytes = 0;

  /// `slots` holds the input tensors, each at its lowest address, and then the allocations. False means that a
  /// bet on the indices is lost, and that the call needs launches that risk less.
  [[nodiscard]] bool run(void* const* slots, void* stream) const;

 private:
  friend class Plan;
  struct Step {
    std::shared_ptr<Executable> executable;
    std::vector<int> slots;
    Grid grid;
  };
  struct Check {
    int slot;
    std::string op;
    int64_t limit;
  };

  const Device* device_ = nullptr;
  std::vector<Step> steps_;
  std::vector<Check> checks_;
  std::vector<int> bet_slots_;
};

class Plan {
 public:
  /// A plan that cannot keep the bits of the options' grouping is left empty, and `regroups`.
  Plan(const Graph& graph, const Signature& example, const Device& device, const LoweringOptions& options);

  bool serves(const Device& device, const Signature& signature) const;
  Launches launches_for(const Signature& signature) const;
  std::vector<int64_t> grouping_for(const Signature& signature) const { return grouping_(signature); }
  bool is_symbolic() const { return is_symbolic_; }
  Bets bets() const { return bets_; }
  bool regroups() const { return regroups_; }

 private:
  size_t signature_size_;
  Formula guards_;
  Formula grouping_;
  /// The launches, with every number left to `numbers_`, in the order of `launches_for`.
  Launches pattern_;
  Formula numbers_;
  Bets bets_ = Bets::None;
  bool is_symbolic_ = false;
  bool regroups_ = false;
};

}  // namespace millpond

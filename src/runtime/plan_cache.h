#pragma once

#include <deque>
#include <mutex>
#include <unordered_map>

#include "runtime/plan.h"

namespace millpond {

/// The plans of one graph, and the launches of its recent calls. Any thread may use it.
class PlanCache {
 public:
  /// Many graphs meet only one shape, which `fixes_first_call` bets on.
  PlanCache(Graph graph, bool fixes_first_call) : graph_(std::move(graph)), fixes_first_call_(fixes_first_call) {}

  const Graph& graph() const { return graph_; }
  /// Quick, and null if the call needs `prepare`.
  std::shared_ptr<const Launches> find(const Device& device, const Signature& signature);
  /// May compile.
  std::shared_ptr<const Launches> prepare(const Device& device, const Signature& signature);
  /// From now on, these sizes get launches that risk less.
  void lose_bet(const Device& device, const Signature& signature);

 private:
  struct Entry {
    const Device* device;
    std::shared_ptr<const Launches> launches;
    /// Calls to go until these sizes get kernels of their own, or negative for never.
    int64_t calls_left;
    Bets bets;
  };

  std::shared_ptr<const Plan> plan_for(const Device& device, const Signature& signature, Bets bets);

  Graph graph_;
  bool fixes_first_call_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<const Plan>> plans_;
  std::unordered_map<Signature, Entry, IntegersHash> entries_;
  int specialized_ = 0;
};

}  // namespace millpond

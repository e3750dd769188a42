#include "runtime/plan_cache.h"

namespace millpond {
namespace {

constexpr size_t kMaxPlans = 64;
constexpr size_t kMaxEntries = 256;
constexpr int kMaxSpecialized = 32;

/// Sizes that come back are worth kernels of their own. Large ones get them at once, so that a training loop does not
/// stall again after it seems to have settled. Others wait until their calls have cost about as much as compiling.
int64_t calls_before_specializing(const Launches& launches) {
  constexpr double compiling = 2e8;
  return launches.bytes >= 1 << 20 ? 0
                                   : static_cast<int64_t>(std::clamp(compiling / (launches.cost + 1), 20.0, 1000.0));
}

}  // namespace

std::shared_ptr<const Launches> PlanCache::find(const Device& device, const Signature& signature) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(signature);
  if (found == entries_.end() || found->second.device != &device || found->second.calls_left == 0) return nullptr;
  --found->second.calls_left;
  return found->second.launches;
}

std::shared_ptr<const Plan> PlanCache::plan_for(const Device& device, const Signature& signature, Bets bets) {
  std::unique_lock lock(mutex_);
  const auto found = std::ranges::find_if(
      plans_, [&](const auto& plan) { return plan->serves(device, signature) && plan->bets() <= bets; });
  if (found != plans_.end()) return *found;
  const LoweringOptions options{.fix_sizes = bets < Bets::SeparateCells || (fixes_first_call_ && plans_.empty()),
                                .bets = bets};
  lock.unlock();
  auto plan = std::make_shared<const Plan>(graph_, signature, device, options);
  lock.lock();
  if (plans_.size() == kMaxPlans) plans_.pop_front();
  return plans_.emplace_back(std::move(plan));
}

std::shared_ptr<const Launches> PlanCache::prepare(const Device& device, const Signature& signature) {
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(signature);
  const bool is_known = found != entries_.end() && found->second.device == &device;
  const bool is_due = is_known && found->second.calls_left == 0;
  const Bets bets = is_known ? found->second.bets : Bets::SeparateCells;
  lock.unlock();
  std::shared_ptr<const Plan> plan = plan_for(device, signature, bets);
  lock.lock();
  const bool may_specialize = plan->is_symbolic() && !plan->regroups() && specialized_ < kMaxSpecialized;
  specialized_ += is_due ? 1 : 0;
  lock.unlock();
  if (is_due) {
    // A result must not change from one call to the next.
    const LoweringOptions options{.fix_sizes = true, .bets = bets, .grouping = plan->grouping_for(signature)};
    auto fixed = std::make_shared<const Plan>(graph_, signature, device, options);
    if (!fixed->regroups()) plan = std::move(fixed);
  }
  auto launches = std::make_shared<const Launches>(plan->launches_for(signature));
  lock.lock();
  if (entries_.size() == kMaxEntries) entries_.clear();
  entries_[signature] = {&device, launches, may_specialize && !is_due ? calls_before_specializing(*launches) : -1,
                         bets};
  return launches;
}

void PlanCache::lose_bet(const Device& device, const Signature& signature) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[signature];
  entry = {.device = &device,
           .calls_left = -1,
           .bets = entry.bets == Bets::SeparateCells ? Bets::OverlappingCells : Bets::None};
}

}  // namespace millpond

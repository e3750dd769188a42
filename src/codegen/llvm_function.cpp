// Walks a kernel's statements.
#include <llvm/IR/MDBuilder.h>

#include "codegen/llvm_builder.h"
#include "expr/value.h"
#include "kernel/passes.h"
#include "support/check.h"

namespace millpond {
namespace {

using V = LlvmBuilder::V;
using Values = LlvmBuilder::Values;
using Kind = Statement::Kind;

class FunctionEmitter {
 public:
  FunctionEmitter(llvm::Module& module, const Kernel& kernel, const CpuTarget& target,
                  const std::unordered_set<Expr>& assumed_numbers)
      : module_(module), kernel_(kernel), assumed_numbers_(assumed_numbers), b_(module, kernel, target) {}

  void run() {
    llvm::Type* pointer = b_.getPtrTy();
    llvm::Type* number = b_.getInt64Ty();
    auto* type = llvm::FunctionType::get(b_.getInt8Ty(), {pointer, pointer, pointer, number, number}, false);
    auto* function = llvm::Function::Create(type, llvm::Function::ExternalLinkage, "kernel", module_);
    function->setDoesNotThrow();
    function->addFnAttr("min-legal-vector-width", std::to_string(32 * kernel_.lanes));
    function->addFnAttr("prefer-vector-width", std::to_string(32 * kernel_.lanes));
    // LLVM would spill vectors to slots that straddle lines. One that straddles a page can triple a kernel's time.
    function->addFnAttr(llvm::Attribute::getWithStackAlignment(module_.getContext(), llvm::Align(kLineBytes)));
    b_.SetInsertPoint(llvm::BasicBlock::Create(module_.getContext(), "", function));
    V all_lanes = b_.mask_of(b_.getTrue());
    all_numbers_ = b_.CreateAlloca(all_lanes->getType());
    b_.CreateStore(all_lanes, all_numbers_);
    for (int i = 0; i < count(kernel_.scalars); ++i) {
      values_[kernel_.scalars[i]] = b_.CreateLoad(number, b_.CreateConstGEP1_64(number, function->getArg(1), i));
    }
    int buffers = 0;
    for (const Memory& memory : kernel_.memories) {
      memories_.push_back(memory.is_scratch()
                              ? b_.CreatePtrAdd(function->getArg(2), get(memory.scratch_offset))
                              : b_.CreateLoad(pointer, b_.CreateConstGEP1_64(pointer, function->getArg(0), buffers++)));
    }
    V is_aligned = streams_are_aligned();
    b_.loop(function->getArg(3), b_.CreateSelect(is_aligned, function->getArg(4), b_.getInt64(0)), b_.getInt64(1), {},
            [&](V group, const Values&) {
              values_[group_index()] = group;
              emit(kernel_.body);
              return Values{};
            });
    for (const auto& [source, queue] : queues_) b_.finish(queue);
    // Streamed stores are not ordered with the ones by which a thread says that it is done.
    if (is_aligned != b_.getTrue()) b_.CreateFence(llvm::AtomicOrdering::SequentiallyConsistent);
    V all_numbers = b_.CreateAndReduce(b_.condition_of(b_.CreateLoad(all_lanes->getType(), all_numbers_)));
    b_.CreateRet(b_.CreateZExt(b_.CreateAnd(all_numbers, is_aligned), b_.getInt8Ty()));
  }

 private:
  V streams_are_aligned() {
    V bits = b_.getInt64(0);
    for (int i = 0; i < count(memories_); ++i) {
      if (kernel_.memories[i].streamed) bits = b_.CreateOr(bits, b_.CreatePtrToInt(memories_[i], b_.getInt64Ty()));
    }
    return b_.CreateIsNull(b_.CreateAnd(bits, kLineBytes - 1));
  }

  V get(Expr e) {
    if (is_constant(e)) return b_.constant_of(e);
    if (e->op == Op::Var && e->kind() == VarKind::Lane) return b_.lane_numbers();
    if (e->op == Op::Var && e->kind() == VarKind::Thread) return b_.getInt64(0);
    return values_.at(e);
  }

  V sum_without_offset(Expr e) {
    V total = nullptr;
    for (const auto& [factor, scale] : ordered_terms(e)) {
      V term = get(factor);
      if (scale != 1) term = b_.CreateMul(term, llvm::ConstantInt::getSigned(term->getType(), scale));
      if (total != nullptr && LlvmBuilder::is_vector(total) != LlvmBuilder::is_vector(term)) {
        for (V* operand : {&total, &term}) *operand = b_.splat(*operand, Type::Index);
      }
      total = total == nullptr ? term : b_.CreateAdd(total, term);
    }
    return total;
  }

  LlvmBuilder::Access access(int memory, Expr address, Expr predicate, bool adjacent_lanes) {
    LlvmBuilder::Access found{kernel_.memories[memory].dtype, memories_[memory], get(address), adjacent_lanes};
    if (address->op == Op::Sum && !LlvmBuilder::is_vector(found.address)) {
      // Neighbouring accesses then share a pointer, and differ by a displacement.
      found.memory = b_.CreatePtrAdd(found.memory, b_.CreateMul(bases_.at(address), b_.getInt64(size_of(found.dtype))));
      found.address = b_.getInt64(address->value);
      if (!adjacent_lanes && uses(predicate, kUsesLane)) found = {found.dtype, memories_[memory], get(address), false};
    }
    found.streamed = adjacent_lanes && kernel_.memories[memory].streamed;
    for (const Expr part : conjuncts_of(predicate)) {
      V condition = get(part);
      V& all = LlvmBuilder::is_vector(condition) ? found.mask : found.uniform;
      all = all == nullptr ? condition : b_.CreateAnd(all, condition);
    }
    return found;
  }

  /// One comparison watches two values.
  void watch(V value) {
    V other = std::exchange(unwatched_, nullptr);
    if (other != nullptr && (value == nullptr || value->getType() != other->getType())) note_numbers(other, other);
    if (other != nullptr && value != nullptr && value->getType() == other->getType()) return note_numbers(other, value);
    unwatched_ = value;
  }

  void note_numbers(V a, V b) {
    V ordered = b_.mask_of(b_.CreateFCmpORD(a, b));
    b_.CreateStore(b_.CreateAnd(b_.CreateLoad(ordered->getType(), all_numbers_), ordered), all_numbers_);
  }

  V compute_for_numbers(Expr e) {
    if (e->op == Op::NotEqual) return b_.getFalse();
    V a = get(e->args[0]);
    V b = get(e->args[1]);
    if (LlvmBuilder::is_vector(a) != LlvmBuilder::is_vector(b)) {
      for (V* operand : {&a, &b}) *operand = b_.splat(*operand, e->type);
    }
    return b_.CreateSelect(e->op == Op::Greatest ? b_.CreateFCmpOGT(b, a) : b_.CreateFCmpOLT(b, a), b, a);
  }

  V compute(Expr e) {
    if (!assumed_numbers_.empty() && tests_for_nan(e)) return compute_for_numbers(e);
    if (e->op == Op::Or && get(e->args[1]) == b_.getFalse()) return get(e->args[0]);
    switch (e->op) {
      case Op::Sum: {
        V base = bases_[e] = sum_without_offset(e);
        return e->value == 0 ? base : b_.CreateAdd(base, llvm::ConstantInt::getSigned(base->getType(), e->value));
      }
      case Op::NonNegative: {
        const bool is_sum = e->args[0]->op == Op::Sum;
        if (is_sum && e->args[0]->args.size() == 1 && e->args[0]->ints[0] == -1) {
          V bounded = get(e->args[0]->args[0]);
          return b_.CreateICmpSLE(bounded, llvm::ConstantInt::getSigned(bounded->getType(), e->args[0]->value));
        }
        V base = is_sum ? bases_.at(e->args[0]) : get(e->args[0]);
        return b_.CreateICmpSGE(base, llvm::ConstantInt::getSigned(base->getType(), is_sum ? -e->args[0]->value : 0));
      }
      case Op::FloorDiv:
        if (!is_prepared_division(kernel_, e))
          return b_.floor_divide(e, get(e->args[0]), get(e->args[1]), nullptr, nullptr);
        return b_.floor_divide(e, get(e->args[0]), get(e->args[1]), get(division_multiplier(e->args[1])),
                               get(division_shift(e->args[1])));
      case Op::Load: {
        const LoadParts parts = parts_of(e);
        const LlvmBuilder::Access place = access(parts.memory, parts.address, parts.predicate, parts.adjacent_lanes);
        return parts.width == 2 ? b_.load_pair(place, parts.fill) : b_.load(place, parts.fill);
      }
      case Op::Element: return b_.element_of(get(e->args[0]), kernel_.memories[e->args[0]->value].dtype, e->value);
      case Op::FoldResult: return fold_results_.at(e->args[0])[e->value];
      default: {
        Values args(e->args.size());
        std::ranges::transform(e->args, args.begin(), [&](Expr arg) { return get(arg); });
        return b_.compute(e, std::move(args));
      }
    }
  }

  void emit_loop(const Statement& s) {
    std::vector<Carry> carries;
    Values initial;
    for (const Expr fold : s.folds) {
      for (const Carry& carry : carries_of(fold)) {
        carries.push_back(carry);
        initial.push_back(uses(fold, kUsesLane) ? b_.splat(get(carry.initial), carry.initial->type)
                                                : get(carry.initial));
      }
    }
    const Values last =
        b_.loop(get(s.values[0]), get(s.values[1]), get(s.values[2]), initial, [&](V counter, Values carried) {
          values_[s.variable] = counter;
          for (int i = 0; i < count(carries); ++i) values_[carries[i].variable] = carried[i];
          emit(s.body);
          for (int i = 0; i < count(carries); ++i) {
            V next = get(carries[i].next);
            carried[i] = LlvmBuilder::is_vector(carried[i]) ? b_.splat(next, carries[i].next->type) : next;
          }
          return carried;
        });
    auto result = last.begin();
    for (const Expr fold : s.folds) {
      const auto first = std::exchange(result, result + count(carries_of(fold)));
      fold_results_[fold] = {first, result};
    }
  }

  void emit_store(const Statement& s) {
    LlvmBuilder::Access place = access(s.memory, s.address, s.predicate, s.adjacent_lanes);
    if (s.kind == Kind::Store) {
      Exprs values = s.values;
      for (Expr& e : values) e = e->op == Op::Round && e->exact_in == place.dtype ? e->args[0] : e;
      const bool is_exact = std::ranges::all_of(values, [&](Expr e) { return is_exact_in(place.dtype, e); });
      if (values.size() == 2) return b_.store_pair(place, get(values[0]), get(values[1]), is_exact);
      return b_.store(place, get(values[0]), is_exact);
    }
    const Expr value = s.values[0];
    b_.if_then(std::exchange(place.uniform, nullptr), [&] {
      V result = get(value);
      if (s.adds) {
        V old = b_.load(place, integer(value->type, 0));
        result = is_float(value->type) ? b_.CreateFAdd(old, result) : b_.CreateAdd(old, result);
      }
      b_.store(place, result, false);
    });
  }

  const LlvmBuilder::Queue& queue_of(const Statement& s) {
    if (!queues_.contains(s.source)) queues_[s.source] = b_.new_queue(kernel_.memories[s.memory].streamed);
    return queues_[s.source];
  }

  void emit(const Block& block) {
    for (const Statement& s : block) {
      if (s.kind == Kind::For || s.kind == Kind::If) watch(nullptr);
      switch (s.kind) {
        case Kind::Let:
          values_[s.values[0]] = compute(s.values[0]);
          if (assumed_numbers_.contains(s.values[0])) watch(get(s.values[0]));
          break;
        case Kind::Bind: values_[s.variable] = get(s.values[0]); break;
        case Kind::Store:
        case Kind::Update: emit_store(s); break;
        case Kind::Queue:
          b_.enqueue(queue_of(s), access(s.memory, s.address, boolean(true), true),
                     access(s.source, s.values[0], boolean(true), true), get(s.values[1]));
          break;
        case Kind::Drain: b_.drain(queue_of(s), s.values[0]->value); break;
        case Kind::Prefetch: b_.prefetch(access(s.memory, s.address, boolean(true), true)); break;
        case Kind::For: emit_loop(s); break;
        case Kind::If: b_.if_then(is_true(s.predicate) ? nullptr : get(s.predicate), [&] { emit(s.body); }); break;
        default: MILLPOND_UNREACHABLE();
      }
    }
    watch(nullptr);
  }

  llvm::Module& module_;
  const Kernel& kernel_;
  const std::unordered_set<Expr>& assumed_numbers_;
  LlvmBuilder b_;
  V all_numbers_ = nullptr;
  V unwatched_ = nullptr;
  Values memories_;
  std::map<int, LlvmBuilder::Queue> queues_;
  std::unordered_map<Expr, V> values_;
  std::unordered_map<Expr, V> bases_;
  std::unordered_map<Expr, Values> fold_results_;
};

}  // namespace

llvm::BasicBlock* LlvmBuilder::new_block() {
  return llvm::BasicBlock::Create(getContext(), "", GetInsertBlock()->getParent());
}

void LlvmBuilder::if_then(V condition, const std::function<void()>& body, bool is_rare) {
  if (condition == nullptr) return body();
  llvm::BasicBlock* inside = new_block();
  llvm::BasicBlock* after = new_block();
  CreateCondBr(condition, inside, after,
               is_rare ? llvm::MDBuilder(getContext()).createUnlikelyBranchWeights() : nullptr);
  SetInsertPoint(inside);
  body();
  CreateBr(after);
  SetInsertPoint(after);
}

Values LlvmBuilder::loop(V begin, V end, V step, const Values& initial,
                         const std::function<Values(V, const Values&)>& body) {
  llvm::BasicBlock* before = GetInsertBlock();
  llvm::BasicBlock* inside = new_block();
  llvm::BasicBlock* after = new_block();
  const auto merged = [&](V first) {
    llvm::PHINode* phi = CreatePHI(first->getType(), 2);
    phi->addIncoming(first, before);
    return phi;
  };
  CreateCondBr(CreateICmpSLT(begin, end), inside, after);
  SetInsertPoint(inside);
  llvm::PHINode* counter = merged(begin);
  Values carried(initial.size());
  std::ranges::transform(initial, carried.begin(), merged);
  Values next = body(counter, carried);
  V following = CreateNSWAdd(counter, step);
  llvm::BasicBlock* latch = GetInsertBlock();
  counter->addIncoming(following, latch);
  CreateCondBr(CreateICmpSLT(following, end), inside, after);
  SetInsertPoint(after);
  for (int i = 0; i < count(next); ++i) {
    llvm::cast<llvm::PHINode>(carried[i])->addIncoming(next[i], latch);
    llvm::PHINode* last = merged(initial[i]);
    last->addIncoming(std::exchange(next[i], last), latch);
  }
  return next;
}

void emit_function(llvm::Module& module, const Kernel& kernel, const CpuTarget& target,
                   const std::unordered_set<Expr>& assumed_numbers) {
  FunctionEmitter(module, kernel, target, assumed_numbers).run();
}

}  // namespace millpond

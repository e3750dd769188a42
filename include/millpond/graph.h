#pragma once

#include <concepts>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "millpond/dtype.h"

namespace millpond {

/// A tensor or an integer in a graph.
struct Value {
  int node = 0;
  int result = 0;

  /// Another result of the same op, such as a max pool's indices.
  Value operator[](int other) const { return {node, other}; }
};

/// What an op is given: nothing, a number, a word, a dtype, a value of the graph, or a list of these.
struct Argument {
  using List = std::vector<Argument>;
  std::variant<std::monostate, bool, int64_t, double, std::string, DType, Value, List> held;

  // NOLINTBEGIN(google-explicit-constructor): calls read as {{"kernel_size", {3, 3}}, {"self", x}}.
  Argument() = default;
  Argument(bool value) : held(value) {}
  template <std::integral Integer>
  Argument(Integer value) : held(static_cast<int64_t>(value)) {}
  Argument(double value) : held(value) {}
  Argument(const char* value) : held(std::string(value)) {}
  Argument(std::string value) : held(std::move(value)) {}
  Argument(DType value) : held(value) {}
  Argument(Value value) : held(value) {}
  Argument(List value) : held(std::move(value)) {}
  Argument(std::initializer_list<Argument> value) : held(List(value)) {}
  // NOLINTEND(google-explicit-constructor)
};

/// Arguments by name. The names are those of PyTorch's schemas.
using Arguments = std::map<std::string, Argument, std::less<>>;

/// How kernels treat one size: compiled in, or read at each call. Sizes that share a name >= 0 share a symbol for
/// as long as calls give them equal values.
enum SizeName : int8_t { kFixed = -1, kSymbolic = -2 };

/// Work to compile. It holds no dtypes, sizes or strides: those come with each call.
class Graph {
 public:
  struct Input {
    bool is_tensor = true;
    /// One for each axis. The last one also stands for any axes after it.
    std::vector<int> size_names;
  };
  struct Call {
    std::string op;
    Arguments arguments;
  };
  struct Output {
    Value value;
    /// Axes from outermost to innermost in memory. By default, what PyTorch would choose.
    std::optional<std::vector<int>> order;
    std::optional<DType> dtype;
  };
  using Node = std::variant<Input, Call>;

  static constexpr int kMaxNodes = 4096;

  Value tensor(std::vector<int> size_names = {kSymbolic});
  Value integer(int size_name = kSymbolic);
  Value call(std::string op, Arguments arguments);
  void output(Value value, std::optional<std::vector<int>> order = {}, std::optional<DType> dtype = {});

  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Output>& outputs() const { return outputs_; }
  std::string to_string() const;

 private:
  Value add(Node node);
  void check_known(const Argument& argument) const;

  std::vector<Node> nodes_;
  std::vector<Output> outputs_;
};

}  // namespace millpond

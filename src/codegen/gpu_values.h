// The text of single values in the C-like GPU languages.
#pragma once

#include "kernel/kernel.h"

namespace millpond::gpu {

std::string_view type_name(Type type);
std::string_view storage_name(DType dtype);
/// The type that moves this many bytes at once.
std::string_view words_name(int bytes);

/// A constant, or the variable that holds the value.
std::string name_of(Expr e);
std::string sum_without_offset(Expr sum);
/// How to compute any value but a load from its operands.
std::string formula_of(const Kernel& kernel, Expr e);

std::string decode(DType dtype, const std::string& stored);
/// Adjacent elements as they lie in memory: one element of the storage type, or several in words.
std::string encode(const Kernel& kernel, DType dtype, const Exprs& values);

}  // namespace millpond::gpu

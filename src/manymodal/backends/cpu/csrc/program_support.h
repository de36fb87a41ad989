// What the files of a program's operations share. The instruction sets' code must not include it.
#pragma once
#include <stdexcept>

#include "program.h"
#include "team.h"

namespace manymodal {

inline int ceil_div(int n, int d) { return (n + d - 1) / d; }
inline size_t padded(int width) { return (size_t)ceil_div(width, kSide) * kSide; }

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

}  // namespace manymodal

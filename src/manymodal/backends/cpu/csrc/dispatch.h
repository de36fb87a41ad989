// Which instruction sets this processor can run.
#pragma once
#include <string>
#include <vector>

#include "ops.h"

namespace manymodal {

std::vector<std::string> instruction_set_names();  // fastest first
const InstructionSet& instruction_set(const std::string& name);

}  // namespace manymodal

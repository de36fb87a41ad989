// Compiled once for each instruction set, which the ISA macro names.
#include "attention.h"
#include "delta_net.h"
#include "elementwise.h"
#include "linear.h"
#include "lookup.h"
#include "sample.h"
#include "to_int16.h"

#define JOIN(a, b) a##b
#define TABLE(name) JOIN(isa_, name)

namespace manymodal {
namespace {
template <class Stored>
constexpr Tasks kTasks = {kTileRows, kLanes == 16, pack_tile<Stored>, multiply_panel<Stored>, prefetch_panel<Stored>,
                          project_down<Stored>, look_up<Stored>, add_normed_row, gate_row, run_delta_head,
                          store_token<Stored>, attend_tile<Stored>};
}

const InstructionSet TABLE(ISA) = {kTasks<float>, kTasks<Bf16>, kInt16IsFaster ? &kToInt16 : nullptr, kHasVnni, sample_row};
}  // namespace manymodal

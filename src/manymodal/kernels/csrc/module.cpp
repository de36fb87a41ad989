// Python bindings. Tensors arrive as addresses; native.py checks their shapes and keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "program.h"

namespace nb = nanobind;
using namespace manymodal;

using RowsSpec = std::tuple<uintptr_t, size_t>;
using NormSpec = std::tuple<uintptr_t, uintptr_t, float>;
using DrawSpec = std::tuple<float, int, float, float, double>;

static Rows rows_of(const RowsSpec& spec) { return {(float*)std::get<0>(spec), std::get<1>(spec)}; }

static Norm norm_of(const NormSpec& spec) {
  return {(const float*)std::get<0>(spec), (const float*)std::get<1>(spec), std::get<2>(spec)};
}

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // an engine's thread may still hold its programs at exit
  m.def("instruction_sets", instruction_set_names);

  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("swiglu", Activation::swiglu)
      .value("gelu_tanh", Activation::gelu_tanh);

  nb::class_<Program>(m, "Program")
      .def("__init__",
           [](Program* self, const std::string& isa, bool bfloat16) {
             new (self) Program(bfloat16 ? instruction_set(isa).bfloat16 : instruction_set(isa).float32);
           })
      .def("add_linear",
           [](Program& self, RowsSpec source, RowsSpec target, uintptr_t weight, uintptr_t bias, int inputs,
              int panels, NormSpec norm, Activation activation, bool accumulate) {
             self.add(Linear{rows_of(source), rows_of(target), (const void*)weight, (const float*)bias, inputs, panels,
                             norm_of(norm), activation, accumulate});
           })
      .def("add_attention",
           [](Program& self, RowsSpec qkv, RowsSpec target, uintptr_t keys, uintptr_t values, int blocks, int heads,
              int kv_heads, int head_dim, float scale, bool causal, NormSpec query_norm, NormSpec key_norm) {
             self.add(Attention{rows_of(qkv), rows_of(target), (void*)keys, (void*)values, blocks, heads, kv_heads,
                                head_dim, scale, causal, norm_of(query_norm), norm_of(key_norm)});
           })
      .def("run", [](Program& self, int rows, const std::vector<SegmentSpec>& segments, uintptr_t cos, uintptr_t sin,
                     int pairs, int threads) {
        const nb::gil_scoped_release released;
        self.run(rows, segments, {(const float*)cos, (const float*)sin, pairs}, threads);
      });

  m.def("sample", [](const std::string& isa, RowsSpec logits, int vocabulary, const std::vector<DrawSpec>& specs,
                     int threads) {
    std::vector<Draw> draws;
    for (const auto& [temperature, top_k, top_p, min_p, uniform] : specs)
      draws.push_back({temperature, top_k, top_p, min_p, uniform});
    const nb::gil_scoped_release released;
    return sample(instruction_set(isa), rows_of(logits), vocabulary, draws, threads);
  });
}

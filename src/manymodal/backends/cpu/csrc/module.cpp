// Python bindings. Tensors arrive as addresses; the Python beside this folder checks their shapes and keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "program.h"
#include "team.h"

namespace nb = nanobind;
using namespace manymodal;

using RowsSpec = std::tuple<uintptr_t, size_t>;
using NormSpec = std::tuple<uintptr_t, uintptr_t, float>;
using BlocksSpec = std::tuple<int, int, int, size_t, FloatType, bool, bool, bool, uintptr_t, uintptr_t>;
// Weight, bias, inputs, outputs, panels, groups, bytes a group, format, activation, blocks.
using MatrixSpec = std::tuple<uintptr_t, uintptr_t, int, int, int, int, size_t, Format, Activation, std::optional<BlocksSpec>>;
using RoutingSpec = std::tuple<int, int, int, int, int, bool, bool, bool, float, uintptr_t>;
using RotationSpec = std::tuple<uintptr_t, uintptr_t, int, uintptr_t>;
using TableSpec = std::tuple<uintptr_t, int>;
// Sequences, query starts, lengths, states, block tables, rows seen ahead.
using SequencesSpec = std::tuple<int, uintptr_t, uintptr_t, uintptr_t, std::vector<TableSpec>, uintptr_t>;
using LowRankSpec = std::tuple<uintptr_t, int, int, int, int>;
using DrawSpec = std::tuple<float, int, float, float, double>;

static Rows rows_of(const RowsSpec& spec) { return {(float*)std::get<0>(spec), std::get<1>(spec)}; }

static Norm norm_of(const NormSpec& spec) {
  return {(const float*)std::get<0>(spec), (const float*)std::get<1>(spec), std::get<2>(spec)};
}

static Blocks blocks_of(const BlocksSpec& spec) {
  const auto& [bits, group_size, zero, scale_bytes, type, has_offsets, has_zeros, has_two_levels, levels, order] = spec;
  return {bits, group_size, zero, scale_bytes, type, has_offsets, has_zeros, has_two_levels, (const uint8_t*)levels, (const int*)order};
}

static Linear linear_of(const MatrixSpec& matrix) {
  const auto& [weight, bias, inputs, outputs, panels, groups, group_bytes, format, activation, blocks] = matrix;
  return {{},     {},          (const void*)weight, (const float*)bias, inputs,     outputs, panels,
          groups, group_bytes, format,              {},                 activation, false,   nullptr,
          blocks ? blocks_of(*blocks) : Blocks{}};
}

static Routing routing_of(const RoutingSpec& spec) {
  const auto& [experts, chosen, shared, groups, chosen_groups, sigmoid, normalise, gated_shared, scale, bias] = spec;
  return {experts, chosen, shared, groups, chosen_groups, sigmoid, normalise, gated_shared, scale, (const float*)bias};
}

static Step step_of(const SequencesSpec& spec) {
  const auto& [sequences, query_starts, lengths, states, tables, seen_ahead] = spec;
  Step step{sequences, (const int*)query_starts, (const int*)lengths, (const int*)states, {}, (const int*)seen_ahead, nullptr, nullptr};
  for (const auto& [blocks, stride] : tables) step.tables.push_back({(const int*)blocks, stride});
  return step;
}

static const Tasks& tasks_of(const std::string& isa, bool bfloat16) {
  return bfloat16 ? instruction_set(isa).bfloat16 : instruction_set(isa).float32;
}

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // an engine's thread may still hold its programs at exit
  m.def("instruction_sets", instruction_set_names);
  m.def("tile_rows", [](const std::string& isa) { return instruction_set(isa).float32.tile_rows; });

  m.def("prefers_int16", [](const std::string& isa) { return instruction_set(isa).to_int16 != nullptr; });
  m.def("has_vnni", [](const std::string& isa) { return instruction_set(isa).has_vnni; });

  nb::enum_<Format>(m, "Format")
      .value("floats", Format::floats)
      .value("int16", Format::int16)
      .value("int8", Format::int8)
      .value("fp8", Format::fp8)
      .value("blocks", Format::blocks);

  nb::enum_<FloatType>(m, "FloatType")
      .value("float32", FloatType::float32)
      .value("float16", FloatType::float16)
      .value("bfloat16", FloatType::bfloat16);

  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("swiglu", Activation::swiglu)
      .value("geglu", Activation::geglu)
      .value("geglu_erf", Activation::geglu_erf)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("quick_gelu", Activation::quick_gelu);

  nb::class_<MatrixStack>(m, "MatrixStack").def("__init__", [](MatrixStack* self, const std::vector<MatrixSpec>& matrices) {
    new (self) MatrixStack;
    for (const MatrixSpec& matrix : matrices) self->experts.push_back(linear_of(matrix));
  });

  nb::class_<Adapters>(m, "Adapters")
      .def(nb::init<>())
      .def("set", [](Adapters& self, int id, uintptr_t down, const std::vector<LowRankSpec>& specs) {
        std::vector<LowRank> updates;
        for (const auto& [up, first_side, end_side, first_rank, rank] : specs)
          updates.push_back({(const void*)up, {first_side, end_side}, first_rank, rank});
        self.set(id, (const void*)down, std::move(updates));
      });

  nb::class_<Linear>(m, "Linear")
      .def("__init__", [](Linear* self, MatrixSpec matrix, const Adapters* adapters) {
        new (self) Linear(linear_of(matrix));
        self->adapters = adapters;
      });

  nb::class_<Program>(m, "Program")
      .def("__init__",
           [](Program* self, const std::string& isa, bool bfloat16) { new (self) Program(tasks_of(isa, bfloat16)); })
      .def("add_linear",
           [](Program& self, RowsSpec source, RowsSpec target, const Linear& matrix, NormSpec norm, bool accumulate,
              int first_row, int most_rows) {
             Linear op = matrix;
             op.source = rows_of(source), op.target = rows_of(target), op.norm = norm_of(norm), op.accumulate = accumulate;
             op.first_row = first_row, op.most_rows = most_rows;
             self.add(op);
           })
      .def("add_normed",
           [](Program& self, RowsSpec source, RowsSpec target, int width, NormSpec norm) {
             self.add(AddNormed{rows_of(source), rows_of(target), width, norm_of(norm)});
           })
      .def("add_sigmoid_gate",
           [](Program& self, RowsSpec source, RowsSpec target, int width) {
             self.add(SigmoidGate{rows_of(source), rows_of(target), width});
           })
      .def("add_media", [](Program& self, RowsSpec target, int width, int part) { self.add(AddMedia{rows_of(target), width, part}); })
      .def("add_delta_net",
           [](Program& self, RowsSpec source, RowsSpec gates, RowsSpec target, int key_heads, int value_heads, int key_size,
              int value_size, int taps, uintptr_t convolution, uintptr_t decay_rate, uintptr_t decay_bias, NormSpec norm,
              RowsSpec states, int state_count) {
             self.add(DeltaNet{rows_of(source), rows_of(gates), rows_of(target), key_heads, value_heads, key_size, value_size,
                               taps, (const float*)convolution, (const float*)decay_rate, (const float*)decay_bias,
                               norm_of(norm), rows_of(states).data, state_count, rows_of(states).stride});
           })
      .def("add_attention",
           [](Program& self, RowsSpec queries, RowsSpec new_keys, RowsSpec target, uintptr_t keys, uintptr_t values,
              int blocks, int heads, int kv_heads, int head_dim, float scale, bool causal, bool bidirectional_media,
              NormSpec query_norm, NormSpec key_norm, int key_norm_start, int window, bool chunked, float soft_cap, uintptr_t sinks,
              RotationSpec rotation, int table, bool is_int8, int hadamard_size) {
             const auto& [cos, sin, pairs, query_scale] = rotation;
             self.add(Attention{rows_of(queries), rows_of(new_keys), rows_of(target), (void*)keys, (void*)values,
                                blocks, heads, kv_heads, head_dim, scale, causal, bidirectional_media, norm_of(query_norm),
                                norm_of(key_norm), key_norm_start,
                                {(const float*)cos, (const float*)sin, pairs, (const float*)query_scale},
                                {window, chunked}, table, soft_cap, (const float*)sinks, is_int8, hadamard_size});
           })
      .def("add_experts",
           [](Program& self, RowsSpec hidden, RowsSpec logits, const MatrixStack* up, const MatrixStack* down,
              NormSpec norm, RoutingSpec routing) {
             self.add(Experts{rows_of(hidden), rows_of(logits), rows_of(hidden), up, down, norm_of(norm), routing_of(routing)});
           })
      .def("add_routed_linear",
           [](Program& self, RowsSpec source, RowsSpec target, const MatrixStack* stack, uintptr_t ids, int per_row) {
             self.add(RoutedLinear{rows_of(source), rows_of(target), stack, (const int*)ids, per_row});
           })
      .def("clear", &Program::clear)
      // These two take one call each, since between large products the interpreter finds nothing of its own in the caches.
      .def("multiply",
           [](Program& self, const Linear& matrix, uintptr_t source, uintptr_t target, int rows, uintptr_t adapters, int threads) {
             Linear op = matrix;
             op.source = {(float*)source, (size_t)op.inputs}, op.target = {(float*)target, (size_t)op.outputs};
             self.clear(), self.add(op), self.read_ahead_after(op);
             Step step{};
             step.adapters = (const int*)adapters;
             const nb::gil_scoped_release released;
             self.run(rows, std::move(step), threads);
           })
      .def("normalise",  // into zeros
           [](Program& self, uintptr_t source, uintptr_t target, int rows, int width, NormSpec norm, int threads) {
             self.clear(), self.add(AddNormed{rows_of({source, width}), rows_of({target, width}), width, norm_of(norm)});
             const nb::gil_scoped_release released;
             self.run(rows, {}, std::min(rows, threads));
           })
      .def("run", [](Program& self, int rows, const SequencesSpec& sequences, uintptr_t adapters, uintptr_t media, int threads) {
        Step step = step_of(sequences);
        step.adapters = (const int*)adapters, step.media = (const float* const*)media;
        const nb::gil_scoped_release released;
        self.run(rows, std::move(step), threads);
      });

  m.def("with_standing_team", [](int threads, nb::callable lead) {
    nb::object result;
    StandingTeam::serve(threads, [&] { result = lead(); });
    return result;
  });

  m.def("convert_to_int16", [](const std::string& isa, uintptr_t weights, MatrixSpec matrix, int threads) {
    const Conversion* tasks = instruction_set(isa).to_int16;
    if (!tasks) throw nb::value_error("this instruction set has no int16 product");
    const nb::gil_scoped_release released;
    return convert(*tasks, (const void*)weights, linear_of(matrix), threads);
  });

  m.def("look_up", [](const std::string& isa, bool bfloat16, MatrixSpec matrix, const std::vector<int>& ids,
                      RowsSpec target) {
    const Linear op = linear_of(matrix);
    const Rows rows = rows_of(target);
    for (size_t row = 0; row < ids.size(); row++) {
      if (ids[row] < 0 || ids[row] >= op.outputs) throw nb::index_error("a token id lies outside the embedding");
      tasks_of(isa, bfloat16).look_up(op, ids[row], rows.data + row * rows.stride);
    }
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

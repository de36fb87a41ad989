// What the operations take, and the table of functions that each instruction set provides.
// Functions here must be static: an inline one compiled with AVX-512 could be linked into every path.
#pragma once
#include <climits>
#include <cstddef>
#include <cstdint>

namespace manymodal {

// Right-hand matrices (weights, cached keys and values) are stored as 16 x 16 squares: 16 steps of
// the summed dimension by 16 output columns. A square is [step][column] in float32 and FP8, and
// [step / 2][column][step % 2] in the other types, which is the order that dot-product instructions read.
constexpr int kSide = 16;
constexpr int kSquare = kSide * kSide;
// A panel is two squares wide, and a gated one holds 16 gate and 16 up columns. A chunk is 16 steps.
constexpr int kPanel = 2 * kSide;
// A weight matrix is [half][chunk % kStreams][panel][chunk / kStreams] squares. Walking a panel then
// reads several far-apart runs of memory at once, which a core does much faster than one.
constexpr int kStreams = 2;
// Steps of an integer product that are summed exactly, and whose activations share a scale.
constexpr int kScaledSteps = 128;
// A square of blocks has twice the steps, as unsigned codes, in a line of [column][step % 4] bytes for each of their bits.
// Line i has step / 4 = i in its low bits. The lines' other bits, end to end, have the later steps in order.
constexpr int kBlockSteps = 2 * kSide;
constexpr int kSuperblock = 256;
// Tiles of rows that are multiplied by the same weights in turn.
constexpr int kTilesTogether = 4;

// Scales follow the squares. For int8 and FP8 they are floats, as [panel][step / 128][32].
// For int16 they are the outputs' scales, as [panel][32], and then the inputs', padded to 32.
enum class Format { floats, int16, int8, fp8, blocks };

enum class FloatType { float32, float16, bfloat16 };

// Mirrors Quantized in quantized.py. A panel's scales are arrays of 32 columns, in the order that they are needed:
// each superblock's or group's floats, scales before offsets, and then each group's bytes.
struct Blocks {
  int bits, group_size;
  int zero;  // taken off every code: half of their range if they were signed, and otherwise 0
  size_t scale_bytes;  // of a panel
  FloatType scale_type;
  bool has_offsets, has_zeros, has_two_levels;
  const uint8_t* levels;   // what each code stands for, plus 128, or null
  const int* input_order;  // the input that each step reads, or null if they are in order
};

// The fewest steps that codes of so many bits may have a scale for.
static constexpr int scaled_steps(int bits) { return bits < 4 || bits == 6 ? kSide : kBlockSteps; }
static constexpr int centre_of(int bits) { return bits > 4 ? 1 << (bits - 1) : 0; }

enum class Activation { none, swiglu, geglu, geglu_erf, gelu, gelu_tanh, quick_gelu };

static constexpr bool is_gated(Activation a) {
  return a == Activation::swiglu || a == Activation::geglu || a == Activation::geglu_erf;
}

struct Norm {
  const float* weight;  // null for no norm; padded to a multiple of 16, like the bias
  const float* bias;    // set for LayerNorm, null for RMSNorm
  float eps;
};

// Activations are float32.
struct Rows {
  float* data;
  size_t stride;
};

struct Range {
  int begin, end;
};

// LoRA's factors have the backend's dtype, and are laid out in pairs of a square's steps. Ranks are padded to a multiple of this.
constexpr int kRanksTogether = 4;
// The most rows that one task multiplies by a down factor.
constexpr int kAdapterRows = 8;

struct LowRank {
  const void* up;        // [side][rank][16 outputs]
  Range sides;           // runs of 16 outputs. A gated matrix has all its gate's first
  int first_rank, rank;  // among the adapter's
};

// What one adapter adds to one matrix.
struct Adapter {
  const void* down;  // of all its updates: [rank / 4][input / 32][rank % 4][32 inputs]
  int rank;
  const LowRank* updates;
  int update_count;
};

struct AdaptedRows {
  const Adapter** adapters;  // by row, with null for none. It is null itself if no row has one
  Rows low;                  // each row's product with its down factors
};

class Adapters;

struct Linear {
  Rows source, target;
  const void* weight;
  const float* bias;
  int inputs, outputs, panels;  // of one group
  int groups;                   // each maps its own run of columns, with its own weights
  size_t group_bytes;
  Format format;
  Norm norm;
  Activation activation;
  bool accumulate;
  const int* source_rows;  // null to read the rows in order
  Blocks blocks;
  int first_row = 0, most_rows = INT_MAX;  // the batch's rows that it takes. Source and target begin at the first
  const Adapters* adapters = nullptr;
  AdaptedRows adapted = {};
};

struct AddNormed {
  Rows source, target;
  int width;
  Norm norm;
};

struct SigmoidGate {
  Rows source, target;
  int width;
};

struct AddMedia {
  Rows target;
  int width, part;
};

struct Rotation {
  const float *cos, *sin;  // [row][pairs]
  int pairs;
  const float* query_scale;  // by row, or null
};

// Mirrors Window in cache.py. A size of 0 stands for none.
struct Window {
  int size;
  bool chunked;
};

static constexpr int first_visible(Window window, int position) {
  if (position < window.size || !window.size) return 0;
  return window.chunked ? position - position % window.size : position - window.size + 1;
}

struct Attention {
  Rows queries, new_keys, target;  // a row's new values follow its new keys
  // [kv head][block][head_dim / 16] squares; a block holds 16 tokens. With no values, the keys serve as both.
  void *keys, *values;
  int blocks, heads, kv_heads, head_dim;
  float scale;
  bool causal, bidirectional_media;
  Norm query_norm, key_norm;
  int key_norm_start;  // the first channel that the key norm covers
  Rotation rotation;
  Window window;
  int table;           // which of the step's block tables it reads
  float soft_cap;      // 0 for none
  const float* sinks;  // by head, or null
  bool is_int8;
  int hadamard_size;  // 1 for none
};

// Mirrors DeltaNet in ops.py.
struct DeltaNet {
  Rows source, gates, target;
  int key_heads, value_heads, key_size, value_size, taps;
  const float *convolution, *decay_rate, *decay_bias;  // the first is [tap][qkv]
  Norm norm;
  float* states;
  int state_count;
  size_t state_size;
};

constexpr int kNoState = -1;
// The most columns of a delta net's memory that are worked on at once.
constexpr int kDeltaStrip = 32;

static constexpr int in_strips(int width) { return (width + kDeltaStrip - 1) / kDeltaStrip * kDeltaStrip; }
// The floats that a task needs for each row: a query, a key, a value and the gates.
static constexpr size_t delta_row_room(const DeltaNet& op) { return 2 * in_strips(op.key_size) + in_strips(op.value_size) + kSide; }

// Consecutive rows that belong to one sequence, which has `past` tokens in the cache already.
struct Segment {
  int first_row, rows, past;
  const int* states;      // the one that it reads, and the one that it writes
  const int* blocks;      // for attention, like the next
  const int* seen_ahead;  // by row, or null
};

struct Draw {
  float temperature;
  int top_k;
  float top_p, min_p;
  double uniform;
};

// Each function is one task: a piece of an operation that one thread does.
struct Tasks {
  int tile_rows;
  bool outruns_l3;  // so that a band of rows has to stay in the L2 cache
  void (*pack_tile)(const Linear&, int rows, int tile, void* packed);
  void (*multiply_panel)(const Linear&, int rows, int panel, Range tiles, const void* packed);
  void (*prefetch_panel)(const Linear&, int panel);  // reads nothing, so the weights may be gone
  void (*project_down)(const Linear&, const Adapter&, const int* rows, int count, Range ranks, float* scratch);
  void (*look_up)(const Linear&, int id, float* target);
  void (*add_normed_row)(const AddNormed&, int row);
  void (*gate_row)(const SigmoidGate&, int row);
  void (*run_delta_head)(const DeltaNet&, const Segment&, int value_head, float* scratch);
  void (*store_token)(const Attention&, const Segment&, int token);
  void (*attend_tile)(const Attention&, const Segment&, int kv_head, Range rows, float* scratch);
};

// The tasks that make an int16 matrix from bfloat16 weights, [rows][inputs].
struct Conversion {
  void (*sum_magnitudes)(const void* weights, int inputs, Range rows, float* sums);
  void (*scale_inputs)(const Linear&, const float* mean_magnitudes);
  bool (*convert_panel)(const Linear&, const void* weights, int panel);  // says whether it was exact enough
};

struct InstructionSet {
  Tasks float32, bfloat16;
  const Conversion* to_int16;  // null unless int16 products are faster than floats
  bool has_vnni;
  int (*sample_row)(const float* logits, int vocabulary, const Draw&, float* scratch);
};

extern const InstructionSet isa_baseline, isa_avx2, isa_avx_vnni, isa_avx512, isa_avx512_vnni, isa_avx512_bf16;

}  // namespace manymodal

// How attention's CUDA kernels share out work: a thread owns 16 bytes of one head of one item, and the threads of a
// head stand side by side in a warp. A head too wide for a warp is walked once for each warp's width.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "attention.h"
#include "cuda/common.h"

namespace hetkern {

constexpr int kUnroll = 4;

// Features are [nodes, heads, width], aligned to 16 bytes, with a width that is a multiple of 16 bytes.
struct Shape {
  int heads, width;
  int parts;  // threads a head: a power of two, 32 at most

  static Shape of(const Tensor& features) {
    const int width = features.size(2), vectors = width * features.element_size() / 16;
    int parts = 1;
    while (parts < vectors && parts < 32) parts *= 2;
    return {int(features.size(1)), width, parts};
  }

  int64_t threads(int64_t items) const { return items * heads * parts; }
};

// The features that one thread owns, where features are of type T.
template <typename T>
struct Vector {
  static constexpr int kSize = 16 / sizeof(T);
  float x[kSize] = {};

  __device__ void add(float weight, const Vector& other) {
#pragma unroll
    for (int k = 0; k < kSize; ++k) x[k] += weight * other.x[k];
  }

  __device__ Vector operator*(float factor) const {
    Vector product;
#pragma unroll
    for (int k = 0; k < kSize; ++k) product.x[k] = factor * x[k];
    return product;
  }

  __device__ float dot(const Vector& other) const {
    float total = 0;
#pragma unroll
    for (int k = 0; k < kSize; ++k) total += x[k] * other.x[k];
    return total;
  }
};

// The same as they are stored.
template <typename T, typename Stored = T>
union Packet {
  static constexpr int kWords = sizeof(Stored) / sizeof(T);
  uint4 words[kWords] = {};
  Stored x[Vector<T>::kSize];

  __device__ void load(const Stored* from) {
#pragma unroll
    for (int k = 0; k < kWords; ++k) words[k] = __ldg(reinterpret_cast<const uint4*>(from) + k);
  }

  __device__ Vector<T> floats() const {
    Vector<T> vector;
#pragma unroll
    for (int k = 0; k < Vector<T>::kSize; ++k) vector.x[k] = float(x[k]);
    return vector;
  }
};

template <typename T, typename Stored>
__device__ __forceinline__ Vector<T> load(const Stored* from) {
  Packet<T, Stored> packet;
  packet.load(from);
  return packet.floats();
}

template <typename T, typename Stored>
__device__ __forceinline__ void store(Stored* to, const Vector<T>& vector) {
  Packet<T, Stored> packet;
#pragma unroll
  for (int k = 0; k < Vector<T>::kSize; ++k) packet.x[k] = Stored(vector.x[k]);
#pragma unroll
  for (int k = 0; k < packet.kWords; ++k) reinterpret_cast<uint4*>(to)[k] = packet.words[k];
}

template <typename T>
struct Lane {
  int64_t item;
  int head, first, step;  // the thread's features are first, first + step, ...
  int parts;

  __device__ explicit Lane(Shape shape) : step(shape.parts * Vector<T>::kSize), parts(shape.parts) {
    const int64_t pair = thread_index() >> (__ffs(parts) - 1);
    item = pair <= UINT32_MAX ? uint32_t(pair) / uint32_t(shape.heads) : pair / shape.heads;
    head = pair - item * shape.heads;
    first = (threadIdx.x & (parts - 1)) * Vector<T>::kSize;
  }

  // The sum over the threads of this head, all of which must call it.
  __device__ float head_sum(float x) const {
    const uint32_t members = (~0u >> (32 - parts)) << (threadIdx.x & 31 & ~(parts - 1));
    for (int distance = parts / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(members, x, distance);
    return x;
  }
};

// `Pass` of hetkern/ops/scheduled.py.
struct Pass {
  const int32_t* indices;
  const int32_t* rows;  // null where segments are whole rows, and `starts` is CSR's pointers
  const int64_t* starts;
  const int32_t *lengths, *slots, *salts;
  const int32_t *cut_rows, *cut_slots, *cut_pieces;
  int64_t count, cuts;

  static Pass read(const Tensors& tensors, int64_t count) {
    TensorReader next(tensors);
    const int64_t cuts = tensors.back() ? tensors.back()->numel() : 0;
    return {next, next, next, next, next, next, next, next, next, count, cuts};
  }
};

// One lane's run of edges.
struct Segment {
  int64_t row, start, slot;
  int length;
  Dropout dropout;
  uint32_t key = 0;

  __device__ Segment(const Pass& pass, const Scoring& scoring, int64_t item, uint32_t head, bool backward)
      : row(pass.rows ? pass.rows[item] : item),
        start(pass.starts[item]),
        slot(pass.rows ? pass.slots[item] : -1),
        length(pass.rows ? pass.lengths[item] : pass.starts[item + 1] - start) {
    if (!scoring.seed) return;
    dropout = Dropout(scoring.seed, backward);
    key = dropout.row_key(row, head, pass.salts ? pass.salts[item] : 0);
  }

  // The next kUnroll columns; -1 past the end.
  __device__ void columns(const Pass& pass, int done, int32_t (&to)[kUnroll]) const {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) to[u] = done + u < length ? __ldg(pass.indices + start + done + u) : -1;
  }

  __device__ float dropout_factor(const Scoring& scoring, int32_t column, int nth) const {
    if (!scoring.seed) return 1.f;
    const uint32_t edge = dropout.column_key<uint32_t>(column, scoring.salts ? scoring.salts[start + nth] : 0);
    return int32_t(Dropout::hash(key + edge)) >= scoring.threshold ? scoring.scale : 0.f;
  }

  __device__ float term(const float* terms, const Scoring& scoring, int nth, int heads, int head, float absent) const {
    return terms ? terms[scoring.edge_ids[start + nth] * heads + head] : absent;
  }
};

// Calls body(T{}) for the features' type.
template <typename Body>
void with_type(const Tensor& features, const Body& body) {
  using torch::headeronly::ScalarType;
  if (features.scalar_type() == ScalarType::Half) return body(__half{});
  if (features.scalar_type() == ScalarType::BFloat16) return body(__nv_bfloat16{});
  body(float{});
}

}  // namespace hetkern

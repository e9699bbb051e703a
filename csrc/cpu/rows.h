// What attention's row kernels and its biclique scan both read.
#pragma once

#include "attention.h"
#include "cpu/features.h"

namespace hetkern {

// `Rows` and its `Shared` in hetkern/graph/rows.py. The pointers from `ptr` on are null without bicliques.
struct Rows {
  const int64_t* indptr;
  const int32_t* indices;
  const int64_t *ptr, *row_ptr;
  const int32_t *row, *block, *entry_salts;
  const int64_t* member_ptr;
  const int32_t* members;
  int64_t places;  // the length of `indices`

  static Rows read(const Tensors& tensors) {
    TensorReader next(tensors);
    return {next, next, next, next, next, next, next, next, next, tensors[1]->numel()};
  }

  bool is_empty(int64_t r) const {
    return indptr[r] == indptr[r + 1] && (!member_ptr || member_ptr[r] == member_ptr[r + 1]);
  }
};

// A grain of some 2,000 edges takes a few microseconds: worth a thread, and small enough to even them out.
inline int64_t rows_a_grain(int64_t num_rows, int64_t num_edges) { return 2048 / (num_edges / num_rows + 8) + 1; }

// Features are [nodes, heads, width]. Heads are taken in groups of 1, 2, 4 or 8, and the scores that are gathered for
// each edge are padded to whole groups: the columns', and the edges' own.
struct Shape {
  int64_t nodes, heads, width;

  static Shape of(const Tensor& features) { return {features.size(0), features.size(1), features.size(2)}; }
  int64_t group() const { return heads > 4 ? 8 : heads > 2 ? 4 : heads; }
  int64_t padded_heads() const { return (heads + group() - 1) & -group(); }
  int64_t features() const { return heads * width; }
};

// The scan's result, or nulls. Side 0 sums a biclique's columns whose score with the entry's row is positive, and
// side 1 the rest.
struct Scanned {
  float* peak;     // [blocks, heads]: the top source score of each biclique
  Features sums;   // [entries, 2, heads, width], in float32
  float* scalars;  // [entries, 2, heads]

  explicit operator bool() const { return peak; }

  static Scanned read(const Tensors& tensors) { return {data<float>(tensors[0]), tensors[1], data<float>(tensors[2])}; }
};

// What the backward pass reads of a destination, packed as [rows, fields, padded heads]. Delta is grad . out.
enum Packed { kScore, kTop, kInverse, kDelta, kPackedFields };

}  // namespace hetkern

// One direction of a Bi-LSTM over a tile of rows, all of whose steps stay in the L2 cache.
#pragma once

#include <array>
#include <vector>

#include "cpu/dense.h"
#include "cpu/multiply.h"

namespace hetkern {

constexpr int64_t kLstmRows = 24;

// One direction's arguments. `units` (hidden, padded) and `width` are multiples of 16; gates are in torch's order (i,
// f, g, o).
struct Side {
  int64_t index, hidden, units, width;  // width: of x; 0 where `table` holds projected gates in place of x
  Matrix table;
  Matrix weights;  // [units + width + 1, 4 units]: W_hh', W_ih' and the bias
  const int64_t* neighbours;
  const int64_t* lengths;
  int64_t rows, slots;
};

// A cell is one step of one row. With the rows sorted longest first, the cells of a step are a block of them.
class Tile {
 public:
  explicit Tile(const Side& side)
      : side_(side),
        starts_(side.slots + 1),
        nodes_(std::min(kLstmRows, side.rows) * side.slots),
        gates_(nodes_.size(), 4 * side.units),
        inputs_(nodes_.size(), side.units + side.width),
        cell_(nodes_.size(), 2 * side.units),
        total_(kLstmRows, side.units),
        d_h_(kLstmRows, side.units),
        d_c_(kLstmRows, side.units) {}

  // Runs the rows from `first_row` on, and keeps what `backward` needs.
  void forward(int64_t first_row) {
    gather(first_row);
    const int64_t units = side_.units;
    if (side_.width)
      multiply(gates_, strided(inputs_.from(0, units)), side_.weights.from(units), cells(), 4 * units, side_.width);
    total_.clear(count_);
    for (int64_t step = 0; step < steps_; ++step) {
      const int64_t first = starts_[step];
      if (step)
        multiply(gates_.from(first), strided(inputs_.from(first)), side_.weights, active(step), 4 * units,
                 side_.hidden);
      for (int64_t n = 0; n < active(step); ++n) advance(step, n);
    }
  }

  // out is [rows, hidden].
  void write_means(Matrix out) const {
    for (int64_t n = 0; n < count_; ++n) {
      const float share = share_of(n);
      for (int64_t k = 0; k < side_.hidden; ++k) out[rows_[n]][k] = total_[n][k] * share;
    }
  }

  // Adds to d_weights, and leaves each cell's gradient for `gradient_of`. torch_weights is [4 units, units + width].
  void backward(Matrix grad, Matrix torch_weights, Matrix d_weights, bool input_grad) {
    const int64_t units = side_.units, width = side_.width;
    total_.clear(count_), d_h_.clear(count_), d_c_.clear(count_);
    for (int64_t n = 0; n < count_; ++n) {
      const float share = share_of(n);
      for (int64_t k = 0; k < side_.hidden; ++k) total_[n][k] = grad[rows_[n]][k] * share;
    }
    for (int64_t step = steps_ - 1; step >= 0; --step) {
      for (int64_t n = 0; n < active(step); ++n) retreat(step, n);
      if (step) multiply(d_h_, strided(gates_.from(starts_[step])), torch_weights, active(step), units, 4 * units);
    }
    const int64_t later = steps_ ? starts_[1] : 0;  // the first step has h = 0
    multiply(d_weights, strided(inputs_.from(later)).transposed(), gates_.from(later), units, 4 * units,
             cells() - later);
    if (!width) return;
    const Matrix x = inputs_.from(0, units);
    multiply(d_weights.from(units), strided(x).transposed(), gates_, width, 4 * units, cells());
    for (int64_t cell = 0; cell < cells(); ++cell) add_scaled(d_weights[units + width], 1.f, gates_[cell], 4 * units);
    if (!input_grad) return;
    for (int64_t cell = 0; cell < cells(); ++cell) std::fill_n(x[cell], width, 0.f);
    multiply(x, strided(gates_), torch_weights.from(0, units), cells(), width, 4 * units);
  }

  int64_t cells() const { return starts_[steps_]; }
  int64_t node_of(int64_t cell) const { return nodes_[cell]; }
  // With respect to the cell's row of the table.
  const float* gradient_of(int64_t cell) const { return side_.width ? inputs_[cell] + side_.units : gates_[cell]; }

 private:
  int64_t length_of(int64_t n) const { return side_.lengths[rows_[n]]; }
  float share_of(int64_t n) const { return 1.f / std::max<int64_t>(length_of(n), 1); }
  int64_t active(int64_t step) const { return step < steps_ ? starts_[step + 1] - starts_[step] : 0; }

  void gather(int64_t first_row) {
    count_ = std::clamp<int64_t>(side_.rows - first_row, 0, kLstmRows);
    for (int64_t n = 0; n < count_; ++n) {  // a stable insertion sort
      int64_t place = n;
      for (; place && length_of(place - 1) < side_.lengths[first_row + n]; --place) rows_[place] = rows_[place - 1];
      rows_[place] = first_row + n;
    }
    steps_ = count_ ? length_of(0) : 0;
    for (int64_t step = 0, cell = 0; step < steps_; starts_[++step] = cell)
      for (int64_t n = 0; n < count_ && step < length_of(n); ++n) {
        const int64_t at = rows_[n] * side_.slots + (side_.index ? length_of(n) - 1 - step : step);
        nodes_[cell++] = side_.neighbours ? side_.neighbours[at] : at;
      }
    const int64_t units = side_.units, width = side_.width;
    for (int64_t cell = 0; cell < cells(); ++cell) {
      const float *row = side_.table[nodes_[cell]], *ahead = side_.table[nodes_[std::min(cell + 4, cells() - 1)]];
      for (int64_t k = 0; k < (width ? width : 4 * units); k += 16) __builtin_prefetch(ahead + k);
      copy(inputs_[cell] + units, row, width);
      copy(gates_[cell], width ? side_.weights[units + width] : row, 4 * units);
    }
  }

  static HETKERN_INLINE Vector sigmoid(Vector x) {
    return 1.f / (1.f + exponential(minimum(-x, Vector{} + 40.f)));  // the bound keeps products from going denormal
  }

  static HETKERN_INLINE Vector tanh(Vector x) { return 2.f * sigmoid(x + x) - 1.f; }

  // Turns a cell's gate sums into gates, and hands h to the row's next cell.
  HETKERN_INLINE void advance(int64_t step, int64_t n) {
    const int64_t units = side_.units, cell = starts_[step] + n;
    float *gates = gates_[cell], *c_and_tanh = cell_[cell], *total = total_[n];
    float* next = n < active(step + 1) ? inputs_[starts_[step + 1] + n] : nullptr;
    const float* before = step ? cell_[starts_[step - 1] + n] : nullptr;
    for (int64_t k = 0; k < units; k += kLanes) {
      float* gate = gates + k;
      const auto i = sigmoid(load<kLanes>(gate)), f = sigmoid(load<kLanes>(gate + units));
      const auto g = tanh(load<kLanes>(gate + 2 * units)), o = sigmoid(load<kLanes>(gate + 3 * units));
      store(gate, i), store(gate + units, f), store(gate + 2 * units, g), store(gate + 3 * units, o);
      store(c_and_tanh + k, before ? f * load<kLanes>(before + k) + i * g : i * g);
    }
    for (int64_t k = 0; k < units; k += kLanes) {  // a loop of its own halves the chain that each turn waits for
      const auto squashed = tanh(load<kLanes>(c_and_tanh + k)), h = load<kLanes>(gates + 3 * units + k) * squashed;
      store(c_and_tanh + units + k, squashed);
      store(total + k, load<kLanes>(total + k) + h);
      if (next) store(next + k, h);
    }
  }

  // Turns a cell's gates into the gradients of their sums, and clears d_h for the product that follows.
  HETKERN_INLINE void retreat(int64_t step, int64_t n) {
    const int64_t units = side_.units, cell = starts_[step] + n;
    const float* before = step ? cell_[starts_[step - 1] + n] : nullptr;
    for (int64_t k = 0; k < units; k += kLanes) {
      float* gate = gates_[cell] + k;
      const auto i = load<kLanes>(gate), f = load<kLanes>(gate + units);
      const auto g = load<kLanes>(gate + 2 * units), o = load<kLanes>(gate + 3 * units);
      const auto squashed = load<kLanes>(cell_[cell] + units + k);
      const auto d_squashed = (load<kLanes>(total_[n] + k) + load<kLanes>(d_h_[n] + k)) * o;
      const auto d_c = load<kLanes>(d_c_[n] + k) + d_squashed * (1.f - squashed * squashed);
      store(gate, d_c * i * g * (1.f - i));
      store(gate + units, before ? d_c * f * load<kLanes>(before + k) * (1.f - f) : Vector{});
      store(gate + 2 * units, d_c * i * (1.f - g * g));
      store(gate + 3 * units, d_squashed * squashed * (1.f - o));
      store(d_c_[n] + k, d_c * f);
      store(d_h_[n] + k, Vector{});
    }
  }

  const Side& side_;
  int64_t count_ = 0, steps_ = 0;
  std::array<int64_t, kLstmRows> rows_;
  std::vector<int64_t> starts_, nodes_;
  Buffer gates_, inputs_, cell_;  // a row for each cell: its gates; the h it starts from and its x; c and tanh c
  Buffer total_, d_h_, d_c_;      // a row for each row; going backward, total_ is each step's share of the gradient
};

}  // namespace hetkern

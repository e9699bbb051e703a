// A linear layer and its gradients, on tiles of rows that stay in the cache. A weight is [outputs, inputs], with any
// strides. Tiles are read and written to their padded width, as a Buffer allows, unless a comment says otherwise.
#pragma once

#include "cpu/dense.h"
#include "cpu/multiply.h"

namespace hetkern {

class Linear {
 public:
  Linear(const Tensor& weight, const OptionalTensor& bias)
      : inputs(weight.size(1)),
        outputs(weight.size(0)),
        weight_(inputs, outputs, Strided::of(weight).transposed()),
        bias_(outputs, bias) {}

  // y = x weight' + bias
  void apply(Matrix y, Matrix x, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) copy(y[row], bias_[0], padded(outputs));
    multiply(y, strided(x), weight_, rows, padded(outputs), inputs);
  }

  const int64_t inputs, outputs;

 private:
  const Buffer weight_, bias_;
};

// `d_y` need not be padded.
class LinearGradients {
 public:
  LinearGradients(const Parts& parts, const Tensor& weight)
      : inputs_(weight.size(1)),
        outputs_(weight.size(0)),
        weight_(outputs_, inputs_, Strided::of(weight)),
        d_weight_(parts, outputs_, inputs_),
        d_bias_(parts, 1, outputs_) {}

  void add(int64_t part, Matrix d_y, Matrix x, int64_t rows) {
    multiply(d_weight_.of(part), strided(d_y).transposed(), x, outputs_, padded(inputs_), rows);
    float* d_bias = d_bias_.of(part)[0];
    across(outputs_, [&](auto n, int64_t at) {
      Floats<n> total{};
      for (int64_t row = 0; row < rows; ++row) total += load<n>(d_y[row] + at);
      store(d_bias + at, load<n>(d_bias + at) + total);
    });
  }

  // d_x = d_y weight
  void of_input(Matrix d_x, Matrix d_y, int64_t rows) const {
    d_x.clear(rows);
    multiply(d_x, strided(d_y), weight_, rows, padded(inputs_), outputs_);
  }

  // The sums of all that was added, to contiguous tensors.
  void write(const Tensor& d_weight, const Tensor& d_bias) const {
    d_weight_.write_totals(data<float>(d_weight));
    d_bias_.write_totals(data<float>(d_bias));
  }

 private:
  const int64_t inputs_, outputs_;
  const Buffer weight_;
  PartialSums d_weight_, d_bias_;
};

}  // namespace hetkern

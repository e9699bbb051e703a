// The attention scores of all the paths of a layer, and their gradients. See hetkern/ops/path_scores.py.
#include <numeric>

#include "cpu/dense.h"

namespace hetkern {
namespace {

// One path reading the first rows of one table, as sources (side 0) or as destinations (side 1).
struct Use {
  int64_t side, path, table_first, table_rows, rows, place;
};

std::vector<Use> uses_of(const Numbers& sizes, const Numbers& sources, const Numbers& destinations,
                         const Numbers& num_dst) {
  Numbers firsts(sizes.size());
  std::exclusive_scan(sizes.begin(), sizes.end(), firsts.begin(), int64_t{0});
  std::vector<Use> uses;
  int64_t places[2] = {};
  for (int64_t path = 0; path < int64_t(sources.size()); ++path)
    for (int64_t side : {0, 1}) {
      const int64_t table = side ? destinations[path] : sources[path], rows = side ? num_dst[path] : sizes[table];
      uses.push_back({side, path, firsts[table], sizes[table], rows, places[side]});
      places[side] += rows;
    }
  return uses;
}

// Calls visit(part, use, row of h, row of the use's results). A row of h belongs to one part in all its uses.
template <typename Visit>
void each_read(const Parts& parts, const std::vector<Use>& uses, const Visit& visit) {
  parts.run([&](int64_t part) {
    for (const Use& use : uses) {
      const int64_t last = std::min(use.rows, parts.first(part + 1, use.table_rows));
      for (int64_t row = parts.first(part, use.table_rows); row < last; ++row)
        visit(part, use, use.table_first + row, use.place + row);
    }
  });
}

void path_scores_fwd(Tensor h, Tensor att_src, Tensor att_dst, Numbers sizes, Numbers sources, Numbers destinations,
                     Numbers num_dst, OptionalTensor h_src, Tensor s_src, Tensor s_dst) {
  const int64_t heads = h.size(1), width = h.size(2), cells = heads * width;
  const float *rows = data<float>(h), *atts[] = {data<float>(att_src), data<float>(att_dst)};
  float *copies = data<float>(h_src), *scores[] = {data<float>(s_src), data<float>(s_dst)};
  prefer_huge_pages(h_src);
  const auto score = [&](int64_t, const Use& use, int64_t row, int64_t place) {
    const float *own = rows + row * cells, *att = atts[use.side] + use.path * cells;
    for (int64_t head = 0; head < heads; ++head)
      scores[use.side][place * heads + head] = dot(own + head * width, att + head * width, width);
    if (copies && use.side == 0) std::copy_n(own, cells, copies + place * cells);
  };
  each_read(Parts(s_src.size(0)), uses_of(sizes, sources, destinations, num_dst), score);
}

// `d_att` is [2, paths, heads, width].
void path_scores_bwd(Tensor h, Tensor att_src, Tensor att_dst, Numbers sizes, Numbers sources, Numbers destinations,
                     Numbers num_dst, Tensor d_h_src, Tensor d_s_src, Tensor d_s_dst, Tensor d_h, Tensor d_att) {
  const int64_t heads = h.size(1), width = h.size(2), cells = heads * width, paths = sources.size();
  const float *rows = data<float>(h), *atts[] = {data<float>(att_src), data<float>(att_dst)};
  const float *d_copies = data<float>(d_h_src), *d_scores[] = {data<float>(d_s_src), data<float>(d_s_dst)};
  float* d_rows = data<float>(d_h);
  fill_with_zeros(d_h);
  const Parts parts(d_s_src.size(0));
  PartialSums d_atts(parts, 2 * paths, cells);
  const auto spread = [&](int64_t part, const Use& use, int64_t row, int64_t place) {
    float *d_row = d_rows + row * cells, *own_d_att = d_atts.of(part)[use.side * paths + use.path];
    for (int64_t head = 0, at = 0; head < heads; ++head, at += width) {
      const float d_score = d_scores[use.side][place * heads + head];
      add_scaled<8>(d_row + at, d_score, atts[use.side] + use.path * cells + at, width);
      add_scaled<8>(own_d_att + at, d_score, rows + row * cells + at, width);
    }
    if (use.side == 0) add_scaled(d_row, 1.f, d_copies + place * cells, cells);
  };
  each_read(parts, uses_of(sizes, sources, destinations, num_dst), spread);
  d_atts.write_totals(data<float>(d_att));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def(
      "path_scores_fwd(Tensor h, Tensor att_src, Tensor att_dst, int[] sizes, int[] sources, int[] destinations, "
      "int[] num_dst, Tensor(a!)? h_src, Tensor(b!) s_src, Tensor(c!) s_dst) -> ()");
  m.def(
      "path_scores_bwd(Tensor h, Tensor att_src, Tensor att_dst, int[] sizes, int[] sources, int[] destinations, "
      "int[] num_dst, Tensor d_h_src, Tensor d_s_src, Tensor d_s_dst, Tensor(a!) d_h, Tensor(b!) d_att) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) {
  m.impl("path_scores_fwd", TORCH_BOX(&path_scores_fwd));
  m.impl("path_scores_bwd", TORCH_BOX(&path_scores_bwd));
}

}  // namespace hetkern

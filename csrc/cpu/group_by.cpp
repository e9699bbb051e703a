// A stable counting sort: the positions of `keys`, grouped by key.
#include <algorithm>
#include <vector>

#include "cpu/common.h"

namespace hetkern {
namespace {

// Each part of the input counts its own keys, so the parts write to disjoint places in a fixed order.
template <typename Position>
void counting_sort(const int32_t* keys, int64_t count, int64_t groups, int64_t* ptr, Position* order) {
  const int64_t worthwhile = count / std::max<int64_t>(groups, 1 << 15);
  const int64_t parts = std::clamp<int64_t>(worthwhile, 1, torch::stable::get_num_threads());
  std::vector<Position> cursors(parts * groups);
  const auto each_key = [&](auto visit) {
    parallel_for(0, parts, 1, [&](int64_t first, int64_t last) {
      for (int64_t part = first; part < last; ++part) {
        Position* cursor = cursors.data() + part * groups;
        for (int64_t at = count * part / parts, end = count * (part + 1) / parts; at < end; ++at)
          visit(cursor[keys[at]], at);
      }
    });
  };
  each_key([](Position& cursor, int64_t) { ++cursor; });
  int64_t total = 0;
  for (int64_t group = 0; group < groups; ++group) {
    ptr[group] = total;
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t size = cursors[part * groups + group];
      cursors[part * groups + group] = total;
      total += size;
    }
  }
  ptr[groups] = total;
  each_key([order](Position& cursor, int64_t at) { order[cursor++] = at; });
}

void group_by(Tensor keys, Tensor ptr, Tensor order) {
  const auto sort = [&](auto* positions) {
    counting_sort(data<int32_t>(keys), keys.numel(), ptr.numel() - 1, data<int64_t>(ptr), positions);
  };
  order.element_size() == 4 ? sort(data<int32_t>(order)) : sort(data<int64_t>(order));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def("group_by(Tensor keys, Tensor(a!) ptr, Tensor(b!) order) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) { m.impl("group_by", TORCH_BOX(&group_by)); }

}  // namespace hetkern

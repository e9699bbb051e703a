// Hashes, checks and packs edge lists in one pass. hetkern/ops/edge_digest.py gives the formula and the table.
#include <algorithm>
#include <atomic>

#include "cpu/draws.h"

namespace hetkern {
namespace {

struct Ids {
  int64_t address, stride, bytes, num_nodes, shift;
};

struct EdgeList {
  Ids src, dst;
  int64_t count, first;
};

struct Summary {
  uint64_t digest = 0, out_of_range = 0, loops = 0;
};

// Short enough that the hardware keeps prefetching both ends' ids while a tile is hashed.
constexpr int64_t kTile = 64;

// `count` ids from `first` on, where they lie if they are contiguous int64, and otherwise copied into `tile`.
HETKERN_INLINE const int64_t* widened(const Ids& ids, int64_t first, int64_t count, int64_t* tile) {
  const auto* wide = reinterpret_cast<const int64_t*>(ids.address);
  const auto* narrow = reinterpret_cast<const int32_t*>(ids.address);
  if (ids.bytes == 8 && ids.stride == 1) return wide + first;
  for (int64_t at = 0; at < count; ++at)
    tile[at] = ids.bytes == 8 ? wide[(first + at) * ids.stride] : narrow[(first + at) * ids.stride];
  return tile;
}

Summary read_edges(EdgeList list, int64_t begin, int64_t end, uint64_t key, int32_t* packed, int64_t total) {
  uint64_t digest = 0, out_of_range = 0, loops = 0;
  int64_t src_tile[kTile], dst_tile[kTile];
  for (int64_t first = begin; first < end; first += kTile) {
    const int64_t count = std::min(kTile, end - first), place = list.first + first;
    const int64_t* src = widened(list.src, first, count, src_tile);
    const int64_t* dst = widened(list.dst, first, count, dst_tile);
    uint64_t salt = place * key;
    for (int64_t at = 0; at < count; ++at, salt += key) {
      const uint64_t s = src[at], d = dst[at];
      digest += mix((s << 32) + d + salt);
      out_of_range += (s >= uint64_t(list.src.num_nodes)) | (d >= uint64_t(list.dst.num_nodes));
      loops += s == d;
    }
    for (int64_t at = 0; packed && at < count; ++at) {
      packed[place + at] = uint64_t(src[at]) + list.src.shift;
      packed[total + place + at] = uint64_t(dst[at]) + list.dst.shift;
    }
  }
  return {digest, out_of_range, loops};
}

void edge_digest(Tensor table, int64_t key, Tensor summary, OptionalTensor packed) {
  const EdgeList* lists = data<EdgeList>(table);
  const int64_t num_lists = table.size(0), total = lists[num_lists - 1].first + lists[num_lists - 1].count;
  int32_t* packed_ids = data<int32_t>(packed);
  std::atomic<uint64_t> digest{0}, out_of_range{0}, loops{0};
  parallel_for(0, total, 1 << 16, [&](int64_t begin, int64_t end) {
    for (const EdgeList* list = lists; list < lists + num_lists; ++list) {
      const int64_t first = std::max<int64_t>(begin - list->first, 0), last = std::min(end - list->first, list->count);
      const Summary part = read_edges(*list, first, last, key, packed_ids, total);
      digest += part.digest, out_of_range += part.out_of_range, loops += part.loops;
    }
  });
  *data<Summary>(summary) = {digest, out_of_range, loops};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def("edge_digest(Tensor table, int key, Tensor(a!) summary, Tensor(b!)? packed) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) { m.impl("edge_digest", TORCH_BOX(&edge_digest)); }

}  // namespace hetkern

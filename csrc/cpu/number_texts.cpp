// Numbers the distinct texts of an Arrow column in the order of their first use.
//
// With a million distinct texts every lookup misses the cache, so lookups go in batches that prefetch.
#include <algorithm>
#include <cstring>
#include <functional>
#include <string_view>
#include <vector>

#include "cpu/common.h"

namespace hetkern {
namespace {

constexpr int64_t kBatch = 64;

// A large_string array: text i is bytes[offsets[i]:offsets[i + 1]].
struct Chunk {
  const int64_t* offsets;
  const char* bytes;
  int64_t length;
};
static_assert(sizeof(Chunk) == 3 * sizeof(int64_t));

// An open-addressing table over texts that it appends to the caller's buffers.
class Dictionary {
 public:
  Dictionary(int64_t* offsets, char* bytes) : offsets_(offsets), bytes_(bytes), slots_(1024) { offsets[0] = 0; }

  int32_t size() const { return size_; }

  void number(const std::string_view* texts, int64_t count, int32_t* codes) {
    if (2 * (size_ + count) > static_cast<int64_t>(slots_.size())) grow();
    uint32_t hashes[kBatch];
    int32_t likely[kBatch];
    for (int64_t i = 0; i < count; ++i) {
      hashes[i] = std::hash<std::string_view>()(texts[i]);
      __builtin_prefetch(&slots_[hashes[i] & mask()]);
    }
    for (int64_t i = 0; i < count; ++i) {
      likely[i] = std::max(0, probe(hashes[i], [](int32_t) { return true; }).code);
      __builtin_prefetch(offsets_ + likely[i]);
    }
    for (int64_t i = 0; i < count; ++i) __builtin_prefetch(bytes_ + offsets_[likely[i]]);
    for (int64_t i = 0; i < count; ++i) {
      Slot& slot = probe(hashes[i], [&](int32_t code) { return text(code) == texts[i]; });
      if (slot.code < 0) slot = {hashes[i], append(texts[i])};
      codes[i] = slot.code;
    }
  }

 private:
  struct Slot {
    uint32_t hash = 0;
    int32_t code = -1;
  };

  size_t mask() const { return slots_.size() - 1; }

  std::string_view text(int32_t code) const {
    return {bytes_ + offsets_[code], static_cast<size_t>(offsets_[code + 1] - offsets_[code])};
  }

  // The first slot that is empty, or that has this hash and a code that `accept` takes.
  template <typename Accept>
  Slot& probe(uint32_t hash, Accept accept) {
    for (size_t at = hash;; ++at) {
      Slot& slot = slots_[at & mask()];
      if (slot.code < 0 || (slot.hash == hash && accept(slot.code))) return slot;
    }
  }

  int32_t append(std::string_view text) {
    std::copy(text.begin(), text.end(), bytes_ + offsets_[size_]);
    offsets_[size_ + 1] = offsets_[size_] + text.size();
    return size_++;
  }

  void grow() {
    std::vector<Slot> old(2 * slots_.size());
    old.swap(slots_);
    for (const Slot& slot : old)
      if (slot.code >= 0) probe(slot.hash, [](int32_t) { return false; }) = slot;
  }

  int64_t* offsets_;
  char* bytes_;
  std::vector<Slot> slots_;
  int32_t size_ = 0;
};

// `chunks` is int64 [chunks, 3], each row a Chunk. `offsets` and `bytes` have room for every text to be distinct.
int64_t number_texts(Tensor chunks, Tensor codes, Tensor offsets, Tensor bytes) {
  Dictionary dictionary(data<int64_t>(offsets), data<char>(bytes));
  int32_t* out = data<int32_t>(codes);
  for (int64_t nth = 0; nth < chunks.numel() / 3; ++nth) {
    Chunk chunk;
    std::memcpy(&chunk, data<int64_t>(chunks) + 3 * nth, sizeof chunk);
    for (int64_t first = 0; first < chunk.length; first += kBatch) {
      const int64_t count = std::min(kBatch, chunk.length - first);
      const int64_t* ends = chunk.offsets + first;
      std::string_view texts[kBatch];
      for (int64_t i = 0; i < count; ++i) texts[i] = {chunk.bytes + ends[i], static_cast<size_t>(ends[i + 1] - ends[i])};
      dictionary.number(texts, count, out);
      out += count;
    }
  }
  return dictionary.size();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def("number_texts(Tensor chunks, Tensor(a!) codes, Tensor(b!) offsets, Tensor(c!) bytes) -> int");
}
STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) { m.impl("number_texts", TORCH_BOX(&number_texts)); }

}  // namespace hetkern

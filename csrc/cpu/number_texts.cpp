// Numbers the distinct texts of an Arrow column in the order of their first use.
//
// With a million distinct texts every lookup misses the cache, so lookups go in batches that prefetch.
#include <algorithm>
#include <cstring>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu/common.h"

namespace hetkern {
namespace {

constexpr int64_t kBatch = 256;

// A large_string array: text i is bytes[offsets[i]:offsets[i + 1]].
struct Chunk {
  const int64_t* offsets;
  const char* bytes;
  int64_t length;
};
static_assert(sizeof(Chunk) == 3 * sizeof(int64_t));

// Calls visit(at, Word{}) for words that cover so many bytes. The last word may overlap the one before.
template <typename Word = uint64_t, typename Visit>
HETKERN_INLINE void each_word(size_t size, const Visit& visit) {
  if (size >= sizeof(Word)) {
    visit(0, Word{});
    for (size_t at = sizeof(Word); at + sizeof(Word) < size; at += sizeof(Word)) visit(at, Word{});
    visit(size - sizeof(Word), Word{});
  } else if constexpr (sizeof(Word) > 1) {
    each_word<std::conditional_t<sizeof(Word) == 8, uint32_t, uint8_t>>(size, visit);
  }
}

template <typename Word>
HETKERN_INLINE uint64_t word_at(const char* from, Word word) {
  std::memcpy(&word, from, sizeof word);
  return word;
}

// Ids are short, so calls to the library's hash and memcmp would take longer than the work itself.
HETKERN_INLINE uint32_t hash_of(std::string_view text) {
  uint64_t hash = text.size();
  each_word(text.size(), [&](size_t at, auto word) {
    const auto product = static_cast<unsigned __int128>(hash + word_at(text.data() + at, word)) * 0x9E3779B97F4A7C15u;
    hash = product ^ product >> 64;
  });
  return hash;
}

HETKERN_INLINE bool same(std::string_view a, std::string_view b) {
  if (a.size() != b.size()) return false;
  uint64_t difference = 0;
  each_word(a.size(),
            [&](size_t at, auto word) { difference |= word_at(a.data() + at, word) ^ word_at(b.data() + at, word); });
  return !difference;
}

// An open-addressing table over texts that it appends to the caller's buffers.
class Dictionary {
 public:
  Dictionary(int64_t* offsets, char* bytes) : offsets_(offsets), bytes_(bytes), slots_(1024) { offsets[0] = 0; }

  int32_t size() const { return size_; }

  void number(const std::string_view* texts, int64_t count, int32_t* codes) {
    if (2 * (size_ + count) > static_cast<int64_t>(slots_.size())) grow();
    uint32_t hashes[kBatch];
    for (int64_t i = 0; i < count; ++i) {
      hashes[i] = hash_of(texts[i]);
      __builtin_prefetch(&slots_[hashes[i] & mask()]);
    }
    for (int64_t i = 0; i < count; ++i) {
      codes[i] = probe(hashes[i], [](int32_t) { return true; }).code;
      __builtin_prefetch(offsets_ + std::max(0, codes[i]));
    }
    for (int64_t i = 0; i < count; ++i) __builtin_prefetch(bytes_ + offsets_[std::max(0, codes[i])]);
    for (int64_t i = 0; i < count; ++i) {
      if (codes[i] < 0 || !same(text(codes[i]), texts[i])) {
        Slot& slot = probe(hashes[i], [&](int32_t code) { return text(code) == texts[i]; });
        if (slot.code < 0) slot = {hashes[i], append(texts[i])};
        codes[i] = slot.code;
      }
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
    const std::vector<Slot> old = std::exchange(slots_, {});
    slots_.reserve(2 * old.size());
    advise_huge_pages(slots_.data(), 2 * old.size() * sizeof(Slot));
    slots_.resize(2 * old.size());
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
      for (int64_t i = 0; i < count; ++i)
        texts[i] = {chunk.bytes + ends[i], static_cast<size_t>(ends[i + 1] - ends[i])};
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

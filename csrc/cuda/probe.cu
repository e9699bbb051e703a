// Finds out whether this library's kernels run on the card and driver at hand.
#include "cuda/common.h"

namespace hetkern {
namespace {

__global__ void probe_kernel() {}

void probe(int64_t stream) { launch(probe_kernel, 1, stream); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cuda, m) { m.def("probe(int stream) -> ()"); }
STABLE_TORCH_LIBRARY_IMPL(hetkern_cuda, CompositeExplicitAutograd, m) { m.impl("probe", TORCH_BOX(&probe)); }

}  // namespace hetkern

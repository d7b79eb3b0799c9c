// The indexer's top keys on any engine: its scores and then its top-k, a chunk of rows at a time.
#pragma once

#include "sparse/host/support.hpp"

namespace instride::sparse {

std::size_t workspace_bytes(const Support& support, const IndexerTopk& problem,
                            const DeviceFacts& device);
Status run(const Support& support, const IndexerTopk& problem, const Launch& launch);

}  // namespace instride::sparse

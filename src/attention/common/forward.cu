#include "attention/common/engines.hpp"

namespace instride::attention {

Status gpu::forward(const Problem& problem, const Launch& launch, Forward plain, Forward cached) {
  Problem p = problem;
  p.most_split_queries = most_split_queries(problem);
  if (p.most_split_queries >= max(p.queries.rows, 1)) return forward_split(p, launch);
  return (p.has_cache() ? cached : plain)(p, launch);
}

}  // namespace instride::attention

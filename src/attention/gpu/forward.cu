#include "attention/engines.hpp"
#include "attention/gpu/prepare.hpp"

namespace instride::attention {

Status gpu::forward(const Problem& problem, const Launch& launch, Forward plain, Forward cached) {
  Problem p = problem;
  p.most_split_queries = most_split_queries(problem);
  if (p.most_split_queries < p.queries.rows) return (p.has_cache() ? cached : plain)(p, launch);
  INSTRIDE_TRY(prepare(Preparation::of_forward(p), launch));
  return p.batch == 0 ? Status() : forward_split(p, launch);
}

}  // namespace instride::attention

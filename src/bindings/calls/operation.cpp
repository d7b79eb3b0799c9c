#include "bindings/calls/operation.hpp"

#include <cctype>

namespace instride::calls {
namespace {

bool is_in_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

/// Whether the `length` characters at `at` name an argument.
bool is_name(std::string_view message, std::size_t at, std::size_t length) {
  const std::string_view rest = message.substr(at + length);
  if ((at > 0 && is_in_word(message[at - 1])) || (!rest.empty() && is_in_word(rest[0]))) {
    return false;
  }
  if (message.substr(0, at).ends_with("'s ")) return false;  // As in "the indexer's loss".
  // "a" is an article too. As a name it opens a message, or comes before a tensor's description.
  return message.substr(at, length) != "a" || at == 0 || rest.starts_with(" (");
}

}  // namespace

std::string Operation::reworded(std::string message) const {
  for (const auto& [from, to] : aliases) {
    for (auto at = message.find(from); at != std::string::npos; at = message.find(from, at + 1)) {
      if (is_name(message, at, from.size())) message.replace(at, from.size(), to);
    }
  }
  return message;
}

const std::vector<Operation>& operations() {
  // Never destroyed, since a plan may outlive static objects.
  static const auto* const all = [] {
    std::vector<Operation> found;
    for (const auto family : {attention_operations, cache_operations, gemm_operations,
                              quant_operations, sparse_operations}) {
      found = joined(std::move(found), family());
    }
    return new std::vector(std::move(found));
  }();
  return *all;
}

}  // namespace instride::calls

#include "core/arguments.hpp"

#include "core/overlap.hpp"

namespace instride {

Status Arguments::check_views(Device device) const {
  for (const Argument argument : all_) {
    if (argument.tensor != nullptr) INSTRIDE_TRY(check_view(argument, device));
  }
  return {};
}

Status Arguments::check_overlap() const {
  return check_disjoint(all_.last(outputs_), all_.first(all_.size() - outputs_));
}

Status Arguments::check_buffers(Workspace workspace, std::size_t needed_bytes) const {
  for (const Argument argument : all_) {
    if (argument.tensor != nullptr) INSTRIDE_TRY(check_has_data(argument));
  }
  INSTRIDE_TRY(check_workspace(workspace, needed_bytes));
  if (workspace.bytes == 0) return {};
  const Tensor bytes = view_of(workspace);
  return check_disjoint(std::array{Argument{"workspace", bytes}}, all_);
}

bool Arguments::has_work() const {
  return std::any_of(all_.end() - outputs_, all_.end(), [](Argument output) {
    return output.tensor != nullptr && !is_empty(*output.tensor);
  });
}

}  // namespace instride

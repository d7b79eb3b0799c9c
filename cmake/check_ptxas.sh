#!/bin/sh
# Runs a compile command, and fails if ptxas reports that it serialised wgmma or ignored setmaxnreg.
# Either costs a Hopper kernel much of its speed, yet ptxas rates them below a warning.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
if printf '%s' "$output" | grep -q 'Potential Performance Loss'; then
  echo "error: ptxas serialised wgmma or ignored setmaxnreg; its message is above" >&2
  exit 1
fi
exit $status

// Passes a failure up to the caller.
#pragma once

#include <instride/core.hpp>

/// Returns from the enclosing function if `expression` gives a status that is not ok.
#define INSTRIDE_TRY(expression)                                            \
  do {                                                                      \
    if (::instride::Status tried = (expression); !tried.ok()) return tried; \
  } while (false)

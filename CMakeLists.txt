cmake_minimum_required(VERSION 3.25...3.31)
project(instride VERSION 0.1.0 LANGUAGES CXX)

set(INSTRIDE_CUDA_ARCHS "$ENV{INSTRIDE_CUDA_ARCHS}" CACHE STRING
    "CUDA targets, such as 80;90 or 8.0,9.0+PTX, or none. Empty: the visible cards', else 80;90+PTX")
foreach(switch FAMILIES ENGINES DTYPES HEAD_SIZES)
  set(INSTRIDE_${switch} "" CACHE STRING "For a partial build, the kernels to compile. Empty: all")
endforeach()
option(INSTRIDE_PYTHON "Build the Python extension" OFF)
option(INSTRIDE_GGUF_CODEBOOKS "Serve GGUF's IQ1 to IQ3, with tables from Python's gguf package"
       ${INSTRIDE_PYTHON})
option(INSTRIDE_TESTS "Build the C++ tests" OFF)
option(INSTRIDE_WERROR "Fail on warnings, serialised wgmma and ignored setmaxnreg" OFF)
option(INSTRIDE_BOUNDED_WAITS "Make the kernels' barrier waits trap instead of hanging" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/cuda_targets.cmake)
include(cmake/compilers.cmake)

# Targets are defined in subdirectories because every isolated pip build empties the top-level
# CMakeFiles folder: objects kept there would be compiled again each time.
add_subdirectory(src)
if(INSTRIDE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
include(cmake/install.cmake)

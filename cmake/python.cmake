# The extension module instride._core, made from python_sources.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${python_sources})
instride_configure_target(_core)
target_link_libraries(_core PRIVATE instride::instride)
# Frameworks load a CUDA runtime of their own. Neither copy may bind to the other's symbols.
if(LINUX)
  target_link_options(_core PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map")
endif()

install(TARGETS _core LIBRARY DESTINATION instride COMPONENT python EXCLUDE_FROM_ALL)

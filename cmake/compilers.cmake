# Compiler settings for every target of this project. None of them reaches a consumer.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(INSTRIDE_CCACHE ccache)
foreach(language CXX CUDA)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
  if(INSTRIDE_CCACHE AND NOT CMAKE_${language}_COMPILER_LAUNCHER)
    set(CMAKE_${language}_COMPILER_LAUNCHER "${INSTRIDE_CCACHE}")
  endif()
endforeach()
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

set(instride_cxx_flags -Wall -Wextra)
set(instride_cuda_flags -O3 --expt-relaxed-constexpr -Xfatbin=-compress-all
    -Xcompiler=-Wall,-Wextra)
if(INSTRIDE_WERROR)
  list(APPEND instride_cxx_flags -Werror)
  list(APPEND instride_cuda_flags --Werror=all-warnings -Xcompiler=-Werror)
  # In front of ccache, so that the output of a replayed compile is checked too.
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh "${CMAKE_CURRENT_LIST_DIR}/check_ptxas.sh")
endif()

if(instride_sass)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # CUDA::cudart_static is linked by name, for consumers.
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's CMake does not know that nvcc has C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
    list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
  endif()
endif()

function(instride_configure_target target)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/src"
                                               "${PROJECT_BINARY_DIR}/src/generated")
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${instride_cxx_flags}>"
                                           "$<$<COMPILE_LANGUAGE:CUDA>:${instride_cuda_flags}>")
endfunction()

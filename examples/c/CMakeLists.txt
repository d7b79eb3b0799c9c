# cmake -S examples/c -B build/example-c -DCMAKE_PREFIX_PATH=<where instride is installed>
# Add -DDLPACK_DIR=<the folder of dlpack.h> if it is not among the system's headers.
cmake_minimum_required(VERSION 3.25)
project(instride_c_example LANGUAGES C)

set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)

find_package(instride 0.1 REQUIRED)
find_path(DLPACK_DIR dlpack.h PATH_SUFFIXES dlpack REQUIRED)

add_executable(operations operations.c)
target_include_directories(operations SYSTEM PRIVATE "${DLPACK_DIR}")
target_link_libraries(operations PRIVATE instride::c m)
if(instride_CUDA_ARCHS)
  # Only for the example's own buffers and stream: the library holds its own runtime.
  target_compile_definitions(operations PRIVATE WITH_CUDA)
  target_link_libraries(operations PRIVATE CUDA::cudart_static)
endif()

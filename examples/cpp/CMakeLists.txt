# cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=<where instride is installed>
cmake_minimum_required(VERSION 3.25)
project(instride_example LANGUAGES CXX)

find_package(instride 0.1 REQUIRED)

foreach(example attention grouped_matmul)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE instride::instride)
  if(instride_CUDA_ARCHS)
    # Only for the example's own buffers: instride's headers include none of CUDA's.
    target_compile_definitions(${example} PRIVATE WITH_CUDA)
    target_link_libraries(${example} PRIVATE CUDA::cudart_static)
  endif()
endforeach()

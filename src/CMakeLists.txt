include("${PROJECT_SOURCE_DIR}/cmake/sources.cmake")
include("${PROJECT_SOURCE_DIR}/cmake/codebooks.cmake")
file(GLOB python_sources CONFIGURE_DEPENDS bindings/python/*.cpp bindings/xla/*.cpp)
file(GLOB c_api_sources CONFIGURE_DEPENDS bindings/c/*.cpp)

# The C API's objects go into both libraries.
add_library(instride_c_api OBJECT ${c_api_sources})
instride_configure_target(instride_c_api)
target_include_directories(instride_c_api PRIVATE "${PROJECT_SOURCE_DIR}/include")

add_library(instride STATIC ${host_sources} $<TARGET_OBJECTS:instride_c_api>)
add_library(instride::instride ALIAS instride)
instride_configure_target(instride)
target_compile_features(instride PUBLIC cxx_std_20)
target_include_directories(instride
  PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
         "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
find_package(Threads REQUIRED)
target_link_libraries(instride PRIVATE Threads::Threads)
# Otherwise GCC will not vectorise a decoder that chooses between floats. No value changes.
set_source_files_properties(gemm/cpu/baseline.cpp gemm/cpu/avx2.cpp gemm/cpu/avx512.cpp
                            PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

set(INSTRIDE_WITH_CUDA OFF)
set(INSTRIDE_WITH_SM90 OFF)
if(instride_sass)
  set(INSTRIDE_WITH_CUDA ON)
  target_link_libraries(instride PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
  if(INSTRIDE_BOUNDED_WAITS)
    target_compile_definitions(instride PRIVATE INSTRIDE_BOUNDED_WAITS)
  endif()

  set(gencode "")
  foreach(arch IN LISTS instride_sass)
    list(APPEND gencode -gencode=arch=compute_${arch},code=sm_${arch})
  endforeach()
  foreach(arch IN LISTS instride_ptx)
    list(APPEND gencode -gencode=arch=compute_${arch},code=compute_${arch})
  endforeach()
  set_source_files_properties(${portable_kernels} PROPERTIES COMPILE_OPTIONS "${gencode}")
  target_sources(instride PRIVATE ${portable_kernels})
endif()
if(90 IN_LIST instride_sass)
  set(INSTRIDE_WITH_SM90 ON)
  set_source_files_properties(${hopper_kernels} PROPERTIES
                              COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
  target_sources(instride PRIVATE ${hopper_kernels})
endif()

list(JOIN instride_sass ", " sass_targets)
list(JOIN instride_ptx ", " ptx_targets)
configure_file("${PROJECT_SOURCE_DIR}/cmake/build_config.hpp.in" generated/build_config.hpp @ONLY)

add_library(instride_c SHARED $<TARGET_OBJECTS:instride_c_api>)
add_library(instride::c ALIAS instride_c)
set_target_properties(instride_c PROPERTIES EXPORT_NAME c LINKER_LANGUAGE CXX
                      VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_include_directories(instride_c
  INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
            "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(instride_c PRIVATE instride)
if(LINUX)
  target_link_options(instride_c PRIVATE LINKER:--no-undefined
                      "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/c_exports.map")
endif()

if(INSTRIDE_PYTHON)
  include("${PROJECT_SOURCE_DIR}/cmake/python.cmake")
endif()

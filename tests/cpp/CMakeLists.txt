include(FetchContent)
include(GoogleTest)
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
FetchContent_Declare(googletest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG f8d7d77c06936315286eb55f8de22cd23c188571  # 1.14.0
  FIND_PACKAGE_ARGS 1.11 NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(instride_tests ${test_sources})
instride_configure_target(instride_tests)
target_link_libraries(instride_tests PRIVATE instride::instride GTest::gtest_main)
if(instride_sass)
  target_link_libraries(instride_tests PRIVATE CUDA::cudart_static)
endif()
gtest_discover_tests(instride_tests DISCOVERY_MODE PRE_TEST)

function(expect_output name pattern)
  add_test(NAME Build.${name} COMMAND ${ARGN})
  set_tests_properties(Build.${name} PROPERTIES PASS_REGULAR_EXPRESSION "${pattern}")
endfunction()

if(LINUX)
  expect_output(ExportsOnlyTheCApi "^(instride_[a-z_]+\n)+$"
                "${CMAKE_NM}" -D -j --defined-only $<TARGET_FILE:instride_c>)
endif()

set(targets_script -P "${PROJECT_SOURCE_DIR}/cmake/cuda_targets.cmake")
expect_output(RefusesAnUnknownTarget "\"hopper\"[ \n]+is[ \n]+not"
              "${CMAKE_COMMAND}" -DINSTRIDE_CUDA_ARCHS=80,hopper ${targets_script})
expect_output(RefusesAnOldTarget "holds 7.5"
              "${CMAKE_COMMAND}" -DINSTRIDE_CUDA_ARCHS=7.5 ${targets_script})

# The check reads ptxas's words, so these show that it still understands this toolkit's.
if(INSTRIDE_WERROR AND 90 IN_LIST instride_sass)
  foreach(fault serialised_wgmma ignored_setmaxnreg)
    expect_output(Refuses_${fault} "error: ptxas serialised wgmma or ignored setmaxnreg"
                  ${CMAKE_CUDA_COMPILER_LAUNCHER} "${CMAKE_CUDA_COMPILER}" ${instride_cuda_flags}
                  -gencode=arch=compute_90a,code=sm_90a
                  -c "${CMAKE_CURRENT_SOURCE_DIR}/ptxas/${fault}.cu" -o ${fault}.o)
  endforeach()
endif()

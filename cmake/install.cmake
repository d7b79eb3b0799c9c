# The C and C++ package: headers, both libraries, and what find_package(instride) reads.

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/instride")

configure_package_config_file(cmake/instride-config.cmake.in instride-config.cmake
                              INSTALL_DESTINATION "${package_dir}")
write_basic_package_version_file(instride-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS instride instride_c EXPORT instride-targets COMPONENT cpp)
install(DIRECTORY include/instride TYPE INCLUDE COMPONENT cpp)
install(EXPORT instride-targets NAMESPACE instride:: DESTINATION "${package_dir}" COMPONENT cpp)
install(FILES "${PROJECT_BINARY_DIR}/instride-config.cmake"
              "${PROJECT_BINARY_DIR}/instride-config-version.cmake"
        DESTINATION "${package_dir}" COMPONENT cpp)

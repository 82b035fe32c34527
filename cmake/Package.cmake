# What find_package(Tercet) needs. The wheel holds it too, under the tercet package.

include(CMakePackageConfigHelpers)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/Tercet")
configure_package_config_file(cmake/TercetConfig.cmake.in TercetConfig.cmake INSTALL_DESTINATION "${package_folder}")
write_basic_package_version_file(TercetConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/TercetConfig.cmake" "${PROJECT_BINARY_DIR}/TercetConfigVersion.cmake"
        DESTINATION "${package_folder}")
install(EXPORT TercetTargets NAMESPACE Tercet:: DESTINATION "${package_folder}")

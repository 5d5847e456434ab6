# The installed tree finds its parts by relative paths, so it can be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS flashjit EXPORT flashjit INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/flashjit TYPE INCLUDE)
install(DIRECTORY manifests DESTINATION "${CMAKE_INSTALL_DATADIR}/flashjit")

if(TARGET flashjit_llvm)
  set_target_properties(flashjit_llvm PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS flashjit_llvm LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
endif()

if(TARGET flashjit_cli)
  file(RELATIVE_PATH libraries "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  set_target_properties(flashjit_cli PROPERTIES INSTALL_RPATH "$ORIGIN/${libraries}")
  install(TARGETS flashjit_cli)
endif()

# The library's own dependencies are private, so the exported target is the whole package.
set(package "${CMAKE_INSTALL_LIBDIR}/cmake/flashjit")
install(EXPORT flashjit NAMESPACE flashjit:: FILE flashjitTargets.cmake DESTINATION "${package}")
file(CONFIGURE OUTPUT generated/flashjitConfig.cmake @ONLY
  CONTENT "include(\"\${CMAKE_CURRENT_LIST_DIR}/flashjitTargets.cmake\")\n")
# find_package is followed by a compile, so its rule is that of sources; exports.map.in has the binaries'.
write_basic_package_version_file("${PROJECT_BINARY_DIR}/generated/flashjitConfigVersion.cmake"
  COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/generated/flashjitConfig.cmake"
              "${PROJECT_BINARY_DIR}/generated/flashjitConfigVersion.cmake" DESTINATION "${package}")

set(pc_folder "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig")
file(RELATIVE_PATH prefix_from_pc "${pc_folder}" "${CMAKE_INSTALL_PREFIX}")
file(RELATIVE_PATH headers_from_pc "${pc_folder}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/flashjit.pc.in generated/flashjit.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/generated/flashjit.pc"
  DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

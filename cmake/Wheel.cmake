# What pip installs beside the Python files. The binaries lie in the package, so that they find each
# other whatever the environment's layout; the command on the path only starts the real one.
install(TARGETS flashjit LIBRARY DESTINATION flashjit)
if(TARGET flashjit_llvm)
  install(TARGETS flashjit_llvm LIBRARY DESTINATION flashjit)
else()
  message(WARNING "This wheel has no CPU back end: that needs LLVM 15 or later (llvm-19-dev).")
endif()

set_target_properties(flashjit_cli PROPERTIES INSTALL_RPATH "$ORIGIN/..")
install(TARGETS flashjit_cli RUNTIME DESTINATION flashjit/bin)
install(PROGRAMS python/launcher.py DESTINATION "${SKBUILD_SCRIPTS_DIR}" RENAME flashjit)
install(DIRECTORY manifests DESTINATION flashjit)

foreach(target flashjit flashjit_llvm flashjit_cli)
  if(TARGET ${target})
    target_sources(${target} PRIVATE "${CMAKE_CURRENT_LIST_DIR}/arc4random.c")
  endif()
endforeach()

# What pip installs beside the Python files. The binaries lie in the package, so that they find each
# other whatever the environment's layout; the command on the path only starts the real one.
install(TARGETS flashjit LIBRARY DESTINATION flashjit)
if(TARGET flashjit_llvm)
  install(TARGETS flashjit_llvm LIBRARY DESTINATION flashjit)
endif()

set_target_properties(flashjit_cli PROPERTIES INSTALL_RPATH "$ORIGIN/..")
install(TARGETS flashjit_cli RUNTIME DESTINATION flashjit/bin)
install(PROGRAMS python/launcher.py DESTINATION "${SKBUILD_SCRIPTS_DIR}" RENAME flashjit)
install(DIRECTORY manifests DESTINATION flashjit)

foreach(name fmt nlohmann_json xxhash cli11)
  install(FILES ${notice_of_${name}} DESTINATION flashjit/notices/${name})
endforeach()
set(FLASHJIT_NOTICES "" CACHE PATH "A folder with the notices of what the toolchain links in")
if(FLASHJIT_NOTICES)
  install(DIRECTORY "${FLASHJIT_NOTICES}/" DESTINATION flashjit/notices)
endif()

foreach(target flashjit flashjit_llvm flashjit_cli)
  if(TARGET ${target})
    target_sources(${target} PRIVATE "${CMAKE_CURRENT_LIST_DIR}/arc4random.c")
  endif()
endforeach()

find_package(doctest REQUIRED)

# A test's own code is not where its time goes, and doctest's macros are slow to optimise.
add_compile_options(-O0)

file(GLOB sources CONFIGURE_DEPENDS support/*.cpp)
add_library(flashjit_test_support STATIC ${sources})
target_link_libraries(flashjit_test_support PUBLIC flashjit_internal doctest::doctest)

# Builds the .cpp files of tests/<subject> into bin/test_<subject>.
function(flashjit_test_program subject)
  file(GLOB sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/tests/${subject}/*.cpp")
  add_executable(test_${subject} ${sources})
  target_link_libraries(test_${subject} PRIVATE flashjit_test_support)
endfunction()

file(GLOB subjects CONFIGURE_DEPENDS */CMakeLists.txt)
if(CMAKE_CROSSCOMPILING)
  # The others compile code as they run, or need a back end.
  list(FILTER subjects INCLUDE REGEX "/(analysis|cache|fuzz|language|runtime)/CMakeLists.txt$")
endif()
foreach(subject IN LISTS subjects)
  get_filename_component(folder "${subject}" DIRECTORY)
  add_subdirectory("${folder}")
endforeach()

# Run with -P: writes OUTPUT, a list of {name, text} pairs for every .cuh file under ROOT.
file(GLOB_RECURSE names RELATIVE "${ROOT}" "${ROOT}/*.cuh")
list(SORT names)
set(entries "")
foreach(name IN LISTS names)
  file(READ "${ROOT}/${name}" text)
  # Counting the bytes in C++ would pass Clang's limit for a constant expression.
  string(LENGTH "${text}" bytes)
  string(APPEND entries "{\"${name}\", {R\"template(${text})template\", ${bytes}}},\n")
endforeach()
file(WRITE "${OUTPUT}" "${entries}")

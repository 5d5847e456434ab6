if(TARGET flashjit_llvm)
  flashjit_test_program(cpu)
  add_test(NAME cpu COMMAND test_cpu)
endif()

flashjit_test_program(analysis)
add_test(NAME analysis COMMAND test_analysis)

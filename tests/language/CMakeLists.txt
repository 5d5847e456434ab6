flashjit_test_program(language)
add_test(NAME language COMMAND test_language)

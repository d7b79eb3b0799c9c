# Generates codebooks.hpp. The tables are ggml's, so its licence is installed beside the library.

set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated")
file(WRITE "${generated}/codebooks.hpp.new" "#define INSTRIDE_CODEBOOKS\n")
if(INSTRIDE_GGUF_CODEBOOKS)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/codebooks.py"
                          "${generated}" COMMAND_ERROR_IS_FATAL ANY)
  install(FILES "${generated}/ggml.LICENSE" DESTINATION instride COMPONENT python EXCLUDE_FROM_ALL)
  install(FILES "${generated}/ggml.LICENSE" TYPE DOC COMPONENT cpp)
endif()
file(COPY_FILE "${generated}/codebooks.hpp.new" "${generated}/codebooks.hpp" ONLY_IF_DIFFERENT)

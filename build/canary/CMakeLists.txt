# This project takes the same steps as vLLM's build, in the same order.
cmake_minimum_required(VERSION 3.26)
project(rocmbuild_canary LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_HIP_STANDARD 20)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import torch; print(torch.utils.cmake_prefix_path)"
  OUTPUT_VARIABLE torch_prefix OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(APPEND CMAKE_PREFIX_PATH "${torch_prefix}")
find_package(Torch REQUIRED)
if(NOT (HIP_FOUND OR PYTORCH_FOUND_HIP)) # From 2.12, torch no longer loads FindHIP.
  message(FATAL_ERROR "Can't find CUDA or HIP installation.")
endif()
enable_language(HIP)

Python_add_library(rocmbuild_canary MODULE WITH_SOABI libraries.hip module.cpp scale.hip)
set_target_properties(rocmbuild_canary PROPERTIES HIP_ARCHITECTURES "$ENV{PYTORCH_ROCM_ARCH}")
target_compile_definitions(rocmbuild_canary PRIVATE USE_ROCM=1)
target_link_libraries(rocmbuild_canary PRIVATE ${TORCH_LIBRARIES})
install(TARGETS rocmbuild_canary LIBRARY DESTINATION .)

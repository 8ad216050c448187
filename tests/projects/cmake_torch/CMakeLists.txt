cmake_minimum_required(VERSION 3.24...3.30)
project(cmake_torch LANGUAGES CXX CUDA)
set(CMAKE_CUDA_STANDARD 17)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Torch REQUIRED)

python_add_library(cmake_torch MODULE WITH_SOABI module.cu)
target_link_libraries(cmake_torch PRIVATE ${TORCH_LIBRARIES})
install(TARGETS cmake_torch DESTINATION .)

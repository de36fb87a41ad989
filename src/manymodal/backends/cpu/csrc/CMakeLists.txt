cmake_minimum_required(VERSION 3.18)
project(manymodal_kernels LANGUAGES NONE)

# With nothing to compile with, the package installs without these kernels. Any other failure fails the install.
macro(do_without what)
  message(WARNING "The native kernels are left out, since ${what} was not found.")
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  do_without("a working C++ compiler")
endif()
enable_language(CXX)
if(MSVC)
  do_without("GCC or Clang")
endif()
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  do_without("Python.h")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE NOSTRIP module.cpp program.cpp program_products.cpp program_sequences.cpp
                    adapters.cpp experts.cpp dispatch.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# GNU OpenMP resolves to the copy that torch has loaded, so both use the same threads. Another
# runtime would be a second copy in the process, so other compilers get plain threads.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
  endif()
endif()

function(add_instruction_set name)
  add_library(isa_${name} OBJECT isa.cpp)
  target_compile_definitions(isa_${name} PRIVATE ISA=${name})
  target_compile_options(isa_${name} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE isa_${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${avx2})
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni HAS_AVX_VNNI)  # from GCC 11 and Clang 12
  if(HAS_AVX_VNNI)
    add_instruction_set(avx_vnni ${avx2} -mavxvnni)
    target_compile_definitions(_native PRIVATE HAS_AVX_VNNI)
  endif()
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_vnni ${avx512} -mavx512vnni)
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16 -mavx512vnni)
endif()

install(TARGETS _native LIBRARY DESTINATION manymodal/backends/cpu)

# add_subdirectory(<this folder> arm_aot), then link `arm_aot`. docs/runtime.md has the rest.
cmake_minimum_required(VERSION 3.16)
project(arm_aot LANGUAGES CXX ASM)

file(GLOB sources *.cc cortex_m/*.cc cortex_m/*.S)
add_library(arm_aot STATIC ${sources})
target_include_directories(arm_aot PUBLIC ../..)
target_compile_features(arm_aot PRIVATE cxx_std_17)
target_compile_options(arm_aot PRIVATE -Os -ffp-contract=off -ffunction-sections -fdata-sections
                       "$<$<COMPILE_LANGUAGE:CXX>:-fno-exceptions;-fno-rtti>")
target_link_options(arm_aot INTERFACE -Wl,--gc-sections)

if(TARGET ethosu_core_driver)
  target_sources(arm_aot PRIVATE ethos_u/delegate.cc)
  target_link_libraries(arm_aot PRIVATE ethosu_core_driver)
endif()

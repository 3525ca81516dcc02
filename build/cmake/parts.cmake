# Split the slow sources that a patch has prepared for splitting, and compile slow sources first.

# A source that says "rocmbuild-parts: N" is compiled N more times, with ROCMBUILD_PART from 1 to N.
function(rocmbuild_add_parts target)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    # vLLM compiles converted copies, which lie in the build folder and don't exist yet.
    string(REPLACE "${CMAKE_BINARY_DIR}/" "${CMAKE_SOURCE_DIR}/" original "${source}")
    string(REGEX REPLACE "\\.hip$" ".cu" original "${original}")
    if(original STREQUAL source OR NOT EXISTS "${original}")
      continue()
    endif()
    file(STRINGS "${original}" marker REGEX "rocmbuild-parts: [0-9]+$")
    if(marker MATCHES "([0-9]+)$")
      cmake_path(GET source STEM stem)
      cmake_path(RELATIVE_PATH source BASE_DIRECTORY "${CMAKE_BINARY_DIR}/csrc" OUTPUT_VARIABLE name)
      foreach(part RANGE 1 ${CMAKE_MATCH_1})
        set(file "${CMAKE_BINARY_DIR}/parts/${stem}.${part}.hip")
        file(CONFIGURE OUTPUT "${file}" CONTENT "#define ROCMBUILD_PART ${part}\n#include \"${name}\"\n")
        target_sources(${target} PRIVATE "${file}")
      endforeach()
    endif()
  endforeach()
endfunction()

# Ninja starts with the objects that have the most steps after them, so each slow object gets one more step.
# `target` is the module itself, or an object library that the module links.
function(rocmbuild_start_first module target names)
  get_target_property(sources ${target} SOURCES)
  set(objects)
  foreach(source IN LISTS sources)
    cmake_path(GET source STEM stem)
    if(stem IN_LIST names AND source MATCHES "\\.hip$")
      cmake_path(RELATIVE_PATH source BASE_DIRECTORY "${CMAKE_BINARY_DIR}" OUTPUT_VARIABLE name)
      list(APPEND objects "${CMAKE_BINARY_DIR}/CMakeFiles/${target}.dir/${name}.o")
    endif()
  endforeach()
  if(objects)
    set(stamp "${CMAKE_BINARY_DIR}/${target}.long")
    add_custom_command(
      OUTPUT "${stamp}" DEPENDS ${objects} VERBATIM
      COMMAND ${CMAKE_COMMAND} -E touch "${stamp}" COMMENT "The long objects of ${target} are done")
    add_custom_target(${target}_long_objects DEPENDS "${stamp}")
    set_property(TARGET ${module} APPEND PROPERTY LINK_DEPENDS "${stamp}")
  endif()
endfunction()

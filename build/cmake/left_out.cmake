# Leave out the sources that the files in the project's rocmbuild-kernels folder name.

# `pattern` matches the end of a HIP source's path, less the suffix. A function that such a source
# would have defined throws `reason`.
function(rocmbuild_leave_out pattern reason)
  set_property(GLOBAL APPEND PROPERTY ROCMBUILD_LEFT_OUT_PATTERNS "${pattern}")
  set_property(GLOBAL APPEND PROPERTY ROCMBUILD_LEFT_OUT_REASONS "${reason}")
endfunction()

# Remove the left-out sources from a module and from the object libraries that it links.
function(rocmbuild_remove_sources module targets)
  get_property(patterns GLOBAL PROPERTY ROCMBUILD_LEFT_OUT_PATTERNS)
  get_property(reasons GLOBAL PROPERTY ROCMBUILD_LEFT_OUT_REASONS)
  set(listing "")
  set(objects)
  foreach(target IN LISTS targets)
    get_target_property(kept ${target} SOURCES)
    foreach(pattern reason IN ZIP_LISTS patterns reasons)
      foreach(source IN LISTS kept)
        cmake_path(ABSOLUTE_PATH source OUTPUT_VARIABLE path)
        string(REGEX REPLACE ".*/csrc/" "/" name "${path}")
        if(name MATCHES "/(${pattern})\\.hip$")
          list(REMOVE_ITEM kept "${source}")
          string(APPEND listing "${path}\t${reason}\n")
        endif()
      endforeach()
    endforeach()
    set_property(TARGET ${target} PROPERTY SOURCES ${kept})
    list(APPEND objects "$<TARGET_OBJECTS:${target}>")
  endforeach()
  if(listing)
    set(file "${CMAKE_BINARY_DIR}/${module}.left-out")
    file(WRITE "${file}" "${listing}")
    list(GET ROCMBUILD_LAUNCHER 0 python)
    add_custom_command(
      TARGET ${module} PRE_LINK VERBATIM COMMAND_EXPAND_LISTS
      COMMAND "${python}" -ES "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/make_stubs.py"
              "${file}" "${CMAKE_NM}" "${CMAKE_CXX_COMPILER}" ${objects})
    target_link_options(${module} PRIVATE "${file}.o")
  endif()
endfunction()

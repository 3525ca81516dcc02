# Included after project() in the canary and in vLLM, so that both are built the same way.

include(${CMAKE_CURRENT_LIST_DIR}/left_out.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/parts.cmake)

# Send every compile in and below a folder through the launcher, and have each link list its inputs.
function(rocmbuild_use_launcher folder)
  get_directory_property(targets DIRECTORY "${folder}" BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(NOT type MATCHES "^(UTILITY|INTERFACE_LIBRARY)$")
      foreach(language C CXX HIP)
        set_property(TARGET ${target} PROPERTY ${language}_COMPILER_LAUNCHER "${ROCMBUILD_LAUNCHER}")
      endforeach()
      # A Ninja job pool would fix the number of jobs for as long as the build folder exists.
      set_property(TARGET ${target} PROPERTY JOB_POOL_COMPILE)
      set_property(TARGET ${target} APPEND PROPERTY LINK_OPTIONS "LINKER:--dependency-file=${target}.linked")
    endif()
  endforeach()
  get_directory_property(below DIRECTORY "${folder}" SUBDIRECTORIES)
  foreach(one IN LISTS below)
    rocmbuild_use_launcher("${one}")
  endforeach()
endfunction()

# Set `result` to a module and the object libraries that it links.
function(rocmbuild_with_object_libraries result module)
  get_target_property(libraries ${module} LINK_LIBRARIES)
  set(found ${module})
  foreach(library IN LISTS libraries)
    if(TARGET "${library}")
      get_target_property(type ${library} TYPE)
      if(type STREQUAL "OBJECT_LIBRARY")
        list(APPEND found ${library})
      endif()
    endif()
  endforeach()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

function(rocmbuild_finish)
  # clang derives a translation unit's id from absolute paths, and writes it into symbol names.
  if(CMAKE_HIP_COMPILE_OBJECT)
    string(REPLACE "<FLAGS>" "<FLAGS> -cuid=<OBJECT>" rule "${CMAKE_HIP_COMPILE_OBJECT}")
    set(CMAKE_HIP_COMPILE_OBJECT "${rule}" PARENT_SCOPE)
  endif()

  # torch loads FindHIP, which sends HIP links through a helper script that Debian doesn't ship.
  # The compiler can link HIP objects itself, with every ROCm layout.
  set(CMAKE_HIP_CREATE_SHARED_MODULE
      "<CMAKE_HIP_COMPILER> -fPIC -shared <LANGUAGE_COMPILE_FLAGS> <LINK_FLAGS> -o <TARGET> <OBJECTS> <LINK_LIBRARIES>"
      PARENT_SCOPE)

  # The launcher has to know every folder in which a header could appear.
  file(WRITE "${CMAKE_BINARY_DIR}/compiler-includes.txt"
       "${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES};${CMAKE_HIP_IMPLICIT_INCLUDE_DIRECTORIES}")
  rocmbuild_use_launcher("${CMAKE_SOURCE_DIR}")

  get_directory_property(targets BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(type STREQUAL "MODULE_LIBRARY")
      if(ROCMBUILD_SPEED_UPS)
        rocmbuild_with_object_libraries(members ${target})
        rocmbuild_remove_sources(${target} "${members}")
        foreach(member IN LISTS members)
          rocmbuild_add_parts(${member})
          rocmbuild_start_first(${target} ${member} "${ROCMBUILD_LONG_OBJECTS}")
        endforeach()
      endif()
      # AMD's clang adds its own folders to RUNPATH. Only rocmbuild's relative entries may stay.
      add_custom_command(
        TARGET ${target} POST_BUILD VERBATIM
        COMMAND ${CMAKE_COMMAND} -DLIBRARY=$<TARGET_FILE:${target}>
                -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/relative_runpath.cmake)
    endif()
  endforeach()
endfunction()

if(CMAKE_CURRENT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR)
  file(GLOB rocmbuild_choices "${CMAKE_SOURCE_DIR}/rocmbuild-kernels/*.cmake")
  foreach(rocmbuild_choice IN LISTS rocmbuild_choices)
    include("${rocmbuild_choice}")
  endforeach()
  cmake_language(DEFER CALL rocmbuild_finish)
endif()

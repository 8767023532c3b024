# Turns the lines of src/operators.cmake into the catalog, and into each device's list of kernel files.

function(tenon_operator name struct header)
  cmake_parse_arguments(PARSE_ARGV 3 files "" "" "CPU;GPU;EXTRA")
  if(files_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "${name}: ${files_UNPARSED_ARGUMENTS} must come after CPU, GPU or EXTRA")
  endif()
  set_property(GLOBAL APPEND_STRING PROPERTY TENON_OPERATOR_INCLUDES "#include \"ops/${header}\"\n")
  set_property(GLOBAL APPEND_STRING PROPERTY TENON_OPERATOR_CHECKS "static_assert(${struct}::kName == \"${name}\");\n")
  set_property(GLOBAL APPEND PROPERTY TENON_OPERATOR_STRUCTS ${struct})
  tenon_keeps(is_kept 0 native ${name})
  foreach(kind CPU GPU EXTRA)
    set_property(GLOBAL APPEND PROPERTY TENON_LISTED_${kind} ${files_${kind}})
    if(is_kept)
      set_property(GLOBAL APPEND PROPERTY TENON_KEPT_${kind} ${files_${kind}})
    endif()
  endforeach()
endfunction()

# Writes the file that defines what ops/catalog.h declares, and appends it to the list `sources`.
function(tenon_add_catalog sources)
  get_property(includes GLOBAL PROPERTY TENON_OPERATOR_INCLUDES)
  get_property(checks GLOBAL PROPERTY TENON_OPERATOR_CHECKS)
  get_property(structs GLOBAL PROPERTY TENON_OPERATOR_STRUCTS)
  list(JOIN structs ", " structs)
  configure_file(${PROJECT_SOURCE_DIR}/src/ops/catalog.cpp.in ${PROJECT_BINARY_DIR}/generated/catalog.cpp @ONLY)
  set(${sources} ${${sources}} ${PROJECT_BINARY_DIR}/generated/catalog.cpp PARENT_SCOPE)
endfunction()

# Drops from the list `sources` the trimmed files of providers/<space>/ that are listed under the keywords that follow.
# Appends the file that defines add_listed_kernels().
function(tenon_list_kernels sources space)
  set(declarations "")
  set(calls "")
  foreach(kind ${ARGN})
    get_property(listed GLOBAL PROPERTY TENON_LISTED_${kind})
    get_property(kept GLOBAL PROPERTY TENON_KEPT_${kind})
    list(REMOVE_DUPLICATES listed)
    foreach(file ${listed})
      set(path ${PROJECT_SOURCE_DIR}/src/providers/${space}/${file})
      if(NOT path IN_LIST ${sources})
        message(FATAL_ERROR "src/operators.cmake lists ${path}, which is no source file")
      endif()
      cmake_path(GET file STEM stem)
      if(NOT file IN_LIST kept)
        list(REMOVE_ITEM ${sources} ${path})
        string(APPEND declarations "void add_${stem}(Registry&) {}\n")
      else()
        string(APPEND declarations "void add_${stem}(Registry&);\n")
      endif()
      if(NOT kind STREQUAL "EXTRA")
        string(APPEND calls "  add_${stem}(registry);\n")
      endif()
    endforeach()
  endforeach()
  set(output ${PROJECT_BINARY_DIR}/generated/${space}_kernels.cpp)
  file(CONFIGURE OUTPUT ${output} @ONLY CONTENT [[
namespace tenon {
class Registry;
namespace @space@ {
@declarations@
void add_listed_kernels(Registry& registry) {
@calls@}
}
}
]])
  set(${sources} ${${sources}} ${output} PARENT_SCOPE)
endfunction()

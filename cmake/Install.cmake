include(CMakePackageConfigHelpers)

get_property(modules GLOBAL PROPERTY TENON_MODULES)
install(TARGETS tenon EXPORT TenonTargets)
install(TARGETS ${modules} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(FILES ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/tenon_manifest.json DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(DIRECTORY include/tenon DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(TENON_PYTHON)
  # These are compiled on first use, against the user's PyTorch.
  install(DIRECTORY src/providers/aten src/providers/flash_attn DESTINATION sources/providers)
endif()

# A wheel carries Highway, so that it runs on a machine that lacks it.
get_target_property(highway_type hwy::hwy TYPE)
if(SKBUILD AND highway_type STREQUAL "SHARED_LIBRARY")
  install(FILES $<TARGET_FILE:hwy::hwy> DESTINATION ${CMAKE_INSTALL_LIBDIR} RENAME $<TARGET_SONAME_FILE_NAME:hwy::hwy>)
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Tenon)
install(EXPORT TenonTargets NAMESPACE Tenon:: FILE TenonConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(TenonConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/TenonConfigVersion.cmake DESTINATION ${package_dir})

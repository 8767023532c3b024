file(GLOB core_sources CONFIGURE_DEPENDS core/*.cpp ops/*.cpp plan/*.cpp models/*.cpp engine/*.cpp)
add_library(tenon SHARED ${core_sources})
add_library(Tenon::tenon ALIAS tenon)
tenon_configure(tenon)
target_compile_features(tenon PUBLIC cxx_std_20)
target_compile_options(tenon PRIVATE -fno-semantic-interposition)
target_include_directories(tenon PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(tenon PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB cpu_sources CONFIGURE_DEPENDS providers/cpu/*.cpp)
tenon_add_module(cpu ${cpu_sources})
target_link_libraries(tenon_cpu PRIVATE hwy::hwy)
# The kernels keep vectors in arrays, which rules out scalable targets. The others are not worth their compile time.
target_compile_definitions(tenon_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
# Vectors load memory as other types.
target_compile_options(tenon_cpu PRIVATE -fno-strict-aliasing)

if(TENON_HAS_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS providers/cuda/*.cpp providers/cuda/*.cu)
  tenon_add_module(cuda ${cuda_sources})
  target_link_libraries(tenon_cuda PRIVATE CUDA::cudart_static CUDA::cublasLt)
  # Beside a wheel, NVIDIA's own Python packages can supply cuBLASLt.
  set_property(TARGET tenon_cuda APPEND PROPERTY INSTALL_RPATH
    ${CUDAToolkit_LIBRARY_DIR} $ORIGIN/../../nvidia/cu${CUDAToolkit_VERSION_MAJOR}/lib)
endif()

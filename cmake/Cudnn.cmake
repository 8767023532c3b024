# cuDNN, from the toolkit, the system or NVIDIA's Python package, and its header-only frontend, likewise.
set(TENON_CUDNN AUTO CACHE STRING "Build the cuDNN module: ON, OFF, or AUTO for when cuDNN and its frontend are found")
if(NOT TENON_HAS_CUDA OR NOT TENON_CUDNN)
  return()
endif()

find_program(TENON_PACKAGES_PYTHON NAMES ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/.venv/bin/python python3)
execute_process(COMMAND ${TENON_PACKAGES_PYTHON} -c "import sys; print(*sys.path[1:], sep=';', end='')"
  OUTPUT_VARIABLE packages ERROR_QUIET)
find_path(TENON_CUDNN_FRONTEND cudnn_frontend.h HINTS ${packages} PATH_SUFFIXES include)
find_path(TENON_CUDNN_HEADERS cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${packages} PATH_SUFFIXES nvidia/cudnn/include)
find_library(TENON_CUDNN_LIBRARY libcudnn.so.9 HINTS ${TENON_CUDNN_HEADERS}/../lib ${CUDAToolkit_LIBRARY_DIR})

if(TENON_CUDNN_FRONTEND AND TENON_CUDNN_HEADERS AND TENON_CUDNN_LIBRARY)
  set(TENON_HAS_CUDNN ON)
elseif(NOT TENON_CUDNN STREQUAL "AUTO")
  message(FATAL_ERROR "cuDNN 9 or its frontend was not found: "
    "pip install nvidia-cudnn-cu${CUDAToolkit_VERSION_MAJOR} nvidia-cudnn-frontend==1.18.0")
endif()

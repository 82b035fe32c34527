# Sets `result` to the folder of a Python package, without importing it; to nothing if it is not installed.
function(tercet_find_python_package result package)
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

# Only Highway's headers are used, so nothing built here needs it at run time.
macro(tercet_find_highway)
  find_path(TERCET_HIGHWAY_INCLUDE_DIR hwy/highway.h DOC "The folder that holds hwy/highway.h")
  if(NOT TERCET_HIGHWAY_INCLUDE_DIR)
    message(STATUS "Tercet: Google Highway is not installed, so its headers are downloaded. To avoid that, install it "
                   "(libhwy-dev on Debian and Ubuntu) or set TERCET_HIGHWAY_INCLUDE_DIR.")
    include(FetchContent)
    FetchContent_Declare(highway GIT_REPOSITORY https://github.com/google/highway.git GIT_TAG 1.0.3 GIT_SHALLOW ON
                                 SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(highway)
    set(TERCET_HIGHWAY_INCLUDE_DIR "${highway_SOURCE_DIR}")
  endif()
endmacro()

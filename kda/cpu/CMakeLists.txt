target_sources(tercet_kda PRIVATE cpu.cpp kernels.cpp plan.cpp threads.cpp)
target_include_directories(tercet_kda SYSTEM PRIVATE "${TERCET_HIGHWAY_INCLUDE_DIR}")
target_link_libraries(tercet_kda PRIVATE ${CMAKE_DL_LIBS})

# A compiler that fuses multiplies and adds as it likes could round a column differently in tiles of different widths,
# and the result would then depend on the number of threads.
set_source_files_properties(kernels.cpp TARGET_DIRECTORY tercet_kda
                            PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;-fno-math-errno")

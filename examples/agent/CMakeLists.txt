cmake_minimum_required(VERSION 3.25)
project(TercetAgentExample LANGUAGES CXX)

find_package(TercetAgent REQUIRED)

add_executable(valve valve.cpp)
target_link_libraries(valve PRIVATE Tercet::agent)

cmake_minimum_required(VERSION 3.25)
project(TercetExample LANGUAGES CXX)

find_package(Tercet REQUIRED)

add_executable(recall recall.cpp)
target_link_libraries(recall PRIVATE Tercet::kda)

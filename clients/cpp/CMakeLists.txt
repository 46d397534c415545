# Use it with add_subdirectory(), and link your program to external_env::client.
cmake_minimum_required(VERSION 3.16)
project(external_env_client LANGUAGES CXX)

find_package(CURL 7.62 REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)
find_package(Threads REQUIRED)

add_library(external_env_client client.cpp transport.cpp)
add_library(external_env::client ALIAS external_env_client)
target_compile_features(external_env_client PUBLIC cxx_std_17)
target_include_directories(external_env_client PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(external_env_client
  PUBLIC nlohmann_json::nlohmann_json
  PRIVATE CURL::libcurl Threads::Threads $<$<PLATFORM_ID:Windows>:ws2_32>)
set_target_properties(external_env_client PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON)

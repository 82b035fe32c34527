find_package(LibArchive REQUIRED)

tercet_sandbox_part(image
  SOURCES apt.cpp archive.cpp base_image.cpp blob_store.cpp build_context.cpp copy_archive.cpp dockerfile.cpp
          dockerfile_text.cpp documents.cpp erofs_writer.cpp file_tree.cpp guest_system.cpp image_choice.cpp
          image_store.cpp kernel.cpp layer.cpp local_image.cpp recipe.cpp reference.cpp registry.cpp spool.cpp workspace.cpp
  LIBRARIES tercet_sandbox_os LibArchive::LibArchive nlohmann_json::nlohmann_json)

tercet_sandbox_test(image
  SOURCES image_disk_test.cpp image_kernel_test.cpp image_local_test.cpp image_recipe_test.cpp image_registry_test.cpp
          image_support.cpp image_tree_test.cpp
  LIBRARIES tercet_sandbox_image)

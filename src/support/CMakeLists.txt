target_sources(moiety_core PRIVATE draft.cpp files.cpp paths.cpp)

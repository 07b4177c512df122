target_sources(moiety_core PRIVATE backend.cpp profile_backend.cpp)

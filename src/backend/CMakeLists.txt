target_sources(moiety_core PRIVATE profile_backend.cpp)

target_sources(moiety_core PRIVATE cost.cpp launch.cpp planner.cpp profiles.cpp refusals.cpp small_batch.cpp tactic.cpp wgrad.cpp)

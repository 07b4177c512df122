file(GLOB_RECURSE families CONFIGURE_DEPENDS families/*.cpp)
target_sources(moiety_core PRIVATE cost.cpp fp8.cpp launch.cpp logits.cpp planner.cpp profiles.cpp refusals.cpp
                                   source.cpp standing.cpp tma_operands.cpp tma_wgrad.cpp wgrad.cpp ${families})

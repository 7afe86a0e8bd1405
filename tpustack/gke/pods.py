from tpustack.config.pods import Surroundings

__all__ = ["Surroundings"]

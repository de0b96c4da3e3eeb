"""The packaged configs. This file lets them be found as `trainer.configs`."""

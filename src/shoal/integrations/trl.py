"""TRL's trainers, on the whole-batch loop.

Each takes TRL's arguments, and `shard` and `skip_padding` as `Trainer` does. For any other of TRL's
trainers, inherit from both in the same way.
"""

from shoal.compat.trl import require_private_names
from shoal.integrations.extras import needs_extra

with needs_extra("trl"):
    import trl

from shoal.integrations.transformers import Trainer
from shoal.integrations.trl_rewards import by_group as by_group

require_private_names()


class SFTTrainer(Trainer, trl.SFTTrainer):
    """`trl.SFTTrainer`, with the work divided among replicas."""


class DPOTrainer(Trainer, trl.DPOTrainer):
    """`trl.DPOTrainer`. The reference model is divided too."""


class KTOTrainer(Trainer, trl.KTOTrainer):
    """`trl.KTOTrainer`. The reference model is divided too."""


class RewardTrainer(Trainer, trl.RewardTrainer):
    """`trl.RewardTrainer`, with the work divided among replicas."""


class GRPOTrainer(Trainer, trl.GRPOTrainer):
    """`trl.GRPOTrainer`. Each completion is scored once: on the chief, or `by_group`."""


class RLOOTrainer(Trainer, trl.RLOOTrainer):
    """`trl.RLOOTrainer`. Each completion is scored once: on the chief, or `by_group`."""


class DistillationTrainer(Trainer, trl.DistillationTrainer):
    """`trl.DistillationTrainer`. The teachers are divided too."""

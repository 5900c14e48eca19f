"""Simulated poisoning, to test defences against. Give one to any builder as `attack=`.

The clients whose setting `hostile` is true carry it out. The `train` metric `hostile_clients` counts them.
"""

from fedtypes.algorithms.attacks.attack import Attack, ColludingAttack
from fedtypes.algorithms.attacks.backdoor import Backdoor, ModelReplacement
from fedtypes.algorithms.attacks.untargeted import (
    ALittleIsEnough,
    GaussianNoise,
    InnerProductManipulation,
    LabelFlip,
    SignFlip,
)

__all__ = [
    "ALittleIsEnough",
    "Attack",
    "Backdoor",
    "ColludingAttack",
    "GaussianNoise",
    "InnerProductManipulation",
    "LabelFlip",
    "ModelReplacement",
    "SignFlip",
]

"""The `cnn` workload from a PyTorch module with a custom forward. Usage: converted_torch.py cnn [ROUNDS]"""

import numpy as np
import torch
import torch.nn.functional as F
from workloads import from_command_line, report, time_rounds

import fedtypes as ft

workload, rounds = from_command_line()
if workload.name != "cnn":
    raise SystemExit("this runner has only the workload `cnn`")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(1, 32, 5, padding=2)
        self.head = torch.nn.Linear(32 * 14 * 14, workload.classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv(x)), 2)
        return self.head(x.view(x.size(0), -1))


def to_torch_layout(kernel, conv_bias, head, head_bias):
    head = head.reshape(14, 14, 32, -1).transpose(3, 2, 0, 1).reshape(workload.classes, -1)
    return kernel.transpose(3, 2, 0, 1), conv_bias, head, head_bias


def to_keras_layout(kernel, conv_bias, head, head_bias):
    head = head.reshape(-1, 32, 14, 14).transpose(2, 3, 1, 0).reshape(-1, workload.classes)
    return kernel.transpose(2, 3, 1, 0), conv_bias, head, head_bias


module = Net()
initial = map(torch.tensor, to_torch_layout(*workload.initial_weights()))
module.load_state_dict(dict(zip(module.state_dict(), initial)))
clients = [
    ft.Dataset.from_tensor_slices({"x": np.moveaxis(x, -1, 1).copy(), "y": y}).batch(workload.batch_size)
    for x, y in workload.client_examples()
]
model = ft.learning.from_torch_module(module, clients[0].element_type, torch.nn.CrossEntropyLoss())
if not model.converted:
    raise SystemExit(model.description)
process = ft.algorithms.build_weighted_fed_avg(
    model, ft.learning.optimizers.build_sgdm(workload.learning_rate)
)
seconds, state = time_rounds(lambda state: process.next(state, clients).state, process.initialize(), rounds)
report("fedtypes-from-torch", workload, seconds, to_keras_layout(*process.get_model_weights(state).trainable))

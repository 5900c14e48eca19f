"""The order in which devices take clients."""

import numpy as np

import fedtypes as ft
from fedtypes.runtime.cpu.native import abi
from fedtypes.runtime.cpu.vm.clients import Round
from tests.runtime.rounds import ROWS, WEIGHTS, train


def test_devices_start_with_the_longest_clients(monkeypatch):
    lengths, orders = np.array([4, 12, 8, 400, 16, 120]), []

    def work(self, group_size, work=Round._work):
        orders.append(self.accumulators.schedule[abi.ORDER :][: len(lengths)].copy())
        work(self, group_size)

    clients = [ft.Dataset.from_tensor_slices(ROWS[:n]).batch(4) for n in lengths]
    with ft.LocalExecutor(devices=2):
        train(WEIGHTS, 0.01, clients)  # A dataset's length is known once a round has opened it.
        monkeypatch.setattr(Round, "_work", work)
        train(WEIGHTS, 0.01, clients)
    assert lengths[orders[0]].tolist() == [400, 120, 16, 12, 8, 4]

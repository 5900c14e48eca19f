"""The definitions that `version_1.lock` was written for."""

import fedtypes as ft


@ft.federated_computation
def initialize():
    return ft.federated_value({"total": 0.0}, ft.SERVER)


@ft.federated_computation(initialize.type_signature.result, "{float32*}@CLIENTS")
def add(state, readings):
    return ft.federated_zip({"total": ft.federated_sum(ft.sequence_sum(readings))})


process = ft.IterativeProcess(initialize, add)

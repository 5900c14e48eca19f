"""The CPU compiler: its passes in order, and what runs them."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from fedtypes.runtime.backend import Unit
from fedtypes.runtime.cpu.assembly.assembler import assemble
from fedtypes.runtime.cpu.ir.printer import format_block
from fedtypes.runtime.cpu.ir.statements import Block, Statement
from fedtypes.runtime.cpu.lowering import convolution
from fedtypes.runtime.cpu.lowering.programs import Module, lower_unit
from fedtypes.runtime.cpu.passes.dce import dce
from fedtypes.runtime.cpu.passes.fusion import fuse
from fedtypes.runtime.cpu.passes.in_place import scatter_in_place, update_in_place
from fedtypes.runtime.cpu.passes.licm import licm
from fedtypes.runtime.cpu.passes.microbatching.split import microbatch
from fedtypes.runtime.cpu.passes.packing import pack_factors
from fedtypes.runtime.cpu.passes.rematerialization import rematerialize
from fedtypes.runtime.cpu.passes.result_reuse import reuse_results
from fedtypes.runtime.cpu.passes.scheduling import schedule
from fedtypes.runtime.cpu.passes.weight_sharding import shard_weights
from fedtypes.runtime.cpu.vm.program import Options
from fedtypes.runtime.memo import once
from fedtypes.runtime.passes.cse import cse
from fedtypes.runtime.passes.expansion import expand
from fedtypes.runtime.passes.low_rank import reduce_from_factors
from fedtypes.runtime.passes.manager import Pass, format_graphs, graph_pass, run_passes
from fedtypes.runtime.passes.map_fusion import fuse_maps
from fedtypes.runtime.passes.scan_hoisting import hoist_from_scans
from fedtypes.runtime.passes.sparse_update import sparsify_updates
from fedtypes.runtime.passes.sum_factoring import factor_sums


def _loop_pass(name: str, rewrite: Callable[[Block, Options], Iterable[Statement]]) -> Pass:
    return Pass(
        name, lambda module, options: attrs.evolve(module, block=tuple(rewrite(module.block, options)))
    )


PASSES = (
    graph_pass("expansion", lambda graph: expand(graph, convolution.EXPANSIONS)),
    graph_pass("map_fusion", fuse_maps),
    graph_pass("sum_factoring", factor_sums),
    graph_pass("cse", cse),
    graph_pass("scan_hoisting", hoist_from_scans),
    graph_pass("low_rank", reduce_from_factors),
    graph_pass("sparse_update", sparsify_updates),
    Pass("lowering", lambda unit, options: lower_unit(unit)),
    _loop_pass("dce", lambda block, options: dce(block)),
    _loop_pass("scatter_in_place", lambda block, options: scatter_in_place(block)),
    _loop_pass("licm", lambda block, options: licm(block)),
    _loop_pass("fusion", lambda block, options: dce(tuple(fuse(block)))),
    _loop_pass("update_in_place", lambda block, options: update_in_place(block)),
    _loop_pass("scheduling", lambda block, options: schedule(block)),
    _loop_pass("rematerialization", lambda block, options: dce(tuple(rematerialize(block)))),
    _loop_pass("microbatching", lambda block, options: microbatch(block)),
    _loop_pass(
        "weight_sharding",
        lambda block, options: shard_weights(block, options.threads if options.is_mesh else 1),
    ),
    _loop_pass("packing", pack_factors),
    Pass("result_reuse", lambda x, options: attrs.evolve(x, block=tuple(reuse_results(x.block, x.results)))),
)


def compiled(unit: Unit, options: Options) -> Any:
    """The `LocalProgram` of a graph, or the `ClientProgram` of a stage. It is made once."""

    def make() -> Any:
        module: Module = run_passes(PASSES, unit, options)
        return module.link(assemble(module.block, options))

    return once(unit, options, make)


def ir(unit: Unit, options: Options, after: str | None) -> str:
    found = run_passes(PASSES, unit, options, after)
    return format_block(found.block) if isinstance(found, Module) else format_graphs(found)

"""Compiles `source/` into one object file on stdout. It runs as a process of its own."""

import sys

import numba
from llvmlite import binding

from restore_cli.kernels import target
from restore_cli.kernels.source import (
    convolution,
    deformable,
    gradients,
    taylor,
    transformer,
    window,
)

KERNELS = (
    convolution.convolve,
    convolution.winograd,
    deformable.deformable_embedding,
    gradients.winograd_gradient,
    taylor.taylor_scan,
    taylor.taylor_mix,
    transformer.project,
    transformer.channel_scan,
    transformer.feed_forward,
    window.window_attention,
)


def build(chosen: target.Target) -> bytes:
    """Numba only translates. Its modules are joined and optimised once, which is much quicker,
    and leaves code that needs neither Python nor Numba's runtime."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(chosen.triple).create_target_machine(
        cpu=chosen.cpu, features=chosen.features, opt=3, jit=True
    )
    joined, exported = binding.parse_assembly(""), {}
    joined.triple, joined.data_layout = chosen.triple, str(machine.target_data)
    for kernel in KERNELS:
        signature = numba.int64(*[numba.int64] * kernel.__code__.co_argcount)
        compiled = numba.cfunc(signature, error_model="numpy", _nrt=False)(kernel)
        module = binding.parse_assembly(compiled.inspect_llvm())
        module.triple, module.data_layout = joined.triple, joined.data_layout
        joined.link_in(module)
        exported[compiled.native_name] = target.PREFIX + kernel.__name__
    for value in [*joined.functions, *joined.global_variables]:
        if value.name in exported:
            value.name = exported[value.name]
        elif not value.is_declaration:
            value.linkage = "internal"
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(joined, passes)
    needed = (f.name for f in joined.functions if f.is_declaration)
    if foreign := [name for name in needed if not name.startswith("llvm.")]:
        raise RuntimeError(f"the kernels call {', '.join(foreign)}")
    return bytes(machine.emit_object(joined))


if __name__ == "__main__":
    sys.stdout.buffer.write(build(target.being_compiled()))

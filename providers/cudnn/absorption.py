"""A convolution and its epilogue as one call."""

from __future__ import annotations

from hybrid.provider import Epilogue, Kernel, Operation
from hybrid.providers import epilogues
from hybrid.providers.cudnn import expansion, kernels
from hybrid.providers.cudnn.reference import ACTIVATIONS
from hybrid.providers.epilogues import Unfit
from hybrid.providers.staging import Stage


def convolution(operation: Operation, epilogue: Epilogue) -> Operation:
    from hybrid.providers.cudnn import conv2d  # the package imports its provider first

    options, window, out = operation.options, operation.options["window"], epilogue.out
    if options["activation"] is not None:
        raise Unfit("the convolution has an activation already")
    if epilogue.scale != 1:
        raise Unfit("cuDNN does not scale a convolution")
    if out.dtype != operation["out"].dtype:
        raise Unfit(f"cuDNN has no convolution of {operation['x'].dtype} into {out.dtype}")
    epilogues.require_exact("cuDNN", epilogue.addends, out.dtype)
    own = (operation[name] if name in operation else None for name in ("bias", "residual"))
    bias, residual = epilogues.share_out("cuDNN", epilogue, 1, *own)
    fused = conv2d(
        *(operation["x"], operation["w"], out),
        bias=bias,
        residual=residual,
        activation=epilogues.activation_for("cuDNN", epilogue, ACTIVATIONS),
        stride=window.stride,
        padding=window.before if window.before == window.after else "same",
        dilation=window.dilation,
        groups=options["groups"],
        tf32=options["tf32"],
    )
    steps = expansion.conv2d(Stage(fused))
    for step in steps:
        if isinstance(step, Kernel) and step.function is kernels.finish:
            raise Unfit(f"it would still leave {step.purpose}")
    epilogues.require_no_new_pass("cuDNN", out.size, expansion.conv2d(Stage(operation)), steps)
    return fused

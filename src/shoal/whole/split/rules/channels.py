"""Layers that treat groups of channels apart, on tensors whose rows have been folded into those.

`instance_norm` is a `batch_norm` of one row that has every row's channels. A convolution with
weights of its own for each row, as in StyleGAN2, is likewise given a group for each.
"""

from typing import Any

from torch import Tensor

from shoal.whole.split.operand import Split
from shoal.whole.split.rules import layers
from shoal.whole.split.rules.call import OpCall, require, rule_for
from shoal.whole.split.storage import image_order

_IMAGES = ("input", "grad_out", "grad_output")  # Other operands have their channels first.


def _by_groups(call: OpCall, groups: int) -> Any:
    """Each replica takes whole groups, of the image's channels and of every other operand's."""
    image = call["input"]
    require(isinstance(image, Split) and image.split_axis == 1)
    call.follow(image)
    width = image.shape[1] // groups
    require(all(size and not size % width for size in call.sizes))
    shares = [size // width for size in call.sizes]
    own = shares[call.communicator.rank]

    def sizes_of(length: int) -> tuple[int, ...]:
        return tuple(share * length // groups for share in shares)

    def part(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        axis = int(name in _IMAGES)
        require(value.ndim > axis and not value.shape[axis] % groups)
        return call.part(value, axis, sizes_of(value.shape[axis]))

    def split(result: Tensor, axis: int) -> Any:
        order = image_order(call.tensors, any) if result.ndim == image.ndim else None
        return image.new_split(result, axis, sizes_of(result.shape[axis] // own * groups), order)

    given = {name: part(name, value) for name, value in call.given.items()}
    if "groups" in given:
        given["groups"] = own
    if given.get("bias_sizes"):
        given["bias_sizes"] = [length * own // groups for length in given["bias_sizes"]]
    if isinstance(results := call.op(**given), Tensor):
        return split(results, 1)
    wanted = zip(results, (1, 0, 0), call["output_mask"] or [True] * 3, strict=True)
    return tuple(split(each, axis) if is_wanted else None for each, axis, is_wanted in wanted)


@rule_for("convolution", backward=True)
def convolution(call: OpCall) -> Any:
    if isinstance(call["input"], Split) and call["input"].split_axis == 1:
        return _by_groups(call, call["groups"])
    return layers.by_rows(call, 0, image_order(call.tensors, any))


@rule_for("native_batch_norm", backward=True)
def batch_norm(call: OpCall) -> Any:
    """In training it goes by channels. With fixed statistics, as in a frozen network, by rows."""
    if call["training"] or call["train"]:
        return _by_groups(call, call["input"].shape[1])
    order = image_order(call.tensors, any)
    if "output_mask" in call.given:
        return layers.by_rows(call, 0, order)
    require(call.lead_name == "input" and call.lead.split_axis == 0)
    output, *statistics = call.run(lambda name, _: 0 if name == "input" else None)
    return call.split(output, 0, order), *statistics

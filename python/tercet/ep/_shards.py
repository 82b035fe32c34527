"""A rank's experts in a state dict. DTensor is imported late, since that takes a second."""

from torch import Tensor

from tercet.ep._group import Group


def as_shard(own: Tensor, experts: int, group: Group) -> Tensor:
    from torch import Size
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    if own.is_meta:
        return own
    mesh = DeviceMesh.from_group(group.process_group, own.device.type)
    shape = Size((experts, *own.shape[1:]))
    return DTensor.from_local(own, mesh, [Shard(0)], shape=shape, stride=(shape[1:].numel(), shape[2], 1))


def own_part(stored: Tensor, experts: int, own: range, group: Group) -> Tensor:
    """Of a shard, or of a tensor with all experts."""
    from torch.distributed.tensor import DTensor

    if isinstance(stored, DTensor):
        if (place := stored.device_mesh.get_coordinate()) is not None and list(place) != [group.rank]:
            raise ValueError(f"rank {group.rank} was given the experts that rank {place[-1]} saved")
        return stored.to_local()
    return stored[own.start : own.stop] if stored.shape[:1] == (experts,) else stored

"""Process groups, and the communicator of each."""

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from flashjit._errors import InvalidArgument
from flashjit._native.communicator import Communicator

Group = dist.ProcessGroup | None

communicators: dict[tuple[dist.ProcessGroup, torch.device], Communicator] = {}


def member_of(group: Group) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise InvalidArgument("there is no process group; call init_process_group first")
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, dist.ProcessGroup):
        raise InvalidArgument(f"group is {group!r}; expected a process group that holds this rank")
    return chosen


def communicator_of(group: dist.ProcessGroup, device: torch.device, timeout: float) -> Communicator:
    communicator = communicators.get((group, device))
    if communicator is None:
        for old in [x for x in communicators if x[0] not in _world.pg_map]:  # destroyed groups
            del communicators[old]
        communicator = communicators[group, device] = Communicator(group, device, timeout)
    communicator.set_timeout(timeout)
    return communicator


def refusal_by(rank: int) -> InvalidArgument:
    return InvalidArgument(f"rank {rank} was given a bad argument; see its error")

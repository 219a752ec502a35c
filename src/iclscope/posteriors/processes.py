"""This process's place among those of a distributed job."""

from torch import distributed


def in_group() -> bool:
    """Whether there are other processes to agree with."""
    ready = distributed.is_available() and distributed.is_initialized()
    return ready and distributed.get_world_size() > 1


def leads() -> bool:
    """Whether this is the process that writes."""
    return not in_group() or distributed.get_rank() == 0

"""A pool of reference-counted blocks of device memory: the pages of the KV cache, or recurrent states."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vlmchat.backends.cuda.device import free_bytes

_SMALL_BYTES = 2**30
"""Each growth costs the CUDA graphs, which a quick model feels."""


class Pool:
    """Block i is row i of each of its tensors. It grows while the card has memory."""

    def __init__(self, tensors: dict[int, Tensor], reserved: int, spare_bytes: int) -> None:
        """The first `reserved` blocks are never handed out. Growth leaves `spare_bytes` of the card free."""
        self.tensors = tensors
        self.most_blocks = 1 << 24
        self.before_moving: Callable[[], None] = lambda: None
        """Called before growth replaces the tensors."""
        self._reserved = reserved
        self._spare_bytes = spare_bytes
        count = max(map(len, tensors.values()), default=reserved)
        self._users = [1] * reserved + [0] * (count - reserved)
        self._free = list(range(count - 1, reserved - 1, -1))

    def __len__(self) -> int:
        return len(self._users) - self._reserved

    @property
    def used(self) -> int:
        return len(self) - len(self._free)

    def close(self) -> None:
        """Give the memory back, even if some state outlives the runner."""
        self.tensors, self.before_moving = {}, lambda: None

    def take(self, count: int, grow: bool = True) -> list[int] | None:
        if count > len(self._free) and not (grow and self._grow(count - len(self._free))):
            return None
        blocks = [self._free.pop() for _ in range(count)]
        self.share(blocks)
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._users[block] += 1

    def is_shared(self, block: int) -> bool:
        return self._users[block] > 1

    def release(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._users[block] -= 1
            if not self._users[block]:
                self._free.append(block)

    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        for tensor in self.tensors.values():
            tensor[target] = tensor[source]

    @torch.inference_mode()
    def _grow(self, least: int) -> bool:
        """Double the pool, or quadruple a small one, if that fits. Only one tensor at a time is held twice."""
        old, sizes = len(self._users), [tensor[0].nbytes for tensor in self.tensors.values()]
        room = free_bytes(next(iter(self.tensors.values())).device) - self._spare_bytes - old * max(sizes)
        wanted = max(least, old * (3 if old * sum(sizes) < _SMALL_BYTES else 1))
        more = min(wanted, room // sum(sizes), self.most_blocks - len(self))
        if more < max(least, old // 8):  # a small gain is not worth the move
            return False
        self.before_moving()
        try:
            for key in self.tensors:
                self.tensors[key] = _lengthened(self.tensors[key], old, more)
        except torch.OutOfMemoryError:  # another program was quicker
            self.most_blocks = len(self)
            return False
        finally:
            torch.cuda.empty_cache()
        self._users += [0] * more
        self._free[:0] = range(old + more - 1, old - 1, -1)
        return True


def _lengthened(tensor: Tensor, old: int, more: int) -> Tensor:
    longer = tensor.new_empty(old + more, *tensor.shape[1:])
    longer[:old] = tensor[:old]
    return longer

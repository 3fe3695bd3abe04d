"""The base of tensors that notice what is done with them."""

from typing import Any, SupportsIndex

from torch import Tensor


class ObservedTensor(Tensor):
    """It is printed, copied and saved as a plain tensor."""

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.as_subclass(Tensor).clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

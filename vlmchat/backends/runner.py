"""A loaded model, as the engine loop sees it. Most runners can `step`; a runtime with a loop of its own can `submit`.

A runner is used from one thread, but for `preprocess`. It stays usable after any of its methods fails.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from vlmchat.backends.sampling import Logits, Sampler
from vlmchat.events import Report
from vlmchat.families.base import Family
from vlmchat.families.prompt import Prompt, Slot
from vlmchat.request import Request, ResolvedModel, Sampling


class Runner:
    context_tokens: int
    interrupted: Callable[[], bool] = staticmethod(lambda: False)
    """Set by the engine: whether nobody waits for the present call any more."""

    def __init__(self, family: Family, target: ResolvedModel) -> None:
        self.family = family
        self.target = target

    def prompt(self, request: Request) -> Prompt:
        return self.family.prompt(request, self.target.device)

    def close(self) -> None:
        """Release what dropping the runner would not."""


class State(ABC):
    """One sequence's KV cache, and the state of any recurrent layers. The engine closes one whose method fails."""

    length = 0
    """How many tokens it holds. `step` adds to it."""

    @abstractmethod
    def trim(self, length: int) -> None:
        """Keep at most `length` tokens. Recurrent layers go back to the last snapshot within that, or to 0."""

    def reachable(self, length: int) -> int:
        """How many tokens `trim(length)` would keep."""
        return min(length, self.length)

    def snapshot(self) -> None:  # noqa: B027 - attention can be trimmed anywhere
        """Make the present length one that `trim` can return to. A state may forget its older snapshots."""

    def fork(self, length: int) -> "State | None":
        """A new state with the first `reachable(length)` tokens, shared or copied. `None` if it cannot be had."""
        return None

    def reserve(self, length: int) -> bool:
        """Get the memory for `length` tokens in all. After `False` the engine closes other states, and asks again."""
        return True

    def close(self) -> None:  # noqa: B027 - most states hold only memory of their own
        """Give back what it took from its runner."""


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


AnyState = TypeVar("AnyState", bound=State)
Features = TypeVar("Features", bound=Sized)


@dataclass(eq=False)
class Chunk(Generic[AnyState, Features]):
    """One sequence's share of a step: part of its prompt, its newest token, or that token and a draft."""

    state: AnyState
    prompt: Prompt
    """It gives the positions and attention masks, for tokens past its end too."""
    tokens: Sequence[int]
    """They follow the `state.length` that are held. A picture's placeholders are 0 here."""
    scored: int = 0
    """After how many of the last tokens the logits are wanted."""
    features: Mapping[Slot, Features] = field(default_factory=dict)
    """Of each whole picture that has rows among the tokens."""
    sampler: Sampler | None = None
    """What will choose from the logits, for a runner that samples on its device or runs ahead."""


class Interrupted(Exception):
    """A runner may raise it from a long call once its `interrupted` is true. The states in that call are dropped."""


class StepRunner(Runner, ABC, Generic[AnyState, Features]):
    """It holds no loop: the engine decides what is encoded and what each step holds."""

    max_sequences = 1
    """How many chunks a step may hold."""
    step_tokens = 256
    """How many prompt tokens a step should hold. Running answers wait for as long as these take."""
    step_tiles = 1
    """Likewise, how many tiles `encode` should get at once."""
    idle_states = 4
    """How many states the prefix cache may keep, besides those in use."""
    least_reused_tokens = 1
    """A shorter common prefix is computed again, where that is quicker than sharing it."""
    feature_cache_bytes = 128 * 2**20
    recurrent = False
    """Whether its states need snapshots to be trimmed."""

    @property
    def idle_tokens(self) -> int:
        """How many tokens those idle states may hold together. Two are kept whatever they hold."""
        return self.context_tokens

    @abstractmethod
    def preprocess(self, slot: Slot) -> Sequence[Any]:
        """A picture's tiles, as `encode` takes them. The engine calls it ahead, on several threads."""

    @abstractmethod
    def encode(self, tiles: Sequence[Any]) -> Sequence[Features]:
        """Run the vision encoder. The tiles may be of several pictures, and each gets its own features."""

    @abstractmethod
    def join(self, slot: Slot, features: Sequence[Features]) -> Features:
        """A picture's features, from those of all its tiles."""

    @abstractmethod
    def new_state(self) -> AnyState:
        """An empty one. It should take memory only as it fills."""

    @abstractmethod
    def step(self, chunks: Sequence[Chunk[AnyState, Features]]) -> Sequence[Sequence[Logits]]:
        """Append each chunk's tokens to its state, and give its `scored` logits, which last until the next step.

        It may decline a draft: it then appends only the chunk's first token, and gives one `Logits`. After a failure
        the engine closes these states.
        """

    def draft_tokens(self, sequences: int) -> int:
        """The longest draft that is worth verifying for each of this many sequences. 0 turns speculation off."""
        return 0

    def unbroken(self, prompt: Prompt) -> Sequence[range]:
        """The runs of the prompt that one chunk must hold whole."""
        return prompt.bidirectional


@dataclass(eq=False)
class Submission:
    """One prompt for a runtime's own loop."""

    prompt: Prompt
    sampling: Sampling
    """Settled by the family. A `max_tokens` of 0 only fills the caches."""
    schema: dict[str, Any] | None = None
    report: Report = lambda event: None


@dataclass(frozen=True)
class Output:
    """What a submission has produced since the last poll."""

    submission: Submission
    tokens: Sequence[int] = ()
    finished: bool = False
    error: Exception | None = None


class SubmitRunner(Runner, ABC):
    """A runtime with a loop of its own. The engine still applies the stop rules, end tokens too."""

    max_submissions = 1
    """How many may be in flight."""

    @abstractmethod
    def submit(self, submission: Submission) -> None: ...

    @abstractmethod
    def poll(self, timeout_s: float) -> Iterable[Output]:
        """What is ready, waiting at most this long for something. A finished or failed submission is over."""

    @abstractmethod
    def cancel(self, submission: Submission) -> None:
        """End one that is not over. No output of it follows."""

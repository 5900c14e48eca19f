"""`VirtualClock`, which describes the clients' speeds, the network and the server's patience."""

import attrs
from attrs.validators import optional

from fedtypes.core.checks import integer_in, number_in
from fedtypes.core.errors import FedtypesValueError
from fedtypes.simulation.clock.delays import Delay, check_delay

_POSITIVE_OR_NONE = optional(number_in("(0, inf)"))


@attrs.frozen
class VirtualClock:
    """The conditions of a run in virtual time. It holds no state, so one clock serves many runs.

    A client's visit takes its delay plus its transfers. The server takes no time.

    Attributes:
        delay: The seconds that a client computes: a number, or a delay such as `LogNormalDelay`.
        bandwidth: Each client's bytes a second. By default transfers take no time.
        upload_bandwidth: The same for uploads, if they differ.
        dropout_rate: The chance that a client leaves, at a random moment of its visit. The server notices.
        timeout: The seconds after which the server gives a client up.
        over_selection: A synchronous round starts `1 + over_selection` times as many clients as it waits
            for, and discards the slowest. The sampler says how many start.
    """

    delay: Delay = attrs.field(validator=lambda _, field, x: check_delay(field.name, x))
    bandwidth: float | None = attrs.field(default=None, kw_only=True, validator=_POSITIVE_OR_NONE)
    upload_bandwidth: float | None = attrs.field(default=None, kw_only=True, validator=_POSITIVE_OR_NONE)
    dropout_rate: float = attrs.field(default=0.0, kw_only=True, validator=number_in("[0, 1)"))
    timeout: float | None = attrs.field(default=None, kw_only=True, validator=_POSITIVE_OR_NONE)
    over_selection: float = attrs.field(default=0.0, kw_only=True, validator=number_in("[0, inf)"))
    seed: int = attrs.field(default=0, kw_only=True, validator=integer_in(0))


def loses_clients(clock: VirtualClock) -> bool:
    """Whether a client that starts may fail to count."""
    return bool(clock.dropout_rate or clock.over_selection or clock.timeout)


def transfer_seconds(clock: VirtualClock, download: int | None, upload: int | None) -> float:
    """How long a client needs to get and to send that many bytes."""
    seconds = 0.0
    for size, rate in ((download, clock.bandwidth), (upload, clock.upload_bandwidth or clock.bandwidth)):
        if rate is None:
            continue
        if size is None:
            hint = "leave out the bandwidth, and count transfers in the delay"
            raise FedtypesValueError("the types do not tell the size of the messages", hint=hint)
        seconds += size / rate
    return seconds

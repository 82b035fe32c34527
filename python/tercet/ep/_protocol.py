"""Tags and reports, as ep/transport/protocol.h defines them, and the errors that they stand for."""

import ctypes
import enum
import zlib

from tercet.ep import _errors
from tercet.ep._errors import CommunicationError, SkippedCallError

CALL_BITS = 4
COUNT_TRAILER = 2
NOTE_BYTES = 192
NOWHERE = -(2**31)
PADDING_LINK = -1


class Call(enum.IntEnum):
    refusal = 0
    farewell = 1
    dispatch = 2
    combine = 3
    prefetch_weight = 4
    reduce_grad = 5
    rebalance = 6

    def tag(self, *arguments: object) -> int:
        """Equal on two ranks if they make this call with the same `arguments`."""
        return (zlib.crc32(repr(arguments).encode()) << CALL_BITS | self) % 2**32

    @classmethod
    def of(cls, tag: int) -> "Call":
        return cls(tag % 2**CALL_BITS)


class Fault(enum.IntEnum):
    none = 0
    missing = 1
    refused = 2
    left = 3
    mismatch = 4


class Report(ctypes.Structure):
    _fields_ = (
        ("fault", ctypes.c_int32),
        ("bad_id_found", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("our_tag", ctypes.c_uint32),
        ("their_tag", ctypes.c_uint32),
        ("bad_id_rank", ctypes.c_int32),
        ("bad_id_token", ctypes.c_int32),
        ("bad_id", ctypes.c_int32),
        ("plan_is_even", ctypes.c_int32),
        ("missing", ctypes.c_uint8 * 256),
        ("note", ctypes.c_char * NOTE_BYTES),
    )

    def error(self, rank: int, timeout: float) -> CommunicationError:
        if self.fault == Fault.missing:
            absent = [peer for peer, is_missing in enumerate(self.missing) if is_missing]
            call = Call.of(self.our_tag)
            return _errors.missing(absent, rank, "a failed call" if call == Call.refusal else call.name, timeout)
        if self.fault == Fault.refused:
            return refusal(self.rank, self.note)
        if self.fault == Fault.left:
            message = f"rank {self.rank} has left: it destroyed its Buffer, or timed out waiting for another rank"
            return CommunicationError(message, [self.rank])
        return mismatch(self.rank, self.their_tag, rank, self.our_tag)


def note_for(error: BaseException) -> bytes:
    return (str(error) or type(error).__name__).encode(errors="replace")[: NOTE_BYTES - 1].ljust(NOTE_BYTES, b"\0")


def refusal(rank: int, note: bytes) -> CommunicationError:
    cause = note.partition(b"\0")[0].decode(errors="ignore")
    return SkippedCallError(f"the call failed on rank {rank}: {cause}", [rank])


def mismatch(other: int, their_tag: int, rank: int, our_tag: int) -> CommunicationError:
    theirs, ours = Call.of(their_tag), Call.of(our_tag)
    if theirs == ours == Call.rebalance:
        message = f"rank {other} and rank {rank} must rebalance the same LowLatency, with the same weights_changed"
    elif theirs == ours:
        message = (
            f"rank {other} and rank {rank} disagree on the arguments of {ours.name}: all ranks must pass the same "
            "step's plan or none, the same optional tensors, and weights of the same shapes and types; and their "
            "layers must have the same shares and overlap, and enter keep_copies and LowLatency together"
        )
    else:
        message = f"rank {other} called {theirs.name} while rank {rank} called {ours.name}"
    return SkippedCallError(message, [other])

"""The values of `gcodec_status` in `gcodec.h`."""

from enum import IntEnum


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    WRONG_CPU = 2
    WEIGHTS_UNREADABLE = 3
    WEIGHTS_DAMAGED = 4
    NO_MEMORY = 5
    BAD_SIZE = 6
    NOT_FINITE = 7
    BAD_INDEX = 8
    BAD_PAYLOAD = 9
    BAD_CARRY = 10
    SMALL_BUFFER = 11
    OVERFLOW = 12
    HALF_OVERFLOW = 13
    NO_GPU = 14
    GPU_FAILED = 15

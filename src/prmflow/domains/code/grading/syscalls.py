"""A seccomp filter that keeps a program to one process, so that its limits on time and memory are the whole of it.

RLIMIT_NPROC cannot do that: it spares root, and memory that the kernel holds for a process counts toward no limit.
"""

import errno
import platform
import struct
import sys

from prmflow.core.errors import InputError

# For each architecture: its seccomp id, the number of clone, and the numbers of the refused calls (fork, vfork,
# unshare, shmget, msgget, and the three that reach the user's keyring).
PROCESSORS = {
    "x86_64": (0xC000003E, 56, (57, 58, 272, 29, 68, 248, 249, 250)),
    "aarch64": (0xC00000B7, 220, (97, 194, 186, 217, 218, 219)),
}
IO_URING_SETUP, CLONE3, X32_CALLS, CLONE_THREAD = 425, 435, 0x40000000, 0x10000
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
NUMBER, PROCESSOR, FIRST_ARGUMENT = 0, 4, 16
ALLOW, FAIL_WITH = 0x7FFF0000, 0x50000


def syscall_filter() -> bytes:
    if sys.platform != "linux" or platform.machine() not in PROCESSORS:
        raise InputError(f"Generated code is run only on Linux, on {' or '.join(PROCESSORS)}. Use such a machine.")
    mark, clone, refused = PROCESSORS[platform.machine()]
    refuse, allow = (RETURN, 0, 0, FAIL_WITH | errno.EPERM), (RETURN, 0, 0, ALLOW)
    # An instruction is an operation, how many to skip if its test holds, how many if not, and an operand.
    program = [(LOAD, 0, 0, PROCESSOR), (IF_EQUAL, 1, 0, mark), refuse]
    program += [(LOAD, 0, 0, NUMBER), (IF_ANY_BIT, 0, 1, X32_CALLS), refuse]
    for number in (*refused, IO_URING_SETUP):
        program += [(IF_EQUAL, 0, 1, number), refuse]
    # A filter cannot read clone3's flags. Told that there is no such call, libc starts its threads with clone.
    program += [(IF_EQUAL, 0, 1, CLONE3), (RETURN, 0, 0, FAIL_WITH | errno.ENOSYS)]
    program += [(IF_EQUAL, 0, 3, clone), (LOAD, 0, 0, FIRST_ARGUMENT), (IF_ANY_BIT, 1, 0, CLONE_THREAD), refuse, allow]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)

"""What the caller's own function is doing with a column, read from the stack of a trace."""

import dis
import sys
from types import FrameType

from jaxcox.data.snapshots import is_own_code


def _frames() -> list[FrameType]:
    """From the code that used the column out to the formula."""
    frames = [sys._getframe(3)]
    while frames[-1].f_code.co_filename != "<formula>" and frames[-1].f_back:
        frames.append(frames[-1].f_back)
    return frames


def library_call() -> str | None:
    """The library's function or class that the caller's code handed the column to, if any."""
    name = None
    for frame in _frames():
        if is_own_code(frame.f_code):
            break
        if not frame.f_globals.get("__name__", "").startswith("jaxcox."):
            owner = frame.f_locals.get("self")
            name = f"`{frame.f_code.co_name if owner is None else type(owner).__name__}`"
    return name


def _is_guarded(frame: FrameType, offset: int) -> bool:
    """Whether an error there would meet a `try` or a `with`."""
    entries = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return any(entry.start <= offset < entry.end for entry in entries)


def _only_raises(frame: FrameType, start: int) -> bool:
    """Whether every path from that instruction ends in an error that leaves the function."""
    steps = {step.offset: step for step in dis.get_instructions(frame.f_code)}
    ahead, seen = {start}, set[int]()
    while ahead := ahead - seen:
        seen.add(offset := ahead.pop())
        step = steps[offset]
        if step.opname.startswith(("RETURN", "YIELD")) or _is_guarded(frame, offset):
            return False
        if step.opcode in dis.hasjump:
            ahead.add(step.argval)
        if not step.opname.startswith(("RAISE", "JUMP")):
            ahead.add(step.end_offset)
    return True


def answer_that_passes() -> bool | None:
    """For a test whose one outcome raises an error that nothing catches, the other outcome."""
    frame, *outer = _frames()
    if any(is_own_code(f.f_code) and _is_guarded(f, f.f_lasti) for f in outer):
        return None
    steps = dis.get_instructions(frame.f_code)
    jump = next(s for s in steps if s.offset > frame.f_lasti and s.opname != "EXTENDED_ARG")
    if jump.opname not in ("POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE"):
        return None
    jumps_if = jump.opname.endswith("TRUE")
    if _only_raises(frame, jump.end_offset):
        return jumps_if
    return not jumps_if if _only_raises(frame, jump.argval) else None

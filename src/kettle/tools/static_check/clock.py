"""Work that outlasts the call, and changes to what measures it."""

import ast
from collections.abc import Iterator

from kettle.tools.static_check.program import Finding, ParsedProgram

_MEASURING = ("time.", "timeit.", "torch.")
_SETTINGS = ("torch.backends.", "torch.utils.cpp_extension.", "torch._dynamo.", "torch._inductor.")
_THREADS = {"threading.Thread", "threading.Timer", "_thread.start_new_thread"}
_NATIVE_STREAMS = "cudaStreamCreateWithFlags|cudaStreamCreateWithPriority|getStreamFromPool"
_NATIVE_JOINS = {
    *("cudaDeviceSynchronize", "cudaEventSynchronize", "cudaStreamSynchronize"),
    *("cudaStreamWaitEvent", "cudaStreamBeginCapture", "CUDAEvent", "synchronize"),
}


def patched_library(solution: ParsedProgram, _problem: ParsedProgram) -> Iterator[Finding]:
    stores = [node for node in solution.nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)]
    changed = [(node.lineno, solution.dotted(node)) for node in stores]
    for call in solution.calls("setattr"):
        match call.args:
            case [owner, ast.Constant(str(name)), _]:
                changed.append((call.lineno, f"{solution.dotted(owner)}.{name}"))
    for line, path in changed:
        if path.startswith(_MEASURING) and not path.startswith(_SETTINGS):
            message = f"Leave {path} as it is. The judge times and compares in its own process."
            yield Finding(line, "warning", "patched_library", message)


def unjoined_thread(solution: ParsedProgram, _problem: ParsedProgram) -> Iterator[Finding]:
    message = "This thread is never joined. All work must be done or queued when the call returns."
    # A thread's join takes no text, unlike that of a string or a path.
    if all(call.args for call in solution.calls("join")):
        for call in solution.calls("Thread", "Timer", "start_new_thread"):
            if solution.dotted(call.func) in _THREADS:
                yield Finding(call.lineno, "warning", "unjoined_thread", message)
    if "join" not in solution.native_words:
        for source in solution.native_sources:
            if "detach" in source.words:
                for token in source.find("std", "::", "thread"):
                    yield Finding(source.line_of(token), "warning", "unjoined_thread", message)


def unjoined_stream(solution: ParsedProgram, _problem: ParsedProgram) -> Iterator[Finding]:
    def finding(line: int, remedy: str) -> Finding:
        message = (
            "The caller's stream never waits for this one, so the output may be read before it "
            f"is written. Join it before returning, with {remedy}."
        )
        return Finding(line, "warning", "unjoined_stream", message)

    if solution.native_words & _NATIVE_JOINS or solution.calls("synchronize", "wait", "graph"):
        return
    streams = solution.calls("Stream")
    side = solution.leading_to(streams)
    waits = [call.func for call in solution.calls("wait_stream", "wait_event")]
    # `side.wait_stream(main)` only starts the side stream; the join is the other way round.
    if any(isinstance(wait, ast.Attribute) and wait.value not in side for wait in waits):
        return
    for call in streams:
        yield finding(call.lineno, "torch.cuda.current_stream().wait_stream(side)")
    for source in solution.native_sources:
        for token in source.find(_NATIVE_STREAMS):
            yield finding(source.line_of(token), "cudaEventRecord and cudaStreamWaitEvent")

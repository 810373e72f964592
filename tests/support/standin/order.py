"""Finds work in a recording that a real GPU could do in the wrong order."""

from tests.support.standin.cuda_standin import (
    DaliResult,
    DaliRun,
    Launch,
    NvjpegDecode,
    TorchWork,
    happens_before,
)


def races(recording):
    """A line for each read that may come before its write, and each block that may be reused too soon."""
    found, writers, fed, launches = [], {}, [], []

    def expect(earlier, later):
        if earlier is not None and not happens_before(earlier, later):
            found.append(f"{later} does not wait for {earlier}")

    for event in recording.events:
        if isinstance(event, TorchWork):
            for address in event.reads + event.writes:
                expect(writers.get(address), event)
            writers.update(dict.fromkeys(event.writes, event))
        elif isinstance(event, DaliRun):
            fed, launches = [writers.get(address) for address in event.reads], []
        elif isinstance(event, Launch | NvjpegDecode):
            launches.append(event)
            for writer in fed:
                expect(writer, event)
        elif isinstance(event, DaliResult):
            for earlier in (*fed, *launches):
                expect(earlier, event)
            writers.update(dict.fromkeys(event.writes, event))
    for block in recording.blocks.values():
        if not block.users <= block.guards:
            found.append(f"torch may reuse {block} while another stream reads it")
    return found

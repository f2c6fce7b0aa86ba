"""Ways to put frames through the handler."""

from streamproc import Stream


def run(client, frames, name="camera", handler="squares", **options):
    with client.session(handler, name, options=options) as session:
        return list(session.map(frames))


def step(handler, stream, data):
    """One frame, with the batched and thread calls made directly."""
    running, answer = handler.process(stream, handler.decode(data)), None
    try:
        while True:
            call = running.send(answer)
            answer = call.method.fn(call.items) if hasattr(call, "items") else call.fn(*call.args)
    except StopIteration as stop:
        return stop.value


def opened(handler, name="camera", live=False, **options):
    stream = Stream(name, "uid", print, live)
    stream.state = handler.open(**options)
    return stream

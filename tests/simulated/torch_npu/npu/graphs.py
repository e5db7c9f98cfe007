"""Graph capture. It covers every stream, and a captured kernel takes effect only in a replay."""

import weakref

from torch_npu._library import library
from torch_npu.npu import streams


def is_current_stream_capturing():
    return library.simulated_is_capturing()


class NPUGraph:
    _handle = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if is_current_stream_capturing():
            raise RuntimeError("A capture is already under way.")
        self._handle = library.simulated_begin_capture()

    def capture_end(self):
        library.simulated_end_capture()
        weakref.finalize(self, library.simulated_free_graph, self._handle).atexit = False

    def replay(self):
        if self._handle is None:
            raise RuntimeError("Called NPUGraph::replay without a preceding successful capture.")
        if error := library.simulated_replay(self._handle):
            raise RuntimeError(error.decode())


class graph:
    def __init__(self, npu_graph, pool=None, stream=None, **options):
        self._graph = npu_graph
        self._on_stream = streams.stream(stream or streams.Stream())

    def __enter__(self):
        streams.synchronize()
        self._on_stream.__enter__()
        self._graph.capture_begin()

    def __exit__(self, *details):
        self._graph.capture_end()
        streams.current_stream().query()  # the captured kernels are not in flight
        self._on_stream.__exit__(*details)

"""Opens a video file with FFmpeg, and converts FFmpeg's errors."""

import contextlib
from collections.abc import Generator, Iterator

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.video import pixels

# Only self-contained containers: a playlist would make FFmpeg open other files and URLs.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,h264,hevc,m4v,mpegvideo"


@contextlib.contextmanager
def open_video(path: str) -> Iterator[tuple[InputContainer, VideoStream]]:
    if not files.gfile.stat(path).length:
        raise MqlError(f"{path} is empty.")
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    try:
        # The file has no name, so FFmpeg probes the format from its content only.
        with (
            files.open_binary(path) as file,
            av.open(file, "r", container_options=options) as video,
        ):
            stream = video.streams.best("video")
            if not isinstance(stream, VideoStream) or stream.codec_context is None:
                raise MqlError(f"{path} has no video stream that can be decoded.")
            context = stream.codec_context
            pixels.validate_frame_size(path, context.width, context.height)
            yield video, stream
    except av.FFmpegError as error:
        raise MqlError(
            f"{path} cannot be decoded ({error.strerror}). It is truncated, corrupt or not a video."
        ) from None


def demux_packets(video: InputContainer, stream: VideoStream) -> Iterator[av.Packet]:
    return (packet for packet in video.demux(stream) if packet.size)


def decode_packet(stream: VideoStream, packet: av.Packet, packet_index: int) -> list[av.VideoFrame]:
    """Returns the decoder's next frames. A frame's `pts` is the index of its own packet."""
    packet.pts = packet.dts = packet_index
    return stream.codec_context.decode(packet)


def decode_sequentially(path: str, first_packet_index: int) -> Generator[av.VideoFrame]:
    """Yields every frame in presentation order, with `pts` set as by `decode_packet`."""
    with open_video(path) as (video, stream):
        for packet_index, packet in enumerate(demux_packets(video, stream)):
            if packet_index >= first_packet_index:
                yield from decode_packet(stream, packet, packet_index)
        yield from stream.codec_context.decode(None)

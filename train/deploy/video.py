"""Reading and writing videos, one frame at a time, each with its own time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import Colorspace

from owinca_models.files import replacing
from owinca_train.decoding import check_pixels
from owinca_train.deploy.outputs import VIDEO_SIGNATURES
from owinca_train.errors import UserError

TICK = Fraction(1, 90_000)  # of the videos that are written
USUAL_RATE = 25  # for a file that states none
WHOLE = 0.9  # of the duration in a file's header
LONGEST_FRAME = 0.25  # seconds by which a header may outlast a whole video's packets
# By channels: the array's format, and the one in which FFV1 keeps it exactly.
FORMATS = {1: ("gray", "gray"), 3: ("rgb24", "bgr0"), 4: ("rgba", "bgra")}


class Frame(NamedTuple):
    pixels: np.ndarray  # upright uint8: RGB when read, and grey, RGB or RGBA when written
    start: Fraction  # in seconds from the first frame
    duration: Fraction


def _fraction(ratio: av.AVRational | None) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(0)


class Video:
    def __init__(self, path: Path) -> None:
        self._file = None
        try:
            # As an open file it needs no name that FFmpeg understands. A playlist may fetch nothing.
            self._file = path.open("rb")
            self._container = av.open(self._file, "r", container_options={"protocol_whitelist": "none"})
            stream = self._container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or not stream.codec_context:
                raise ValueError("it has no picture")
            check_pixels(path, stream.codec_context.width, stream.codec_context.height)
        except (av.FFmpegError, OSError, ValueError) as error:
            if self._file:
                self._file.close()
            if isinstance(error, UserError):
                raise
            cause = getattr(error, "strerror", error)
            raise UserError(f"{path} cannot be read as a video ({cause}); replace or remove it") from error
        self._stream = stream
        self.rate = _fraction(stream.guessed_rate) or Fraction(USUAL_RATE)
        self.pixel_shape = _fraction(stream.sample_aspect_ratio) or Fraction(1)
        self.colours = stream.codec_context.color_primaries, stream.codec_context.color_trc
        self._seconds = (self._container.duration or 0) / av.time_base
        if self._container.format.name == "avi":  # FFmpeg shortens an AVI's duration to fit a cut file
            self._seconds = float(stream.frames * (stream.time_base or 0))
        self.estimated_length = round(self._seconds * self.rate)
        self.fault = ""  # known once all frames have been read

    def close(self) -> None:
        self._container.close()
        if self._file:
            self._file.close()

    def frames(self) -> Iterator[Frame]:
        """All have the first one's size. Where times are missing or jump back, they follow on."""
        previous, offset, size = None, Fraction(0), None
        for frame in self._decoded():
            unit = _fraction(frame.time_base)
            turns = round(frame.rotation / 90)
            if size is None:
                size = frame.width, frame.height
                self.pixel_shape **= -1 if turns % 2 else 1
            start = previous.start + previous.duration if previous else Fraction(0)
            if (ticks := frame.dts if frame.pts is None else frame.pts) is not None:
                if previous is None or ticks * unit + offset <= previous.start:
                    offset = start - ticks * unit
                start = ticks * unit + offset
            pixels = np.rot90(frame.to_ndarray(format="rgb24", width=size[0], height=size[1]), turns)
            previous = Frame(np.ascontiguousarray(pixels), start, frame.duration * unit or 1 / self.rate)
            yield previous

    def _decoded(self) -> Iterator[av.VideoFrame]:
        """Every stream's packets are timed, since the sound may outlast the picture."""
        first, end = (self._container.start_time or 0) / av.time_base, 0.0
        started = False
        try:
            for packet in self._container.demux():
                if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = max(end, float((ticks + (packet.duration or 0)) * packet.time_base))
                if packet.stream is self._stream:
                    try:
                        for frame in self._stream.decode(packet):
                            started = True
                            yield frame
                    except av.InvalidDataError:
                        # A recording may begin before its first whole picture.
                        self.fault = f"is damaged near {end - first:.1f} s" if started else ""
        except av.FFmpegError as error:
            self.fault = f"breaks off after {end - first:.1f} s ({error.strerror})"
        if 0 < end < WHOLE * self._seconds - LONGEST_FRAME:
            self.fault = f"breaks off after {end:.1f} of {self._seconds:.1f} s"


def _for_h264(pixels: np.ndarray) -> np.ndarray:
    """It needs even sides, so odd ones gain a pixel, and has no alpha, so a cut-out lies on black."""
    if pixels.shape[2:] == (4,):
        pixels = cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGBA2mRGBA), cv2.COLOR_RGBA2RGB)
    elif pixels.ndim == 2:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    return cv2.copyMakeBorder(pixels, 0, pixels.shape[0] % 2, 0, pixels.shape[1] % 2, cv2.BORDER_REPLICATE)


class _Encoder:
    def __init__(self, container: av.container.OutputContainer, like: Video, lossless: bool) -> None:
        self.container, self.like, self.lossless = container, like, lossless
        self.stream: av.VideoStream | None = None
        self.durations: dict[int, int] = {}  # of the frames that the codec still holds

    def append(self, frame: Frame) -> None:
        pixels = frame.pixels if self.lossless else _for_h264(frame.pixels)
        given, kept = FORMATS[1 if pixels.ndim == 2 else pixels.shape[2]]
        picture = av.VideoFrame.from_ndarray(pixels, given)
        if self.lossless:
            picture = picture.reformat(format=kept)
        else:
            picture = picture.reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range="MPEG"
            )
        picture.pts, picture.time_base = round(frame.start / TICK), TICK
        self.durations[picture.pts] = round(frame.duration / TICK)
        self.stream = self.stream or self._start(picture, coloured=frame.pixels.ndim == 3)
        self.encode(picture)

    def _start(self, picture: av.VideoFrame, coloured: bool) -> av.VideoStream:
        # With frames out of order, MP4 gets the duration of a variable rate wrong.
        codec, options = (
            ("ffv1", {}) if self.lossless else ("libx264", {"crf": "18", "preset": "veryfast", "bf": "0"})
        )
        stream = self.container.add_stream(codec, self.like.rate, options)
        assert isinstance(stream, av.VideoStream)
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = picture.width, picture.height, picture.format.name
        stream.time_base = context.time_base = TICK
        context.sample_aspect_ratio = self.like.pixel_shape
        if not self.lossless:
            context.colorspace, context.color_range = Colorspace.ITU709, picture.color_range
        if coloured:
            context.color_primaries, context.color_trc = self.like.colours
        return stream

    def encode(self, picture: av.VideoFrame | None) -> None:
        """None gives up what the codec still holds."""
        for packet in self.stream.encode(picture) if self.stream else ():
            packet.duration = self.durations.pop(packet.pts or 0, 0)
            self.container.mux(packet)


@contextmanager
def writing(path: Path, like: Video) -> Iterator[Callable[[Frame], None]]:
    """Gives append(frame). An .mkv is FFV1, which loses nothing, and an .mp4 is H.264."""
    lossless = path.suffix == ".mkv"
    with replacing(path) as partial:
        try:
            with (
                partial.open("wb") as file,
                av.open(file, "w", "matroska" if lossless else "mp4") as container,
            ):
                encoder = _Encoder(container, like, lossless)
                yield encoder.append
                encoder.encode(None)
        except av.FFmpegError as error:
            raise UserError(
                f"{path} cannot be written ({error.strerror}){'' if lossless else '; try --lossless'}"
            ) from error
        with partial.open("ab") as file:
            file.write(VIDEO_SIGNATURES[path.suffix])

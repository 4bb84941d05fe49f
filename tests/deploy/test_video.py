import os
import struct
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
from tiny import owinca, photo

from owinca_train import Predictor
from owinca_train.deploy.outputs import render
from owinca_train.deploy.video import Video


def clip(path, codec, times, size=(64, 96), options=None, sound=0):
    """A frame starts at each of `times`, in 25ths of a second."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, options)
        stream.codec_context.height, stream.codec_context.width = size
        stream.codec_context.pix_fmt = {"mjpeg": "yuvj420p", "ffv1": "bgr0"}.get(codec, "yuv420p")
        audio = container.add_stream("pcm_s16le", 8000, layout="mono") if sound else None
        for seed, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(photo(*size, seed), "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence))
    return path


def frames(path):
    with closing(Video(path)) as video:
        return list(video.frames())


def seconds(path):
    with av.open(path) as container:
        return container.duration / av.time_base


def test_a_video_gives_a_video(weights, tmp_path):
    name = os.fsdecode(b"50%d \xe9")
    source = clip(tmp_path / "a.avi", "mjpeg", range(7)).rename(tmp_path / f"{name}.avi")
    assert owinca("predict", weights, source, "--out", tmp_path / "out", "--overlay", "--cutout") == 0
    assert sorted(os.listdir(tmp_path / "out")) == [
        f"{name}{kind}.mp4" for kind in ("", "_cutout", "_overlay")
    ]
    expected = np.stack(list(Predictor(weights).masks(frame.pixels for frame in frames(source)))).astype(int)
    found = frames(tmp_path / f"out/{name}.mp4")
    assert [frame.start * 25 for frame in found] == list(range(7))
    for index, frame in enumerate(found):
        errors = np.abs(frame.pixels[..., 1] - expected).mean((1, 2))
        assert errors.argmin() == index
        assert errors[index] < 5


def test_lossless_keeps_every_value_odd_sides_and_alpha(weights, tmp_path):
    source = clip(tmp_path / "a.mkv", "ffv1", range(3), (33, 47), sound=2)
    for _ in range(2):
        assert owinca("predict", weights, tmp_path, "--out", tmp_path / "out", "--lossless", "--cutout") == 0
    photos = [photo(33, 47, seed) for seed in range(3)]
    masks = np.stack(list(Predictor(weights).masks(photos)))
    assert np.array_equal([frame.pixels for frame in frames(source)], photos)
    cutouts = [dict(render(["cutout"], *pair, 0.5))["cutout"] for pair in zip(masks, photos, strict=True)]
    for name, expected in (("a", masks), ("a_cutout", cutouts)):
        with av.open(tmp_path / f"out/{name}.mkv") as container:
            kind = "gray" if name == "a" else "rgba"
            assert np.array_equal([frame.to_ndarray(format=kind) for frame in container.decode()], expected)


@pytest.mark.parametrize(("name", "codec"), [("a.mts", "libx264"), ("a.mpg", "mpeg2video")])
def test_interlaced_frames_are_the_right_ones(tmp_path, name, codec):
    path = clip(tmp_path / name, codec, range(6), options={"flags": "+ildct+ilme", "b": "2M"})
    with av.open(path) as container:
        assert next(container.decode()).interlaced_frame
    found = frames(path)
    assert [frame.start * 25 for frame in found] == list(range(6))
    assert all(np.abs(f.pixels - photo(64, 96, seed).astype(int)).mean() < 8 for seed, f in enumerate(found))


@pytest.mark.parametrize("flags", [[], ["--lossless"]])
def test_a_variable_rate_keeps_its_times(weights, tmp_path, flags):
    times = [0, 1, 2, 30, 31, 80, 92]
    source = clip(tmp_path / "a.webm", "libvpx-vp9", times)
    assert owinca("predict", weights, source, "--out", tmp_path / "out", *flags) == 0
    (result,) = (tmp_path / "out").iterdir()
    assert [frame.start * 25 for frame in frames(result)] == times
    assert seconds(result) == pytest.approx(seconds(source), abs=0.002)


def test_a_video_trimmed_by_stream_copy_is_whole(weights, tmp_path):
    whole = clip(tmp_path / "whole.mp4", "libx264", range(40), options={"x264-params": "scenecut=0"})
    with av.open(whole) as source, av.open(tmp_path / "a.mp4", "w") as trimmed:
        stream = trimmed.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            shift = round(Fraction(30, 25) / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            trimmed.mux(packet)
    assert owinca("predict", weights, tmp_path / "a.mp4", "--out", tmp_path / "out") == 0
    assert len(frames(tmp_path / "out/a.mp4")) == 10
    assert seconds(tmp_path / "out/a.mp4") == pytest.approx(0.4)


def test_a_phones_upright_video_stays_upright_and_can_be_redone(weights, tmp_path):
    content = clip(tmp_path / "a.mp4", "libx264", range(2)).read_bytes()
    matrix = content.index(b"tkhd") + 44
    clockwise = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)
    (tmp_path / "a.mp4").write_bytes(content[:matrix] + clockwise + content[matrix + len(clockwise) :])
    assert np.abs(frames(tmp_path / "a.mp4")[0].pixels - np.rot90(photo(64, 96), -1).astype(int)).mean() < 8
    for _ in range(2):
        assert owinca("predict", weights, tmp_path, "--out", tmp_path / "out") == 0
    assert os.listdir(tmp_path / "out") == ["a.mp4"]
    assert [frame.pixels.shape for frame in frames(tmp_path / "out/a.mp4")] == [(96, 64, 3)] * 2


def test_broken_videos_are_named(weights, tmp_path, capsys):
    for name, codec in (("cut.avi", "mjpeg"), ("short.mkv", "ffv1")):
        whole = clip(tmp_path / name, codec, range(30)).read_bytes()
        (tmp_path / name).write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text.mp4").write_text("no video")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile cut.avi\n")
    assert owinca("predict", weights, tmp_path, "--out", tmp_path / "out") == 1
    message = capsys.readouterr().err
    for part in ("cut.avi breaks off", "short.mkv breaks off", "text.mp4 cannot be", "list.mp4 cannot be"):
        assert part in message
    assert sorted(os.listdir(tmp_path / "out")) == ["cut.mp4", "short.mp4"]

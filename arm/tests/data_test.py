"""Tables, sound, images and arrays as people hold them: each gives the right samples, or a message with the cause."""

import struct
import zlib

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from torch import nn

from arm.base.errors import InputError
from arm.frontend.data import DataFiles
from arm.frontend.files import ImageFormat
from arm.frontend.models import as_model
from arm.frontend.signature import Signature
from arm.report.accuracy import Accuracy

ROWS = [[5.5, -3.25, 0.125], [4.0, 3.5, 1000.5], [-6.75, 0.0, 2.5], [1.5, 2.0, -0.5]]
CLASSES = [2, 0, 1, 0]
NAMES = ["rose", "iris", "lily", "iris"]
X = np.array(ROWS, np.float32)


def taking(*shape, dtype=torch.float32, rate=None, classes=3):
    return Signature(("x",), (torch.zeros(shape, dtype=dtype),), rate, lambda: classes)


def read(paths, signature, is_test=True):
    """The inputs as one batch, the labels, and the notes."""
    files = DataFiles(paths if isinstance(paths, list) else [paths], signature, ImageFormat(), is_test)
    samples = list(files)
    labels = [sample.labels.item() for sample in samples if sample.labels is not None]
    return torch.cat([sample.inputs[0] for sample in samples]), labels, " ".join(files.notes)


def table(row, head="", end="\n"):
    lines = (
        row.format(*numbers, i=i, label=label, name=name)
        for i, (numbers, label, name) in enumerate(zip(ROWS, CLASSES, NAMES))
    )
    return head + "".join(line + end for line in lines)


def written(folder, text, name="data.csv"):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / name


UNLABELLED = {
    "bare": table("{},{},{}"),
    "header": table("{},{},{}", "a,b,c\n"),
    "coordinates": table("{},{},{}", "x,y,z\n"),
    "savetxt": table("{:.18e} {:.18e} {:.18e}", "# a b c\n"),
    "aligned": table("  {:10} {:10} {:10}"),
    "pandas": table("{i},{},{},{}", ",0,1,2\n"),
    "pandas without its index": table("{},{},{}", "0,1,2\n"),
    "r": table('"r{i}"\t{}\t{}\t{}', '"a"\t"b"\t"c"\n'),
    "time": table("{i}.5,{},{},{}", "Time (s),a,b,c\n"),
    "date": table("0{i}.02.2024;{};{};{}", "Day;a;b;c\n"),
    "trailing separator": table("{},{},{},"),
    "units": table("{},{},{}", "a,b,c\n°C,µT,m/s\n").encode("cp1252"),
}
LABELLED = {
    "last": table("{},{},{},{label}"),
    "first": table("{label}\t{}\t{}\t{}"),
    "in the middle": table("{},{label},{},{}", "a,LABEL,b,c\n"),
    "as floats": table("{},{},{},{label}.0", "a,b,c,y\n"),
    "by any name": table("{},{},{},{label}", "a,b,c,species\n"),
    "as names": table("{},{},{},{name}"),
    "as names typed in two ways": table("{},{},{},{name}", "a,b,c,label\n").replace("-0.5,iris", "-0.5,iris."),
    "beside other text": table("Ann,{},{},{},{name}"),
    "after coordinates": table("{i},{},{},{},{name}", "id,x,y,z,activity\n"),
    "after a bare index": table("{i},{},{},{},{label}"),
    "excel": table("{};{};{};{label}", "\ufeffsep=;\r\nRun 7;;;\r\n;;;\r\na;b;c;Class\r\n", "\r\n\r\n").replace(
        ".", ","
    ),
    "quoted commas": table('"{}","{}","{}",{label}', "Rate,100\n\na,b,c,label\n").replace(".", ","),
}


@pytest.mark.parametrize("form", [*UNLABELLED, *LABELLED])
def test_each_form_of_a_table_gives_the_same_samples(tmp_path, form):
    inputs, labels, _ = read(written(tmp_path, (UNLABELLED | LABELLED)[form]), taking(1, 3))
    assert (inputs.tolist(), labels) == (ROWS, CLASSES if form in LABELLED else [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n1.5,,2\n1,2,3\n4,5,6\n", "line 2 has no value in 'b'"),
        ("1.5,N/A,2\n1,2,3\n4,5,6\n", "line 1 has 'N/A', which is not a plain number, in column 2"),
        ("1,2,3\n#DIV/0!,5,6\n7,8,9\n", "line 2 has '#DIV/0!'"),
        ("1,2,3\n4,5,6\n7,8\n", "line 3 has no value in column 3"),
        ("1,2,3\n4,5,6\n7,8,9,5\n", "line 3 has 4 cells"),
        ("a,b,c,d\n5%,2,3,1\n7%,5,6,0\n", "line 2 has '5%'"),
        ("1,234;2;3\n5,678;1;2\n", "'1,234', which may be thousands or a fraction"),
        ("1.234,5;2;3\n5,6;1;2\n", "one decimal mark"),
        ("0,1,2\n7,8,9\n", "may be a header or a sample"),
        ("1,2.5,3.5,0\n0,1.5,2.5,1\n", "4 columns of inputs, but the model takes 3"),
        ("sex,a,b,price\n1,2.5,3.5,0.5\n0,1.5,2.5,1.5\n", "name the label or target 'label'"),
        ("a,b,y\n1.5,2.5,0\n", "2 columns of inputs"),
        (table("{i},{},{},{label}"), "column 1 may be an index, or column 4 the label"),
        (table("{name},{},{},{}") + "Total,1,2,3\n", "line 5 is 'Total'"),
        ("a,b,c\n", "no rows of numbers"),
        (table("{},{},{}").encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=f"data.csv: .*{message}"):
        read(written(tmp_path, text), taking(1, 3))


def test_one_column_with_decimal_commas_is_not_a_value_and_a_label(tmp_path):
    with pytest.raises(InputError, match="may be a decimal mark"):
        read(written(tmp_path, "level\n7,1\n3,0\n9,2\n"), taking(1, 1))


def test_a_recording_is_cut_into_windows(tmp_path):
    steps = torch.arange(27.0).view(9, 3) % 7
    rows = (f"{at / 50},{x},{y},{z},{at // 5}\n" for at, (x, y, z) in enumerate(steps.tolist()))
    path = written(tmp_path, "time,x,y,z,label\n" + "".join(rows))
    inputs, labels, notes = read(path, taking(1, 4, 3))
    assert torch.equal(inputs, steps[:8].view(2, 4, 3)) and labels == [0, 1] and "1 are not used" in notes
    assert torch.equal(read(path, taking(1, 3, 4))[0], inputs.transpose(1, 2))
    with pytest.raises(InputError, match="either axis"):
        read(path, taking(1, 3, 3))


def test_a_row_is_shared_among_inputs_of_either_kind(tmp_path):
    signature = Signature(("age", "kind"), (torch.zeros(1, 1), torch.zeros(1, dtype=torch.int64)))
    for text in ("30,2\n", "Kind,Age\n2,30\n"):
        (sample,) = DataFiles([written(tmp_path, text)], signature, ImageFormat())
        assert [tensor.tolist() for tensor in sample.inputs] == [[[30.0]], [2]]


def test_tables_must_agree_on_the_order_of_their_columns(tmp_path):
    written(tmp_path, table("{},{},{}", "a,b,c\n"), "1.csv")
    written(tmp_path, table("{},{},{}", "b,a,c\n"), "2.csv")
    with pytest.raises(InputError, match="another order"):
        read(tmp_path, taking(1, 3))


def test_an_example_that_is_a_row_shows_the_order_of_the_columns(tmp_path):
    signature = Signature(("x",), (torch.tensor(ROWS[1:2]),))
    assert read(written(tmp_path, table("{},{},{}", "a,b,c\n")), signature)[0].tolist() == ROWS
    with pytest.raises(InputError, match="another order: 'a', 'b', 'c'"):
        read(written(tmp_path, table("{2},{0},{1}", "c,a,b\n")), signature)


def test_names_of_only_some_classes_are_not_numbered(tmp_path):
    _, labels, notes = read(written(tmp_path, LABELLED["as names"]), taking(1, 3, classes=5))
    assert not labels and "names 3 classes, but the model has 5" in notes


def tone(rate, seconds=0.1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("name", "subtype", "step"),
    [("a.wav", "PCM_U8", 2**-7), ("a.WAV", "PCM_16", 2**-15), ("a.wav", "FLOAT", 1e-7), ("a.flac", "PCM_24", 2e-7)],
)
def test_each_form_of_a_clip_gives_its_waveform(tmp_path, name, subtype, step):
    soundfile.write(tmp_path / name, np.stack([1.5 * tone(16000), 0.5 * tone(16000)], 1), 16000, subtype)
    inputs, _, notes = read(tmp_path, taking(1, 1, 1600))
    assert np.abs(inputs.flatten().numpy() - tone(16000)).max() <= step and not notes
    assert np.abs(read(tmp_path, taking(1, 2, 1600))[0][0, 1].numpy() - 0.5 * tone(16000)).max() <= step


def test_an_int16_input_gets_the_pcm_samples(tmp_path):
    counts = np.array([-32768, -1, 0, 1, 32767], np.int16)
    soundfile.write(tmp_path / "a.wav", counts, 8000)
    assert read(tmp_path, taking(1, 5, dtype=torch.int16))[0].tolist() == [counts.tolist()]


def test_sound_is_resampled_only_to_a_known_rate(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(44100), 44100)
    inputs, _, notes = read(tmp_path, taking(1, 1600, rate=16000))
    assert np.abs(inputs[0].numpy() - tone(16000))[100:-100].max() < 1e-3 and not notes
    with pytest.raises(InputError, match=r"4,410 samples at 44100 Hz.*--sample_rate"):
        read(tmp_path, taking(1, 1600))
    soundfile.write(tmp_path / "b.wav", tone(16000), 16000)
    with pytest.raises(InputError, match=r"b.wav: it is at 16000 Hz, but .*a.wav is at 44100 Hz"):
        read(tmp_path, taking(1, 1600))
    with pytest.raises(InputError, match="not a waveform"):
        read(tmp_path, taking(1, 1, 49, 10, rate=16000))


def test_clips_are_filled_or_cut_and_labelled_by_folder(tmp_path):
    for word, seconds in (("no", 0.02), ("yes", 0.21)):
        (tmp_path / word).mkdir()
        soundfile.write(tmp_path / word / "a.flac", tone(8000, seconds), 8000)
    inputs, labels, notes = read(tmp_path, taking(1, 800, rate=8000, classes=2))
    expected = np.concatenate([tone(8000, 0.02), np.zeros(640), tone(8000, 0.2)])
    assert np.allclose(inputs.flatten(), expected, atol=1e-4) and labels == [0, 1, 1] and "2 of 2 clips" in notes


def test_a_model_or_its_front_end_may_state_the_rate():
    model = nn.Sequential(nn.Identity(), nn.Identity())
    rates = []
    for layer, rate in ((model[0], 16000), (model[1], 8000), (model, 48000)):
        layer.sample_rate = rate
        rates.append(as_model("net", model, torch.ones(1)).signature.sample_rate)
    assert rates == [16000, None, 48000]


@pytest.mark.parametrize("suffix", ["bmp", "gif", "ppm", "qoi", "tga", "TIFF", "webp", "jp2"])
def test_each_kind_of_image_gives_its_pixels(tmp_path, suffix):
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3) * 5
    Image.fromarray(pixels).save(tmp_path / f"a.{suffix}", lossless=True)
    assert np.array_equal(read(tmp_path, taking(1, 4, 4, 3, dtype=torch.uint8))[0][0], pixels)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_a_deep_grey_image_keeps_its_low_byte(tmp_path, suffix):
    depth = np.arange(16, dtype=np.uint16).reshape(4, 4) + 1000
    Image.fromarray(depth).save(tmp_path / f"a.{suffix}")
    assert np.array_equal(read(tmp_path, taking(1, 4, 4, dtype=torch.int16))[0][0], depth)
    assert np.allclose(read(tmp_path, taking(1, 3, 4, 4))[0], depth / 65535)
    with pytest.raises(InputError, match="do not fit the model's uint8"):
        read(tmp_path, taking(1, 4, 4, dtype=torch.uint8))


def test_a_deep_colour_png_keeps_its_low_bytes(tmp_path):
    pixels = np.arange(48).reshape(4, 4, 3) * 77 + 300
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    parts = [b"IHDR" + struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    chunks = (struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts)
    written(tmp_path, b"\x89PNG\r\n\x1a\n" + b"".join(chunks), "a.png")
    assert np.array_equal(read(tmp_path, taking(1, 4, 4, 3, dtype=torch.int32))[0][0], pixels)


def test_ink_on_a_transparent_background_is_seen_on_white(tmp_path):
    pixels = np.zeros((4, 4, 4), np.uint8)
    pixels[..., 3] = 255 * np.eye(4)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert np.array_equal(read(tmp_path, taking(1, 4, 4))[0][0], 1 - np.eye(4))
    Image.fromarray(pixels[..., [3, 3, 3, 3]]).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="white on a transparent background"):
        read(tmp_path, taking(1, 4, 4))


def test_each_page_is_a_sample(tmp_path):
    first, *rest = (Image.fromarray(np.full((4, 4), level, np.float32)) for level in (0.5, -2.0, 300.0))
    first.save(tmp_path / "a.tif", save_all=True, append_images=rest)
    assert read(tmp_path, taking(1, 4, 4))[0][:, 0, 0].tolist() == [0.5, -2, 300]


def test_a_folder_says_what_it_assumed_and_what_it_passed_over(tmp_path):
    for number in range(12):
        (tmp_path / str(number)).mkdir()
        Image.new("L", (4, 4)).save(tmp_path / str(number) / "a.png")
    written(tmp_path, "photo", "3/b.heic")
    written(tmp_path, "file,label\n0/a.png,0\n", "list.csv")
    _, labels, notes = read(tmp_path, taking(1, 4, 4, classes=12))
    assert labels == list(range(12))
    assert all(part in notes for part in ("10 is class 10", "makes it class 2", "b.heic", "list.csv"))
    assert "class 10" not in read(tmp_path, taking(1, 4, 4, classes=12), is_test=False)[2]


ARCHIVES = {
    "capitals": {"X": X, "Y": CLASSES},
    "float labels": {"x": X, "y": np.array(CLASSES, float)},
    "unnamed float labels": {"arr_0": X, "arr_1": np.array(CLASSES, float)},
    "keras": {"x_train": -X, "y_train": [0] * 4, "x_test": X, "y_test": CLASSES},
    "only training": {"train_images": X, "train_labels": CLASSES},
    "class names": {"windows": X, "labels": CLASSES, "classes": ["a", "b", "c"], "rate": 50},
    "pickled class names": {"data": X, "target": CLASSES, "names": np.array(["a", "b"], object), "mean": X[0]},
    "names as labels": {"x": X, "y": NAMES},
    "names in a given order": {"x": X, "y": ["a", "c", "b", "c"], "class_names": ["c", "b", "a"]},
}


@pytest.mark.parametrize("form", ARCHIVES)
def test_each_form_of_an_archive_gives_the_same_samples(tmp_path, form):
    np.savez(tmp_path / "a.npz", **ARCHIVES[form])
    inputs, labels, _ = read(tmp_path, taking(1, 1, 3))
    assert (inputs[:, 0].tolist(), labels) == (ROWS, CLASSES)


@pytest.mark.parametrize("suffix", ["npy", "csv"])
@pytest.mark.parametrize("form", ["capitals", "float labels", "keras", "only training"])
def test_files_side_by_side_are_read_as_an_archive(tmp_path, form, suffix):
    for name, array in ARCHIVES[form].items():
        (np.save if suffix == "npy" else np.savetxt)(tmp_path / f"{name}.{suffix}", array)
    inputs, labels, _ = read(tmp_path, taking(1, 3))
    assert (inputs.tolist(), labels) == (ROWS, CLASSES)
    assert np.array_equal(read(tmp_path, taking(1, 3), is_test=False)[0], -X if form == "keras" else X)


def test_two_arrays_that_both_fit_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", clean=X, noisy=X)
    with pytest.raises(InputError, match="it has clean, noisy"):
        read(tmp_path, taking(1, 3))


@pytest.mark.parametrize("targets", [[1.0, 0.5, 2.0, 0.0], [[0, 1, 0], [5, 9, 2], [0, 0, 1], [1, 0, 0]]])
def test_targets_of_a_regression_are_not_classes(targets):
    accuracy, report = Accuracy("test"), {}
    for (x,), labels in taking(1, 3).samples({"x": X, "y": targets}, "data"):
        accuracy.add("forward", [x], [x], labels)
    accuracy.record(report)
    assert (report["checked_samples"], report["top1_accuracy"], report["top1_agreement"]) == (4, None, None)


NOISE = np.random.default_rng(0).normal(size=(40, 4))
RAW = {"noise": NOISE, "rounded": NOISE.astype(np.float32), "pixels": np.abs(NOISE * 40).round(), "counts": NOISE * 900}


@pytest.mark.parametrize(
    ("values", "saved", "taken"),
    [
        *((values, "float64", "float32") for values in RAW),
        *(("pixels", saved, "float32") for saved in ("uint8", "int16", "int32", "int64")),
        *(("counts", saved, "float32") for saved in ("int16", "int32", "int64")),
        *(("counts", "int64", "int32"), ("counts", "int32", "int16"), ("counts", "int32", "int64")),
        *(("counts", "float32", "int32"), ("pixels", "int64", "uint8")),
    ],
)
def test_bare_elements_of_another_type_are_refused(tmp_path, values, saved, taken):
    signature = taking(1, 4, dtype=getattr(torch, taken))
    RAW[values].astype(taken).tofile(tmp_path / "a.bin")
    assert np.array_equal(read(tmp_path, signature)[0], RAW[values].astype(taken))
    RAW[values].astype(saved).tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match="seems to hold another type"):
        read(tmp_path, signature)

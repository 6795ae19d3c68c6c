"""Models and data in the forms that people save, up to the exported program."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from arm.base.errors import InputError
from arm.frontend import export as exporting
from arm.frontend import files
from arm.frontend import samples as sampling
from arm.frontend.export import export
from arm.frontend.files import ImageFormat
from arm.frontend.models import as_model, load_model
from arm.frontend.samples import load_samples
from arm.frontend.signature import Signature

BATCH = torch.randn(12, 2, 3, generator=torch.Generator().manual_seed(0))
ONE = Signature(("x",), (torch.zeros(1, 2, 3),))
TWO = Signature(("left", "right"), (torch.zeros(1, 2, 3), torch.zeros(1, 2, 3)))
LABELS = torch.arange(12)


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        match path.suffix.lower():
            case ".npy":
                np.save(file, data)
            case ".npz":
                np.savez_compressed(file, **data) if isinstance(data, dict) else np.savez(file, *data)
            case ".bin":
                file.write(data.numpy().tobytes())
            case _:
                torch.save(data, file)
    return path


def load(data, signature=ONE, images=None):
    return load_samples(data, signature, images or ImageFormat(), "test_data")


def stacked(samples, index=0):
    return torch.cat([sample[index] for sample in samples])


BATCH_FORMS = {
    "tensor.pt": BATCH,
    "tuple.pth": (BATCH,),
    "stacked.PT": BATCH[:, None],
    "list.pt": list(BATCH.split(1)),
    "unbatched_list.pt": list(BATCH),
    "list_of_tuples.pt": [(x,) for x in BATCH.split(1)],
    "list_of_batches.pt": list(zip(BATCH.split(5), LABELS.split(5))),
    "list_of_dicts.pt": [{"x": x} for x in BATCH.split(1)],
    "pixel_values.pt": {"pixel_values": BATCH, "other": BATCH + 1},
    "labelled.pt": [BATCH, LABELS],
    "needs_grad.pt": nn.Parameter(BATCH),
    "double.npy": BATCH.double().numpy(),
    "big_endian.NPY": BATCH.numpy().astype(">f4"),
    "column_major.npy": np.asfortranarray(BATCH.numpy()),
    "unnamed.npz": (BATCH.numpy(),),
    "any_name.npz": {"images": BATCH.numpy(), "y": LABELS.numpy()},
    "raw.bin": BATCH,
}


@pytest.mark.parametrize("name", BATCH_FORMS)
def test_each_form_of_a_batch_gives_the_same_samples(tmp_path, name):
    samples = load(save(tmp_path / name, BATCH_FORMS[name]))
    assert len(samples) == 12
    assert torch.equal(stacked(samples), BATCH)


def test_a_folder_is_read_in_numeric_order_past_stray_files(tmp_path):
    for i, x in enumerate(BATCH):
        save(tmp_path / "my data" / f"Take {i}{('.pt', '.NPY', '.bin')[i % 3]}", x)
    for stray in (".DS_Store", "._Take 1.pt", "Thumbs.db", "notes.txt", "__MACOSX/a.pt", ".cache/b.npy"):
        (tmp_path / "my data" / stray).parent.mkdir(exist_ok=True)
        (tmp_path / "my data" / stray).write_bytes(b"stray")
    (tmp_path / "my data" / "loop").symlink_to(tmp_path / "my data")
    assert torch.equal(stacked(load(tmp_path / "my data")), BATCH)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("named.npz", {"right": -BATCH, "left": BATCH}),
        ("numbered.npz", {"input_1": -BATCH, "input_0": BATCH, "labels": LABELS}),
        ("pair.pt", [BATCH, -BATCH]),
        ("pairs.pt", [(x, -x) for x in BATCH]),
        ("labelled_pairs.pt", [((x, -x), 3) for x in BATCH]),
        ("interleaved.bin", torch.stack([BATCH, -BATCH], 1)),
    ],
)
def test_two_inputs_keep_their_places(tmp_path, name, data):
    samples = load(save(tmp_path / name, data), TWO)
    assert torch.equal(stacked(samples, 0), BATCH)
    assert torch.equal(stacked(samples, 1), -BATCH)


def test_integer_inputs_are_not_taken_for_labels():
    tokens = Signature(("ids",), (torch.zeros(1, 4, dtype=torch.int64),))
    rows = torch.arange(8, dtype=torch.int32).view(2, 1, 4)
    assert torch.equal(stacked(load(list(rows), tokens)), rows[:, 0].long())
    assert [s.labels.tolist() for s in load([rows, torch.tensor([1, 0])], tokens).labelled()] == [[1], [0]]


@pytest.mark.parametrize(
    ("name", "data", "signature", "message"),
    [
        ("a.npy", np.zeros((1, 2, 4)), ONE, r"x has shape \[1, 2, 4\], but the model takes \[1, 2, 3\]"),
        ("a.npy", np.zeros((1, 3, 2)), ONE, "Permute"),
        ("a.npy", np.zeros((0, 2, 3)), ONE, "has shape"),
        ("a.npy", np.zeros((2, 3), np.uint8), ONE, "x is uint8, but the model takes float32"),
        ("a.npy", np.full((2, 3), np.nan), ONE, "x holds NaN"),
        ("a.npy", np.full((2, 3), 1e300), ONE, "x holds infinity"),
        ("a.npy", np.array([{}], object), ONE, "pickles are not loaded"),
        ("a.npy", np.array([300]), Signature(("x",), (torch.zeros(1, dtype=torch.uint8),)), "do not fit"),
        ("a.pt", nn.ReLU(), ONE, "pickled torch.nn.modules.activation.ReLU"),
        ("a.pt", (BATCH, BATCH), ONE, "it has 2 tensors, but the model takes 1"),
        ("a.pt", [], ONE, "it has 0 tensors"),
        ("a.pt", (BATCH, BATCH[:3]), TWO, r"\[12, 3\] samples"),
        ("a.pt", (BATCH, LABELS[:5]), ONE, "12 samples, but labels"),
        ("a.npz", {"a": BATCH, "b": BATCH}, TWO, "Use those names"),
        ("a.bin", BATCH.flatten()[:7], ONE, "28 bytes, but a sample .* has 24"),
        ("a.xlsx", BATCH, ONE, "not a kind of data file"),
    ],
)
def test_bad_data_is_named(tmp_path, name, data, signature, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(save(tmp_path / name, data), signature)


@pytest.mark.parametrize("name", ["tensor.pt", "double.npy", "any_name.npz"])
def test_a_file_cut_anywhere_is_refused(tmp_path, name):
    path = save(tmp_path / name, BATCH_FORMS[name])
    data = path.read_bytes()
    for size in range(0, len(data) - 8, 41):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match=f"{name}: .*(truncated|empty)"):
            load(path)


@pytest.mark.parametrize("name", ["big.npy", "big.npz", "big.bin"])
def test_large_data_is_streamed(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sampling, "_KEPT_BYTES", 1 << 16)
    data = torch.arange(256.0)[:, None].expand(256, 4096)  # 4 MiB
    path = save(tmp_path / name, (data,) if name.endswith("z") else data)
    tracemalloc.start()
    samples = load(path, Signature(("x",), (torch.zeros(1, 4096),)))
    firsts = [[int(x[0, 0]) for (x,) in samples] for _ in range(2)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert firsts == [list(range(256))] * 2
    assert peak < 1 << 20


def test_a_generator_is_read_once_and_kept():
    samples = load(BATCH[:1] for _ in range(5))
    assert (len(list(samples)), len(list(samples)), samples.vary) == (5, 5, False)


def test_images_are_cropped_normalised_and_labelled_by_folder(tmp_path):
    pixels = np.zeros((4, 20, 3), np.uint8)
    pixels[:, 6:14] = (255, 102, 0)
    for path in (tmp_path / "cat" / "a.PNG", tmp_path / "dog" / "b.png"):
        path.parent.mkdir()
        Image.fromarray(pixels).save(path)
    planar = Signature(("x",), (torch.zeros(1, 3, 4, 4),))
    samples = list(load(tmp_path, planar, ImageFormat("crop", (0.5, 0.4, 0.0), (0.25,))).labelled())
    assert torch.allclose(samples[0].inputs[0], torch.tensor([2.0, 0, 0]).view(1, 3, 1, 1), atol=1e-6)
    assert [sample.labels.item() for sample in samples] == [0, 1]

    camera = Signature(("x",), (torch.zeros(1, 4, 20, 3, dtype=torch.uint8),))
    assert np.array_equal(stacked(load(path, camera, ImageFormat("stretch")))[0], pixels)


def test_photographs_are_turned_upright_and_deep_greys_scaled(tmp_path):
    grey = Signature(("x",), (torch.zeros(1, 1, 16, 16),))
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    Image.fromarray(np.repeat([255, 0], 128).astype(np.uint8).reshape(16, 16)).save(tmp_path / "a.jpg", exif=exif)
    assert stacked(load(tmp_path / "a.jpg", grey))[0, 0, [0, 15], 0].round().tolist() == [0, 1]
    Image.fromarray(np.full((16, 16), 51 * 257, np.uint16)).save(tmp_path / "b.png")
    assert torch.allclose(stacked(load(tmp_path / "b.png", grey)), torch.tensor(0.2))
    (tmp_path / "c.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:200])
    with pytest.raises(InputError, match="not a whole image"):
        load(tmp_path / "c.jpg", grey)


def test_models_in_two_folders_get_their_own_neighbours(tmp_path):
    for width in (2, 3):
        package = tmp_path / f"project {width}" / "nets"
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "sizes.py").write_text(f"WIDTH = {width}")
        (package / "helper.py").write_text(f"DEPTH = {2 * width}")
        (package / "net.py").write_text(
            "import torch, helper\nfrom .sizes import WIDTH\n"
            "def make(): return torch.nn.Linear(WIDTH, helper.DEPTH), torch.ones(WIDTH)"
        )
        with load_model(f"{package}/net.py:make", None, ImageFormat()) as model:
            assert model.module.weight.shape == (2 * width, width)


@dataclasses.dataclass
class Answer:
    logits: torch.Tensor
    loss: None
    extras: dict


class Wordy(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.9)

    def forward(self, x, repeat=1, mask=None, bias=None):
        return Answer(self.dropout(x) * repeat + bias, None, {"count": 3, "negated": -x})


def with_notes(model, **options):
    notes = []
    return export(model, notes, **options), notes


def test_keyword_arguments_and_nested_results_are_flattened():
    x = torch.ones(2)
    model = as_model("wordy", Wordy(), {"bias": x, "repeat": 2, "x": x})  # One tensor twice is still two inputs.
    exported, notes = with_notes(model)
    assert (model.signature.names, notes) == (("x", "bias"), [])
    outputs = exported.module()(x, 2, bias=5 * x)
    assert [output.tolist() for output in outputs] == [[7, 7], [-1, -1]]
    assert model.module.training
    assert isinstance(model.module(x, bias=x), Answer)


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))
        self.register_buffer("last", torch.zeros(1))

    def forward(self, x):
        self.total += x.mul_(2)
        before, self.last = self.last, x
        return self.total + before


def test_each_evaluation_starts_from_the_first_state():
    model = as_model("tally", Tally(), torch.ones(1))
    exported, _ = with_notes(model)
    for source in (model, model, as_model("exported", exported, None)):
        with source.evaluating():
            assert [source(source.signature.examples)[0].item() for _ in range(2)] == [2, 6]


def test_a_model_with_observers_is_refused():
    with pytest.raises(InputError, match="Call convert_pt2e"):
        with_notes(as_model("prepared", nn.Sequential(torch.ao.quantization.MinMaxObserver()), torch.ones(1)))


def test_dynamic_shapes_are_fixed_at_the_input():
    dynamic = torch.export.export(nn.Linear(3, 2), (torch.ones(4, 3),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    for inputs, rows in ((None, 4), (torch.ones(7, 3), 7)):
        exported, notes = with_notes(as_model("net.pt2", dynamic, inputs))
        assert not exporting.is_dynamic(exported)
        assert notes == [
            f"net.pt2 has dynamic shapes. It is compiled for the example's alone: input: float32[{rows}, 3]."
        ]


def test_a_graph_over_the_limit_is_refused_before_it_is_traced_or_loaded(tmp_path, monkeypatch):
    model = as_model("long", nn.Sequential(*[nn.ReLU()] * 11), torch.ones(1))
    torch.export.save(with_notes(model)[0], tmp_path / "long.pt2")
    monkeypatch.setattr(files, "MAX_OPERATORS", 10)
    monkeypatch.delattr(torch.export, "export")
    with pytest.raises(InputError, match="more than 10 operators"):
        with_notes(model)
    with pytest.raises(InputError, match="more than 10"), load_model(f"{tmp_path}/long.pt2", None, ImageFormat()):
        pass


def test_a_strict_export_is_the_second_try():
    class ThroughNumpy(nn.Module):
        def forward(self, x):
            return torch.from_numpy(x.numpy() * 2)

    model = as_model("numpy", ThroughNumpy(), torch.ones(1))
    assert with_notes(model)[0].module()(torch.ones(1) * 3)[0].item() == 6
    with pytest.raises(InputError, match="does not export"):
        with_notes(model, try_strict=False)


@pytest.mark.parametrize(
    ("data", "result"),
    [(torch.ones(1), 2), ((torch.ones(1), 5), 5), ({"bias": torch.ones(1), "x": torch.ones(1)}, 4)],
)
def test_an_input_file_may_bring_other_arguments_than_the_example(tmp_path, data, result):
    (tmp_path / "net.py").write_text(
        "import torch\nclass ModelUnderTest(torch.nn.Module):\n"
        "    def forward(self, x, gain=3, bias=0): return x * gain + bias\nModelInputs = torch.zeros(1), 2"
    )
    with load_model(f"{tmp_path}/net.py", save(tmp_path / "x.pt", data), ImageFormat()) as model:
        assert model(model.signature.examples)[0].item() == result

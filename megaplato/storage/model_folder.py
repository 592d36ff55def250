"""The portable model folder: config.json, safetensors weights and the tokenizer. Loading one never unpickles."""

import math
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megaplato.errors import UserError
from megaplato.folders import FolderFormat
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel, parameter_shapes
from megaplato.text.tokenizers import load_tokenizer

EVALUATOR = "evaluator"  # a generator's folder may hold its evaluator's
MODEL = FolderFormat("model", 1, "config.json", ("tokenizer", "weights-*.safetensors"), kept=(EVALUATOR,))
FILE_BYTES = 256 * 2**20  # one file's tensors are in memory together


def write_model(model: StoredModel, folder: Path, evaluator: StoredModel | None = None) -> None:
    with MODEL.writing(folder) as partial:
        try:
            _fill(partial, model)
            if evaluator:
                (partial / EVALUATOR).mkdir()
                _fill(partial / EVALUATOR, evaluator)
        except SafetensorError as error:
            raise UserError(f"{folder} could not be written: {error}.") from None


def _fill(folder: Path, model: StoredModel) -> None:
    shapes = parameter_shapes(model.spec)
    files: list[list[str]] = []
    room = 0
    for name, shape in shapes.items():
        size = 4 * math.prod(shape)
        if size > room:
            files.append([])
            room = FILE_BYTES
        files[-1].append(name)
        room -= size

    index: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        path = folder / f"weights-{number:05}.safetensors"
        save_file({name: model.read(name, shapes[name]).float().contiguous() for name in names}, path)
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask, and shuts colleagues out
        index |= dict.fromkeys(names, path.name)
    model.tokenizer.save(folder)
    MODEL.write_manifest(folder, {"spec": model.spec.to_json(), "weights": index})


def read_model(folder: Path) -> StoredModel:
    manifest = MODEL.read_manifest(folder)

    def read(name: str) -> Tensor:
        try:
            with safe_open(folder / Path(manifest["weights"][name]).name, "pt") as file:
                return file.get_tensor(name)
        except (KeyError, OSError, SafetensorError) as error:
            raise UserError(f"The model in {folder} is damaged: {name} cannot be read ({error}).") from None

    try:
        spec = ModelSpec.from_json(manifest["spec"])
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / MODEL.manifest} is damaged ({type(error).__name__}: {error}).") from None
    return StoredModel(spec, load_tokenizer(folder), read)

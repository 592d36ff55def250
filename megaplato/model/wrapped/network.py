"""The backbone that wraps transformers' own causal model. It has no tensor or pipeline parallelism.

Its parameters are all the model's weights or, under LoRA, the adapters alone. The base is then frozen (frozen.py).
A model that takes trees gets our mixer and our chunked loss. Any other stays untouched, head included, and so its
"hidden states" are its logits.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megaplato.errors import UserError
from megaplato.model.backbone import Backbone, InjectedEmbeddings
from megaplato.model.dropout import Dropout
from megaplato.model.mixer import Mixer, PackedMixer
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import Weights
from megaplato.model.wrapped.adapters import adapter_shapes, add_adapters
from megaplato.model.wrapped.frozen import (
    TensorGetter,
    freeze,
    store,
    store_quantised,
    store_unsharded,
    use_frozen_linear,
)
from megaplato.model.wrapped.head import WrappedHead
from megaplato.model.wrapped.meta_model import build_meta_model, compute_buffers, owner_of
from megaplato.model.wrapped.norms import fuse_norms
from megaplato.model.wrapped.patching import current_mixer, patch_model, use_mixer
from megaplato.model.wrapped.paths import PathState, continue_path, logits_by_path
from megaplato.model.wrapped.quantising import BYTES_PER_ELEMENT
from megaplato.parallel.layers import Placement, Placements, Targets, collect_placements, linear_forward
from megaplato.parallel.tensor import UNSPLIT
from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.rounding import dithered_bf16


class WrappedTransformer(Backbone):
    def __init__(self, spec: ModelSpec) -> None:
        """Builds the model on the meta device. Call `allocate` and then `load_frozen` to give it weights.

        `frozen` names the tensors that it does not train: the base, or else the few that the model keeps fixed.
        """
        super().__init__(spec, UNSPLIT, has_inputs=True, has_heads=True)
        assert spec.wrapped
        self.takes_trees = bool(spec.wrapped.takes_trees)
        self.structure = structure = spec.structure
        self.network = build_meta_model(spec.wrapped.config)
        self._device = torch.device("meta")
        compute_buffers(self.network)
        if self.takes_trees:
            patch_model(self.network)
            fuse_norms(self.network)
            self.head = WrappedHead(self.network)
        # Found before PEFT wraps the linear layers, and so renames them.
        self._places = {name: [owner_of(self.network, each) for each in own] for name, own in structure.names.items()}
        self._shapes = adapter_shapes(structure, spec.lora.rank) if spec.lora.rank else structure.shapes
        if spec.lora.rank:
            self.frozen = list(structure.shapes)
            self._stored_names = {
                f"network.{key}": name for key, name in add_adapters(self.network, structure, spec.lora).items()
            }
        else:
            self.frozen = sorted(structure.fixed)
            self._stored_names = {f"network.{name}": name for name in structure.shapes if name not in structure.fixed}
            self._prepare_all_weights()

    def _prepare_all_weights(self) -> None:
        # Checkpoints hold only parameters. So each fixed tensor has one too, which nothing reads and nothing changes.
        self.fixed = nn.ParameterList(torch.empty(self._shapes[name], device="meta") for name in self.frozen)
        for number, name in enumerate(self.frozen):
            if not getattr(*self._places[name][0]).is_floating_point():
                raise UserError(f"This model stores whole numbers, in {name}, so it can be trained only with LoRA.")
            self._stored_names[f"fixed.{number}"] = name
            self.decays[f"fixed.{number}"] = False
        for name in self.structure.linears:
            if type(module := self.network.get_submodule(name)) is nn.Linear:
                module.forward = partial(_linear, module)  # type: ignore[method-assign]

    # The weights

    def placements(self) -> Placements:
        found = collect_placements(self)  # an objective's layers
        for parameter, name in self._stored_names.items():
            found[parameter] = {name: Placement.of_whole(self._shapes[name])}
        return found

    def allocate(self, parameter_for: Callable[[str, nn.Parameter], nn.Parameter]) -> None:
        trained = self.placements()
        super().allocate(lambda name, old: parameter_for(name, old) if name in trained else old)
        self._move_buffers(self.get_parameter(next(iter(trained))).device)

    def _move_buffers(self, device: torch.device) -> None:
        self._device = device
        for name, buffer in list(self.network.named_buffers(remove_duplicate=False)):
            if not buffer.is_meta:
                setattr(*owner_of(self.network, name), buffer.to(device))

    def load_frozen(
        self,
        weights: Weights,
        dtype: torch.dtype,
        group: dist.ProcessGroup | None = None,
        *,
        expands: bool = False,
        narrows: bool = False,
    ) -> None:
        """Loads the frozen tensors one at a time, after `allocate`. With a `group`, the matrices are sharded over it.

        `expands` keeps them in `dtype`, with the rounding of lora.base: that takes more memory, and less time.
        `narrows`, which is for inference, has the linear layers multiply in bf16 while all else is in `dtype`.
        """
        structure, device, kind = self.structure, self.device, self.spec.lora.base or ""
        narrow: dict[str, Tensor] = {}
        linears = self._plain_linears() if narrows else {}

        def getter_for(name: str) -> TensorGetter:
            tensor = weights(name)
            is_quantised = name in structure.matrices and kind in BYTES_PER_ELEMENT
            if name in linears:
                narrow[name] = dithered_bf16(store_quantised(tensor, kind, device, None)() if is_quantised else tensor)
                return store_unsharded(narrow[name])
            if is_quantised:
                getter = store_quantised(tensor, kind, device, group)
                return store_unsharded(getter().to(dtype)) if expands else getter
            stays_narrow = name in structure.may_stay_low_precision and tensor.itemsize < dtype.itemsize and not expands
            if tensor.is_floating_point() and not stays_narrow and name not in structure.precise:
                tensor = tensor.to(dtype)
            return store(tensor, device, group if tensor.ndim > 1 and name not in structure.fixed else None)

        self.freeze(dict.fromkeys([*self.frozen, *linears]), getter_for, dtype, device)
        for name, module in linears.items():
            module.forward = partial(_linear, module, weight=narrow[name])

    def _plain_linears(self) -> dict[str, nn.Module]:
        """Returns, by weight name, the plain `nn.Linear` layers that may be bf16 and that no parent reads directly."""
        names = {f"{name}.weight" for name in self.structure.adapted} - self.structure.precise
        modules = {name: places[0][0] for name, places in self._places.items() if name in names}
        return {name: module for name, module in modules.items() if type(module) is nn.Linear}

    def freeze(
        self, names: Iterable[str], getter_for: Callable[[str], TensorGetter], dtype: torch.dtype, device: torch.device
    ) -> None:
        """Replaces each of the tensors `names` with the getter that `getter_for` returns for it."""
        from transformers.pytorch_utils import Conv1D

        self._move_buffers(device)
        for name in names:
            getter = getter_for(name)
            for module, attribute in self._places[name]:
                if attribute == "weight" and type(module).forward in (nn.Linear.forward, Conv1D.forward):
                    use_frozen_linear(module, getter, is_transposed=isinstance(module, Conv1D))
                freeze(module, attribute, getter, torch.float32 if name in self.structure.precise else dtype)
            if name == self.structure.head and self.takes_trees:
                self.head.freeze(getter)

    @property
    def device(self) -> torch.device:
        return self._device

    def block(self, index: int) -> nn.Module:
        return self.network.get_submodule(self.structure.layers)[index]

    def recompute(self, layers: Iterable[int]) -> None:
        for index in layers:
            block = self.block(index)
            block.forward = partial(_checkpointed, block.forward)

    # The passes

    def embed(self, ids: Tensor, dropout: Dropout, injected: InjectedEmbeddings | None = None) -> Tensor:
        """Returns the token ids unchanged. The model embeds them itself, and Gemma 4 does so again in every layer."""
        return ids[0]

    def transform(
        self, x: Tensor, positions: Tensor, layers: range, mixer: Mixer, output_indices: Tensor, dropout: Dropout
    ) -> Tensor:
        if not len(x):  # transformers needs a token, and ZeRO needs every replica to go through the layers
            x = positions = x.new_zeros(1)
            one = Packing.of([1], [0])
            mixer = PackedMixer(one, one, "batched")
        if not self.takes_trees:
            assert isinstance(mixer, PackedMixer)  # inference takes `continue_path` instead
            return logits_by_path(self.network, x, mixer.packing, output_indices)
        with use_mixer(mixer):
            outputs = self.network.get_decoder()(input_ids=x[None], position_ids=positions[None], use_cache=False)
        return outputs.last_hidden_state.squeeze(0).index_select(0, output_indices)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return (self.head(hidden_states) if self.takes_trees else hidden_states).float()

    def log_probabilities(self, hidden_states: Tensor, targets: Targets) -> Tensor:
        if self.takes_trees:
            return self.head(hidden_states, targets)
        found = hidden_states.float().log_softmax(1).gather(1, targets.ids[:, None]).squeeze(1)
        return found.sum() if targets.summed else found

    def continue_path(self, tokens: Tensor, past: PathState | None) -> tuple[Tensor, PathState]:
        """Decodes with a model that takes no trees: runs `tokens` after `past`, which is None at first.

        Returns the next token's logits, and the new past. The old one must not be used again.
        """
        return continue_path(self.network, tokens, past)


def _linear(module: Any, x: Tensor, weight: Tensor | None = None) -> Tensor:
    """Replaces `nn.Linear.forward`, which would save a view of the weight for the backward pass.

    That view would keep alive the gathered weights that ZeRO-3 has released.
    """
    weight = module.weight if weight is None else weight
    return linear_forward(x.reshape(-1, x.size(-1)), weight, module.bias).view(*x.shape[:-1], -1)


def _checkpointed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    mixer = current_mixer()

    def run() -> Any:
        with use_mixer(mixer):  # the backward pass is outside the caller's
            return forward(*arguments, **keywords)

    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(run, use_reentrant=False, preserve_rng_state=False)

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fixtures import DEVICE, REFERENCE, knover_model, knover_tokenizer, logits_of, random_model, reference_json
from megaplato.config import ModelConfig, ObjectiveConfig, SampleLayout
from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.inference import responder as responding
from megaplato.inference.cache import KVCache
from megaplato.inference.loading import LoadedModel, build_across, gpus_of_layers, load
from megaplato.inference.options import DecodingOptions
from megaplato.inference.repetition import PENALTY, repeats, trigrams_of
from megaplato.inference.responder import Responder, best
from megaplato.inference.search import Hypothesis, Prompt, Search
from megaplato.model.spec import ModelSpec
from megaplato.objectives.generation import generation_batch
from megaplato.objectives.latent import latent_batch
from megaplato.storage.locate import open_model
from megaplato.storage.model_folder import write_model
from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.attention.reference import reference_attention
from megaplato_kernels.backends import max_relative_error

CPU = torch.device("cpu")
KNOVERS = {
    "greedy": "--strategy greedy",
    "greedy_block2": "--top-k 1 --block-ngrams 2 --min-tokens 4 --temperature 0.7 --length-penalty 0",
    "beam3_average": "--beams 3",
    "beam3_penalty": "--strategy beam --beams 3 --length-penalty 0.8",
}
CASES = [
    (name, case) for name in ("stage1", "xl", "latent") for case in reference_json(f"{name}/expected.json")["decoding"]
]
DIALOGUES = [["hi"], ["how are you", "fine and you", "what is your major then"], ["no", "so"]]
STRATEGIES = [
    DecodingOptions(samples=3),
    DecodingOptions("topp", samples=2),
    DecodingOptions("beam", beams=3),
    DecodingOptions("greedy", block_ngrams=2),
]


def request(texts, knowledge=()):
    last = None
    for text in texts:
        last = Utterance(text, last)
    return Utterance("", last, knowledge=knowledge)


@pytest.mark.parametrize(("name", "case"), CASES)
@pytest.mark.parametrize("file", ["contexts.tsv", "input.tsv"])
def test_replies_equal_knovers_with_or_without_the_reference_in_the_file(name, case, file, tmp_path, command):
    write_model(stored := knover_model(name), tmp_path / "model")
    options = *KNOVERS[case].split(), "--max-tokens", 12, "--device", DEVICE
    code, output, errors = command("generate", tmp_path / "model", REFERENCE / name / file, *options)
    assert code == 0 and ("has no evaluator" in errors) == (name == "latent")
    results = reference_json(f"{name}/expected.json")["decoding"][case]["results"]
    for line, result in zip(map(json.loads, output.splitlines()), results, strict=True):
        assert line["response"] == result["best"]
        for ours, theirs in zip(line["candidates"], result["candidates"], strict=True):
            assert (
                ours["text"]
                == theirs["text"]
                == stored.tokenizer.decode([i for i in theirs["token_ids"][1:] if i != 2])
            )
            assert ours["decode_score"] == pytest.approx(theirs["decode_score"], abs=5e-5)
            assert ours["score"] == pytest.approx(theirs["ranked_score"], abs=2e-4)


def test_penalties_equal_knovers():
    for case in reference_json("ranking.json"):
        said, scores = trigrams_of(case["src"].split("[SEP]")), {}
        for each in case["candidates"]:
            pieces = [id_ for id_ in each["token_ids"][1:] if id_ != 2]
            text = knover_tokenizer().decode(pieces)
            scores[text] = each["decode_score"] - PENALTY * (each["token_ids"][-1] != 2 or repeats(text, pieces, said))
            assert scores[text] == pytest.approx(each["ranked_score"], abs=2e-4)
        assert max(scores, key=scores.get) == case["best"]
    assert repeats("我也很喜欢", [], trigrams_of(["你很喜欢吗"])) and not repeats(
        "喜欢啊", [], trigrams_of(["你很喜欢吗"])
    )


@pytest.fixture(params=["generation", "latent", "plato", "thread"])
def generator(request, corpus):
    layout = SampleLayout(24, 10, 12, position_style="relative" if request.param == "generation" else "continuous")
    if request.param == "plato":
        layout = replace(layout, style="plato", max_turns=15)
    objective, architecture = request.param, layout.style
    if request.param == "thread":
        layout, objective = replace(layout, style="thread"), "generation"
    stored = random_model(corpus.tokenizer, layout, objective, roles=3, architecture=architecture)

    def eager_to_end(name):
        """So that candidates finish at different steps."""
        tensor = stored.weights(name)
        if name == "tokens.weight":
            tensor[corpus.tokenizer.closing] *= 3
        return tensor

    return load(replace(stored, weights=eager_to_end), DEVICE, "fp32")


@pytest.mark.parametrize("decoding", STRATEGIES, ids=lambda decoding: decoding.strategy)
def test_cached_equals_uncached_and_batched_equals_single(generator, decoding):
    model, tokenizer, spec = generator.model, generator.tokenizer, generator.spec
    samples = [request(texts, ("i ski",)).fitted(spec.sample_layout, tokenizer) for texts in DIALOGUES]
    prompts = [Prompt(sample, n if generator.objective.latents else None, n) for n, sample in enumerate(samples)]

    def uncached(live):
        written = [prompts[each.prompt].sample.with_reply(each.token_ids) for each in live]
        if not generator.objective.latents:
            batch = generation_batch(written).to(model.device)
            return logits_of(model, batch, "batched")[batch.targets.offsets[1:] - 1]
        batch = latent_batch(written, [], None, tokenizer.mask).to(model.device)
        z = torch.eye(4)[[each.prompt for each in live]].to(model.device)
        states = generator.objective.states(model, batch, 1, z)[batch.passes[1].predictors]
        return model.logits(states)[batch.targets.offsets[1:] - 1]

    def search(prompts, logits=None):
        found = Search(prompts, decoding, spec.sample_layout, tokenizer).run(
            logits or KVCache.prefill(generator, prompts).step
        )
        return [each for candidates in found for each in candidates]

    cached = search(prompts)
    for other in search(prompts, uncached), [each for prompt in prompts for each in search([prompt])]:
        assert [each.token_ids for each in other] == [each.token_ids for each in cached]
        assert [each.score for each in other] == pytest.approx([each.score for each in cached], abs=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)], ids=str)
def test_several_candidates_large_scores_are_not_rounded_to_half_precision(corpus, monkeypatch, dtype, tolerance):
    """Qwen2.5's biases put q and k in the tens and hundreds, and so its scores in the thousands."""
    generator = load(random_model(corpus.tokenizer, SampleLayout()), DEVICE, "fp32")
    sample = request(["how are you"]).fitted(SampleLayout(), corpus.tokenizer)
    rows, draws = sample.prefix, torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(rows + 3, heads, 64, generator=draws) for heads in (14, 2, 2))
    q[..., :2] += 60
    k[..., :2] = 130 + k[..., :2] / 8
    q, k, v = (x.to(DEVICE, dtype) for x in (q, k, v))
    found = []

    def one_attention(_model, ids, mixer, _slots, output_tokens):
        """It stands in for the model: the prefix's rows come first, and then a row for each of three candidates."""
        own = slice(rows, None) if output_tokens else slice(rows)
        found.append(mixer.attend(0, q[own], k[own], v[own]))
        return torch.zeros(output_tokens, generator.spec.hidden, device=DEVICE)

    monkeypatch.setattr("megaplato.inference.cache._forward", one_attention)
    KVCache.prefill(generator, [Prompt(sample)]).step([Hypothesis(0, draw) for draw in range(3)])
    branches = Packing.of_trees(np.array([rows + 3] * rows + [rows + 1, rows + 2, rows + 3]))
    expected = reference_attention(q.double(), k.double(), v.double(), branches)[rows:]
    assert max_relative_error([found[-1]], [expected]) < tolerance


def fixed_search(probabilities, decoding):
    """Over the ids 4, 5 and so on, after the closing token's probability."""
    tokenizer, rows = knover_tokenizer(), []
    logits = torch.full([tokenizer.size], -50.0)
    logits[[2, *range(4, 3 + len(probabilities))]] = torch.tensor(probabilities).log()
    prompt = Prompt(request(["a"]).fitted(SampleLayout(), tokenizer))
    (found,) = Search([prompt], decoding, SampleLayout(), tokenizer).run(
        lambda live: rows.append(len(live)) or logits.repeat(len(live), 1)
    )
    return found, rows


@pytest.mark.parametrize(
    ("decoding", "shares"),
    [
        (DecodingOptions(top_k=2), [0.5, 0.25, 0.25]),  # a tie with the k-th stays in
        (DecodingOptions("topp", top_p=0.85), [4 / 9.5, 2 / 9.5, 2 / 9.5, 1.5 / 9.5]),
        (DecodingOptions("topp", top_p=0.3), [1]),
        (DecodingOptions.of({}, top_k=4, top_p=0.8), [0.5, 0.25, 0.25]),  # of the four's probability, and not of all
        (DecodingOptions(top_k=3, temperature=0.5), [4 / 6, 1 / 6, 1 / 6]),
    ],
)
def test_what_is_drawn(decoding, shares):
    found, _ = fixed_search([0.5, 0.2, 0.1, 0.1, 0.075, 0.025], replace(decoding, samples=4000, max_tokens=1))
    counts = Counter(each.token_ids[0] for each in found)
    assert [counts[id_] / 4000 for id_ in sorted(counts)] == pytest.approx(shares, abs=0.025)


def test_finished_candidates_leave_the_batch():
    found, rows = fixed_search([0.5, 0.5], DecodingOptions(samples=40))
    assert rows == [sum(len(each.token_ids) >= step for each in found) for step in range(len(rows))] and rows[-1] < 5


def test_the_context_is_encoded_once_for_all_candidates(corpus):
    generator, rows = load(random_model(corpus.tokenizer, SampleLayout()), "cpu", None), []
    generator.model.blocks["0"].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    next(Responder(generator, None, DecodingOptions(samples=20, max_tokens=2)).candidates([request(["hi"])]))
    assert rows == [request(["hi"]).fitted(SampleLayout(), corpus.tokenizer).prefix, 20, 20]


@pytest.mark.parametrize("kind", ["own evaluator", "other tokenizer", "selection head"])
def test_a_ranker_scores_as_the_score_command_does(kind, stored_as, corpus, tmp_path, command):
    write_model(knover_model("nsp"), tmp_path / "nsp")
    path, ranker = {
        "own evaluator": lambda: (
            stored_as("latent", random_model(corpus.tokenizer, SampleLayout(), "coherence")),
            None,
        ),
        "other tokenizer": lambda: (stored_as(), tmp_path / "nsp"),
        "selection head": lambda: (stored_as("plato", style="plato", max_turns=15), None),
    }[kind]()
    responder = Responder.load(
        open_model(path), ranker and open_model(ranker), DEVICE, "fp32", seed=0, max_tokens=1, repetition_penalty=False
    )
    (found,) = responder.candidates([request(["how are you"])])
    assert len(found) == (20 if ranker else 4) and best(found).coherence == max(each.coherence for each in found)
    # A piece from inside a word gives other ids when it is encoded again.
    tokenizer = responder.generator.tokenizer
    if ranker:
        readable = [each for each in found if each.text.strip() and each.text.isprintable()]
        _, output, _ = score_pairs(command, ranker, tmp_path, [each.text for each in readable])
        scored = [json.loads(line)["coherence"] for line in output.splitlines()]
        assert scored and scored == pytest.approx([each.coherence for each in readable], abs=1e-5)
    else:
        texts = {tuple(ids): "" for ids in tokenizer.encode(["yes", "no way"])}
        _, output, _ = score_pairs(command, path, tmp_path, ["yes", "no way"])
        judged = responder._coherences(request(["how are you"]), texts)
        assert [*judged.values()] == pytest.approx(
            [json.loads(line)["coherence"] for line in output.splitlines()], abs=1e-5
        )


def score_pairs(command, model, folder, replies):
    (folder / "pairs").write_text("".join(json.dumps({"src": "how are you", "tgt": text}) + "\n" for text in replies))
    return command("score", model, folder / "pairs", "--device", DEVICE)


def test_layers_are_spread_only_when_one_card_is_too_small():
    xl = ModelSpec.of(ModelConfig(72, 3072, 32, 18432), SampleLayout(), 8001, ObjectiveConfig())
    assert gpus_of_layers(xl, 2, [20e9, 80e9]) == [1] * 72
    cards = gpus_of_layers(xl, 2, [24e9, 24e9, 12e9])
    assert cards == sorted(cards) and abs(cards.count(0) - cards.count(1)) <= 1 and cards.count(2) < 5
    assert len({*gpus_of_layers(xl, 4, [24e9] * 3)}) == 3
    with pytest.raises(UserError, match=r"40\.6 GB of weights.* 44\.7 GB"):
        gpus_of_layers(xl, 4, [24e9] * 2)


class SecondDevice(TorchDispatchMode):
    """Makes `meta` as strict as a GPU: no operation but a copy, or indexing by CPU indices, may mix it with the CPU."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation is torch.ops.aten._to_copy.default and args[0].is_meta and kwargs.get("device") == CPU:
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))  # it has no values to copy
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim]
        is_lookup = operation is torch.ops.aten.index.Tensor and args[0].is_meta
        assert is_lookup or len({x.device for x in tensors}) <= 1, operation
        return operation(*args, **kwargs)


@pytest.mark.parametrize("objective", ["generation", "latent"])
@pytest.mark.parametrize("layers", [("cpu", "meta"), ("meta", "cpu")])
def test_a_spread_model_moves_every_tensor_to_its_layers_device(corpus, objective, layers):
    stored = random_model(corpus.tokenizer, SampleLayout(), objective)
    spread = LoadedModel(build_across(stored, CPU, [*map(torch.device, layers)], torch.float32), stored.tokenizer)
    prompts = [Prompt(request(texts).fitted(SampleLayout(), corpus.tokenizer), z=0) for texts in DIALOGUES]
    with SecondDevice():
        cache = KVCache.prefill(spread, prompts)
        cache.step([Hypothesis(0), Hypothesis(1), Hypothesis(2)])
        logits = cache.step([Hypothesis(2, token_ids=(piece,), parent=2) for piece in (7, 8)])  # one beam branches
    assert (logits.shape, logits.device) == ((2, corpus.tokenizer.size), CPU)


def test_a_spread_model_answers_as_a_whole_one(corpus):
    """With no GPU, this checks only the hooks that pass the states on."""
    stored, home = random_model(corpus.tokenizer, SampleLayout(max_response=6)), torch.device("cpu")
    other = torch.device(DEVICE)
    whole = Responder(load(stored, "cpu", None), None, DecodingOptions("beam", beams=2))
    spread = replace(
        whole, generator=whole.generator._replace(model=build_across(stored, home, [home, other], torch.float32))
    )
    ours, theirs = (
        [[each.text for each in found] for found in r.candidates(map(request, DIALOGUES))] for r in (spread, whole)
    )
    assert ours == theirs


@pytest.mark.skipif(DEVICE == "cpu", reason="no GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 0.1), ("fp16", 0.02)])
def test_half_precision_on_a_gpu_follows_fp32(dtype, tolerance, tmp_path, command):
    write_model(knover_model("xl"), tmp_path / "model")
    arguments = tmp_path / "model", REFERENCE / "xl/input.tsv", "--device", DEVICE, "--dtype", dtype
    assert command("generate", *arguments)[0] == 0
    ours = [json.loads(line)["token_logprobs"] for line in command("score", *arguments)[1].splitlines()]
    for found, expected in zip(
        ours, reference_json("xl/expected.json")["teacher_forced"]["token_logprobs"], strict=True
    ):
        assert found == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("objective", ["generation", "latent"])
def test_many_samples_are_drawn_in_batches_and_come_out_the_same(corpus, monkeypatch, objective):
    generator, rows = load(random_model(corpus.tokenizer, SampleLayout(), objective), "cpu", "fp32"), []
    generator.model.blocks["0"].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    responder = Responder(generator, None, DecodingOptions(samples=700, max_tokens=3, seed=0))

    def replies():
        return [[(each.z, each.text) for each in found] for found in responder.candidates([request(["hi"])] * 2)]

    batched = replies()
    assert max(rows) < 512
    monkeypatch.setattr(responding, "_MOST_HYPOTHESES", 10**6)
    assert batched == replies() and max(rows) >= 1400

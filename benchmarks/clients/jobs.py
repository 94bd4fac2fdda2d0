"""Each job sets up one package, and returns a function that does its usual work.

Run as a program, it times one job with whatever `import onnxruntime` gives.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np

from onnxjit.tools.timing import time_calls

FOLDER = Path.home() / ".cache" / "onnxjit-clients"
EMBEDDER = "Xenova/all-MiniLM-L6-v2"
RATE = 16_000
WORDS = ["the", "river", "bank", "money", "quickly", "under", "green", "machine", "learns", "songs"]
JOBS = {}


def job(function):
    JOBS[function.__name__] = function
    return function


def sentences(count):
    chooser = random.Random(0)
    return [" ".join(chooser.choices(WORDS, k=chooser.randint(4, 60))) for _ in range(count)]


def audio(seconds):
    """Bursts of a voiced sound with a moving pitch, over faint noise."""
    moments = np.arange(seconds * RATE) / RATE
    phase = 2 * np.pi * np.cumsum(130 + 30 * np.sin(5 * moments)) / RATE
    voice = sum(
        np.sin(k * phase) / (1 + abs(k - 5 - 3 * np.sin(11 * moments))) for k in range(1, 25)
    )
    noise = np.random.default_rng(0).standard_normal(moments.size)
    return (0.1 * voice * (np.sin(2 * moments) > 0) + 0.002 * noise).astype(np.float32)


def embedder_folder():
    """The embedding model, in the one folder that all these packages expect."""
    from huggingface_hub import hf_hub_download

    folder = FOLDER / "embedder" / "onnx"
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.txt"]
    for name in ["onnx/model.onnx", "config.json", *tokenizer]:
        if not (target := folder / Path(name).name).exists():
            shutil.copyfile(hf_hub_download(EMBEDDER, name), target)
    return folder


def exported(model_class, name):
    """Export with optimum, which needs the real onnxruntime and so happens on its first turn."""
    from transformers import AutoTokenizer

    folder = FOLDER / name.replace("/", "--")
    if not folder.exists():
        model_class.from_pretrained(name, export=True).save_pretrained(folder)
        AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return model_class.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@job
def fastembed():
    from fastembed import TextEmbedding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, specific_model_path=str(embedder_folder()))
    return lambda: list(model.embed(sentences(64), batch_size=16))


@job
def chromadb():
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    embed = ONNXMiniLM_L6_V2()
    embed.DOWNLOAD_PATH = embedder_folder().parent
    return lambda: embed(sentences(16))


@job
def silero_vad():
    import torch
    from silero_vad import load_silero_vad

    model, samples = load_silero_vad(onnx=True), torch.from_numpy(audio(60))
    return lambda: model.audio_forward(samples, RATE).numpy()


@job
def faster_whisper_vad():
    from faster_whisper.vad import get_vad_model

    model, samples = get_vad_model(), audio(64)
    return lambda: model(samples)


@job
def optimum_encoder():
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    model = ORTModelForFeatureExtraction.from_pretrained(embedder_folder(), use_io_binding=True)
    tokenizer = AutoTokenizer.from_pretrained(embedder_folder())
    batch = tokenizer(sentences(16), padding=True, return_tensors="pt")
    return lambda: model(**batch).last_hidden_state.numpy()


def generating(model, tokenizer, prompt):
    inputs = tokenizer(prompt, return_tensors="pt")
    return lambda: model.generate(**inputs, min_new_tokens=32, max_new_tokens=32).numpy()


@job
def optimum_gpt2():
    from optimum.onnxruntime import ORTModelForCausalLM

    return generating(*exported(ORTModelForCausalLM, "distilbert/distilgpt2"), "A compiler is")


@job
def optimum_t5():
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    prompt = "translate English to German: The house by the river is small, and it is very old."
    return generating(*exported(ORTModelForSeq2SeqLM, "google-t5/t5-small"), prompt)


@job
def magika():
    from magika import Magika

    detector = Magika()
    sources = [path.read_bytes() for path in sorted(Path(json.__file__).parents[1].glob("*.py"))]
    return lambda: [detector.identify_bytes(source).score for source in sources[:32]]


@job
def rapidocr():
    import rapidocr
    from PIL import Image, ImageDraw

    page = Image.new("RGB", (960, 480), "white")
    for number, line in enumerate(sentences(8)):
        ImageDraw.Draw(page).text((20, 20 + 55 * number), line[:50], "black", font_size=32)
    # The models that come with the package are named, so that it downloads none.
    models = Path(rapidocr.__file__).with_name("models")
    paths = {
        f"{stage}.model_path": str(next(models.glob(f"*_{stage.lower()}_*.onnx")))
        for stage in ("Det", "Cls", "Rec")
    }
    read = rapidocr.RapidOCR(params=paths)
    return lambda: read(np.array(page)).txts


@job
def piper_tts():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = (hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json"))
    voice, steady = PiperVoice.load(*files), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    text = "The house by the river is small. It is very old, and nobody has lived there for years."
    return lambda: np.concatenate([x.audio_float_array for x in voice.synthesize(text, steady)])


def main(name, path):
    work, results = JOBS[name](), []
    times = time_calls(lambda: results.append(work()), min_calls=4)
    np.save(path, np.asarray(results[-1]))
    runtime = sys.modules["onnxruntime"].InferenceSession.__module__.split(".")[0]
    print(json.dumps({"runtime": runtime, "best": min(times)}))


if __name__ == "__main__":
    main(*sys.argv[1:])

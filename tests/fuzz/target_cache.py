"""Damaged cache entries. Whatever happens to their files, a session gives the right answers."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from onnxjit.engine.cache import store
from tests.fuzz.mutations import mutate
from tests.reliability.cached import SavedModel

QUICK_CASES = 25

# The second model's records are large enough to be mapped.
_WIDTHS = (40, 4200, 40)


def _damage(random, file, donor):
    content = file.read_bytes()
    file.unlink()
    match random.randrange(12):
        case 0:
            return None
        case 1:
            return file.mkdir()
        case 2:
            return os.mkfifo(file)
        case 3:
            return file.symlink_to(random.choice([file, donor, file.parent]))
        case 4:
            content = donor.read_bytes()
        case 5:
            file = file.with_name(donor.name)
        case 6:  # What a power cut leaves: the length, and not all of the blocks.
            start = random.randrange(0, len(content), 512)
            content = content[:start] + bytes(len(content[start:][:4096])) + content[start + 4096 :]
        case 7 | 8:  # The head and the text, which are a small part of the file.
            content = mutate(random, content[:2000]) + content[2000:]
        case _:
            content = mutate(random, content)
    if not os.path.lexists(file):
        file.touch(0o600)
        file.write_bytes(content)
    return None


@contextmanager
def start():
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        whole, damaged = Path(folder, "whole"), Path(folder, "damaged")
        models = [SavedModel(Path(folder, f"{n}.onnx"), width) for n, width in enumerate(_WIDTHS)]
        os.environ[store.DIRECTORY] = str(whole)
        entries = []
        for model in models:
            before = set(whole.glob("*/*"))
            model.check()
            entries.append(sorted(set(whole.glob("*/*")) - before))
        os.environ[store.DIRECTORY] = str(damaged)

        def check(random):
            shutil.rmtree(damaged, ignore_errors=True)
            shutil.copytree(whole, damaged)
            number = random.randrange(len(models))
            for file in random.sample(entries[number], random.choice((1, 1, 2, 4))):
                donor = random.choice(random.choice(entries))
                _damage(random, damaged / file.relative_to(whole), donor)
            compilations = models[number].check()
            models[number].check()  # From what the first has repaired.
            return "compiled again" if compilations else "needed no compilation"

        yield check
